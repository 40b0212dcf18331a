"""The dry run of one torch call on fake tensors, which says what the call would compute, alias and write.

It depends on shapes and never on values, so every layer and step shares one result.
"""

import concurrent.futures
import enum
import functools
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_pytree
from fxstruct._errors import logger
from fxstruct._tape.geometry import needing_grad
from fxstruct._tiling.lowering import Lowering, storage_of
from fxstruct._tiling.terms import Term, ancestry, leaf

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_CONSTANTS = (
    int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum,
)  # fmt: skip
_BY_STRIDES = "as_strided", "slice_inverse"


class FrozenCall(NamedTuple):
    """A call that can be hashed, with a position in place of each tensor."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __call__(self, operands: Sequence[Tensor]) -> Any:
        args, kwargs = _thawed(self.arguments, operands)
        return self.function(*args, **dict(kwargs))


def freeze(function: Callable[..., Any], arguments: Arguments) -> tuple[FrozenCall, list[Any]] | None:
    """Return the call and its distinct tensors, or None if it takes something that could change."""
    operands: dict[int, tuple[int, Tensor]] = {}
    try:
        call = FrozenCall(function, _frozen((arguments[0], tuple(arguments[1].items())), operands))
    except TypeError:
        return None
    return call, [tensor for _, tensor in operands.values()]


def _frozen(value: Any, operands: dict[int, tuple[int, Tensor]]) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return Tensor, operands.setdefault(id(value), (len(operands), value))[0]
    if isinstance(value, _CONSTANTS):
        return None, value, type(value)
    if isinstance(value, (tuple, list)):
        return list if isinstance(value, list) else tuple, *[_frozen(item, operands) for item in value]
    if isinstance(value, slice):
        return slice, *[_frozen(item, operands) for item in (value.start, value.stop, value.step)]
    if isinstance(value, numbers.Number):
        return None, value, repr(value)  # 0.0 equals -0.0
    raise TypeError


def _thawed(frozen: tuple[Any, ...], operands: Sequence[Tensor]) -> Any:
    kind, *parts = frozen
    if kind is None or kind is Tensor:
        return parts[0] if kind is None else operands[parts[0]]
    items = [_thawed(part, operands) for part in parts]
    return slice(*items) if kind is slice else kind(items)


class OperandSpec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_inference: bool  # and is used outside inference mode, where it cannot be saved or written
    counts_rows: bool  # its values are 0, 1, 2 and so on

    @staticmethod
    def of(tensor: Tensor, counts_rows: bool) -> "OperandSpec":
        is_inference = tensor.is_inference() and not torch.is_inference_mode_enabled()
        layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.device
        return OperandSpec(*layout, tensor.requires_grad, is_inference, counts_rows)


class CallModes(NamedTuple):
    """The state of the thread that decides what a call computes."""

    has_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    default_dtype: torch.dtype
    device_index: int | None

    @staticmethod
    def current(devices: Iterable[torch.device]) -> "CallModes":
        kinds = sorted({device.type for device in devices})
        return CallModes(
            torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
            tuple((k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)),
            torch.get_default_dtype(),
            torch.cuda.current_device() if "cuda" in kinds else None,
        )

    def enter(self) -> None:
        """Give a new thread this device and autocast."""
        if self.device_index is not None:
            torch.cuda.set_device(self.device_index)
        for kind, dtype in self.autocast:
            torch.set_autocast_enabled(kind, True)
            torch.set_autocast_dtype(kind, dtype)


class FakeResult(NamedTuple):
    """One tensor that a call returns or writes."""

    fake: Tensor
    term: Term
    same_as: int | None  # the operand that it is
    view_of: int | None  # the operand whose memory it shares


class FakeCall(NamedTuple):
    value: Any  # with fakes for tensors
    operands: list[Term]
    terms: list[Term]  # all that the results are made from, operands first
    results: list[FakeResult]
    written: list[int]  # operands


CACHED_CALLS = 512  # dry runs, and tiled programs, that are kept for later layers and steps
_THREAD_NAME = "fxstruct-dry-run"
torch_fakes.silence_errors_on(_THREAD_NAME)


@functools.lru_cache(CACHED_CALLS)
def dry_run(call: FrozenCall, operands: tuple[OperandSpec, ...], modes: CallModes) -> FakeCall | None:
    """Return what the call does. None says to make it for real, which raises whatever is wrong with it."""
    # An interrupt inside a fake mode can abort the process, and no signal handler runs on another thread.
    # Nor do this thread's modes and hooks.
    try:
        torch_fakes.prepare_for_threads()
        with concurrent.futures.ThreadPoolExecutor(1, _THREAD_NAME) as thread:
            return thread.submit(_run_on_fakes, call, operands, modes).result()
    except Exception as error:
        logger.debug("%s cannot be deferred: %r", call.function, error)
        return None


def _run_on_fakes(call: FrozenCall, operands: Sequence[OperandSpec], modes: CallModes) -> FakeCall | None:
    modes.enter()
    with torch_fakes.FakeTensorMode() as mode:
        mode.cache_enabled = False  # torch never evicts from it, and this call has a cache of its own
        fakes = list(map(_fake, operands))
        given = [_term_of(fake, spec.counts_rows) for fake, spec in zip(fakes, operands, strict=True)]
        with torch.set_grad_enabled(modes.has_grad):
            lowering = Lowering(list(zip(fakes, given, strict=True)))
            value = lowering.run(call.__call__, [fakes], {})
        made = [t for t in (*torch_pytree.tree_leaves(value), *lowering.written) if isinstance(t, Tensor)]
        positions, storages = {id(fake): i for i, fake in enumerate(fakes)}, list(map(storage_of, fakes))
        results = [
            FakeResult(
                fake,
                # A view that is taken with gradients off says that it needs one, and passes none on.
                lowering.result(fake) if modes.has_grad or fake.grad_fn else lowering.term_of(fake),
                positions.get(id(fake)),
                storages.index(storage_of(fake)) if storage_of(fake) in storages else None,
            )
            for fake in {id(fake): fake for fake in made}.values()
        ]
    if any(r.same_as is not None and r.term.example.shape != operands[r.same_as].shape for r in results):
        return None  # some fakes let an in-place operator broadcast its target
    terms = ancestry(result.term for result in results)
    if not lowering.is_exact or not results or any(map(_is_unfit, terms)):
        return None
    return FakeCall(value, given, terms, results, [positions[id(fake)] for fake in lowering.written])


def _fake(spec: OperandSpec) -> Tensor:
    with torch.inference_mode(spec.is_inference):
        fake = torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)
    return needing_grad(fake) if spec.requires_grad else fake


def _term_of(fake: Tensor, counts_rows: bool) -> Term:
    if counts_rows:
        return Term(fake, torch.ops.aten.arange.default, {"end": len(fake), "device": fake.device})
    return leaf(fake)


def _is_unfit(term: Term) -> bool:
    """Whether `term` must run at once, on whole tensors."""
    if term.op is None:
        return False
    example = term.example
    is_moved = term.name == "_to_copy" and example.device != term.operands[0].example.device
    reads_the_layout = term.name.startswith(_BY_STRIDES) or example.is_conj() or example.is_neg()
    has_an_odd_gradient = term.get("sparse") or term.get("sparse_grad") or term.get("scale_grad_by_freq")
    return bool((is_moved and term.elements > 1) or reads_the_layout or has_an_odd_gradient or term.is_random)
