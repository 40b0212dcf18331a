"""Learning of writes that no recording sees, in time to preserve what forward read.

An optimizer's step, `load_state_dict` and any use of `.data` are announced to the listeners. Most other
writes move a version counter, and so are at least noticed.
"""

import enum
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxstruct._compat import patches, sharding, torch_dynamo, torch_entries, torch_modes, torch_tensors
from fxstruct._context import context
from fxstruct._structure import subclass
from fxstruct._tape.geometry import geometry_of, span_of

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_CHECKSUM_PARTS = 1024  # separate sums, so that values which only change places show too


class Change(enum.Enum):
    WRITE = enum.auto()  # it is about to be written, and get a new version
    SILENT_WRITE = enum.auto()  # the same with no new version, as by a fused optimizer
    EXPOSURE = enum.auto()  # it may be written, or replaced, with no new version
    MOVE = enum.auto()  # its data is being replaced by some of another dtype, or on another device


listeners: list[Callable[[list[torch.UntypedStorage], Change], None]] = []


def announce(targets: Iterable[Any], change: Change = Change.WRITE) -> None:
    with torch_tensors.no_torch_function():
        storages = [t.untyped_storage() for t in targets if isinstance(t, Tensor) and subclass.has_storage(t)]
        for listen in listeners:
            listen(storages, change)


def checksum(tensor: Tensor) -> Tensor:
    """Return sums of the bits of `tensor`, so that NaN equals itself."""
    with torch_modes.no_python_dispatch():
        span = tensor.detach().as_strided([span_of(geometry_of(tensor))], [1])
        bits = span.view(_BITS.get(span.element_size(), torch.int64))
        length = len(bits) // _CHECKSUM_PARTS | 1  # odd, or a change of every sign would cancel out
        parts, rest = bits.tensor_split([len(bits) - len(bits) % length])
        sums = parts.view(-1, length).sum(1, dtype=bits.dtype)
        return torch.cat([sums, rest.sum(0, keepdim=True, dtype=bits.dtype)])


def mismatches(tensor: Tensor, expected: Tensor) -> Tensor:
    """Where its checksum differs. The host does not wait for the answer."""
    with torch_modes.no_python_dispatch():
        return checksum(tensor) != expected


def any_of(mask: Tensor) -> bool:
    """Whether any element is set. The answer starts as False, so it never depends on unwritten memory."""
    with torch_modes.no_python_dispatch():
        return bool(torch.any(mask, out=torch.tensor(False, device=mask.device)))


def _before_data(tensor: Tensor, *assigned: Tensor) -> None:
    """A recording sees what is written through `.data`, and ZeRO-3 gathers the values that it freed."""
    if (assigned or context.recording is None) and not sharding.is_partitioned(tensor):
        with torch_tensors.no_torch_function():
            is_move = any((new.device, new.dtype) != (tensor.device, tensor.dtype) for new in assigned)
        announce([tensor], Change.MOVE if is_move else Change.EXPOSURE)


def _before_loading(module: torch.nn.Module, *_: object) -> None:
    announce([*module.parameters(recurse=False), *module.buffers(recurse=False)])


@patches.shared_holder
def watching() -> tuple[patches.SharedPatch, ...]:
    """Return an object that has changes announced for as long as it is alive."""
    watch_optimizers()
    return torch_entries.observing("data", _before_data), torch_entries.before_loading(_before_loading)


@functools.cache
def watch_optimizers() -> None:
    """The hook stays, because removing one while an optimizer runs through them would raise."""
    register_optimizer_step_pre_hook(torch_dynamo.never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Announce the writes to the optimizer's weights: now, and again after its closure."""

    def before_writing() -> None:
        for group in optimizer.param_groups if torch_entries.is_observing("data") else ():
            announce(group["params"], Change.SILENT_WRITE if group.get("fused") else Change.WRITE)

    def announcing(closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            before_writing()
            return loss

        return call

    before_writing()
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": announcing(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
        return (args[0], announcing(args[1]), *args[2:]), kwargs
    return None
