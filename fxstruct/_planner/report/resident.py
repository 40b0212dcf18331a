"""The memory that stays on the device between steps: weights, gradients and optimizer state.

An optimizer's is found by running one update on meta tensors, so none is known by name.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxstruct._budget import format_bytes, parse_bytes
from fxstruct._errors import BudgetError, OptionError
from fxstruct._sizes import allocated
from fxstruct._structure import subclass
from fxstruct._structure.storages import StorageLog

# An optimizer, a function from parameters to one such as its class, or the size of its state.
OptimizerLike = Optimizer | Callable[[list[nn.Parameter]], Optimizer] | int | str


class Resident(NamedTuple):
    weights: int = 0  # parameters and buffers
    gradients: int = 0  # those of an earlier batch, which accumulation keeps through the step
    optimizer: int = 0
    update: int = 0  # what the optimizer's step adds while it runs

    @property
    def between_steps(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def total_with(self, step_peak: int) -> int:
        return self.between_steps + max(step_peak, self.update)

    def left_of(self, total: int, batch: int = 0) -> int:
        """What `total` leaves for the step."""
        if (needed := self.total_with(1) + batch) > total:
            raise BudgetError(
                f"A total of {format_bytes(total)} cannot be met: before any activation, {self} take "
                f"{format_bytes(needed)}. Train fewer weights, as LoRA does, use a smaller dtype or a fused "
                "or smaller optimizer, or shard the model.",
                total,
                needed,
            )
        return total - self.between_steps - batch

    def __str__(self) -> str:
        parts = zip(("weights", "gradients", "optimizer state", "the optimizer's step"), self, strict=True)
        return ", ".join(f"{name} ({format_bytes(size)})" for name, size in parts if size)


def resident_of(model: nn.Module, optimizer: OptimizerLike | None, device: torch.device) -> Resident:
    """What training `model` keeps on `device`. Nothing is allocated, and meta tensors count too."""
    weights = _pieces([*model.parameters(), *model.buffers()], device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    storages = {piece.untyped_storage() for piece in weights}
    return Resident(
        sum(allocated(storage.nbytes(), device) for storage in storages),
        sum(allocated(piece.nbytes, device) for piece in _pieces(trained, device)),
        *(() if optimizer is None else optimizer_bytes(optimizer, trained, device)),
    )


def _pieces(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """The plain tensors on `device` that these are made of."""
    pieces = (piece for tensor in tensors for piece in subclass.innermost(tensor))
    return [t for t in pieces if t.layout is torch.strided and (t.is_meta or t.device == device)]


def optimizer_bytes(
    given: OptimizerLike, trained: list[nn.Parameter], device: torch.device
) -> tuple[int, int]:
    """The size of the state, and the most that an update adds to it."""
    if isinstance(given, (int, str)):
        return _stated(given), 0
    levels = [0]

    def report(size: int) -> None:
        levels.append(levels[-1] + (allocated(size, device) if size > 0 else -allocated(-size, device)))

    try:
        if isinstance(given, Optimizer):
            optimizer = _with_weights(given, functools.partial(map, _meta_twin))
        else:
            optimizer = given([*map(_meta_twin, trained)])
        fused = _as_it_runs_on(device, optimizer)
        with torch.no_grad(), contextlib.closing(_MetaLog(torch.device("meta"), report)) as log:
            log.open()
            inspect.unwrap(type(optimizer).step)(optimizer)  # without anyone's hooks
    except Exception as error:
        raise OptionError(
            f"optimizer={getattr(given, '__name__', type(given).__name__)} cannot step on meta tensors "
            f'({error}). Give the size of its state instead, as in optimizer="2GiB".'
        ) from error
    return levels[-1], 0 if fused else max(levels) - levels[-1]


def first_update_bytes(optimizer: Optimizer, device: torch.device) -> tuple[int, int]:
    """The same for an update that is about to run, which covers the weights on `device` with gradients."""
    twin = _with_weights(optimizer, lambda own: [w for w in own if w.grad is not None and w.device == device])
    return optimizer_bytes(twin, [], device)


def _stated(size: int | str) -> int:
    try:
        return parse_bytes(size)
    except OptionError:
        raise OptionError(
            f"optimizer={size!r} is neither an optimizer, a class such as torch.optim.AdamW, "
            'nor the size of its state, such as "2GiB".'
        ) from None


def _meta_twin(parameter: Tensor) -> nn.Parameter:
    shape = parameter.to_local().shape if hasattr(parameter, "to_local") else parameter.shape  # a shard's own
    twin = nn.Parameter(torch.empty(shape, dtype=parameter.dtype, device="meta"), parameter.requires_grad)
    twin.grad = torch.empty_like(twin) if twin.requires_grad else None
    return twin


def _with_weights(optimizer: Optimizer, weights: Callable[[list[Tensor]], Iterable[Tensor]]) -> Optimizer:
    """A copy with no state, and in each group what `weights` makes of its own."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # trainers wrap it
    twin = object.__new__(type(optimizer))
    groups = [group | {"params": [*weights(group["params"])]} for group in optimizer.param_groups]
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    return twin


def _as_it_runs_on(device: torch.device, optimizer: Optimizer) -> bool:
    """Choose the implementation that torch would. Returns whether it is fused, which none is on meta."""
    fused = all(group.get("fused") for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and "differentiable" in group:
            group["foreach"] = device.type != "cpu" and not group["differentiable"]
        group.update({name: False for name in ("fused", "capturable") if name in group})
        if isinstance(group.get("lr"), Tensor):
            group["lr"] = 1e-3
    return fused


class _MetaLog(StorageLog):
    """Also answers an optimizer that reads a meta tensor's value, such as a norm, with 1."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in op.tags and args[0].is_meta:
            return 1.0
        return super().__torch_dispatch__(op, types, args, kwargs)
