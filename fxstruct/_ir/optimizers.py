"""What an optimizer holds, found by running one update on meta tensors. It knows no optimizer by name."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxstruct._budget import parse_bytes
from fxstruct._errors import OptionError
from fxstruct._sizes import allocated
from fxstruct._structure.storages import StorageLog

# An optimizer, a function from parameters to one such as its class, or the size of its state.
OptimizerLike = Optimizer | Callable[[list[nn.Parameter]], Optimizer] | int | str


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
        optimizer = _on_meta(given) if isinstance(given, Optimizer) else given([*map(_meta_twin, trained)])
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
    twin = object.__new__(type(optimizer))
    groups = [
        group | {"params": [w for w in group["params"] if w.grad is not None and w.device == device]}
        for group in optimizer.param_groups
    ]
    vars(twin).update(vars(optimizer), param_groups=groups)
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


def _on_meta(optimizer: Optimizer) -> Optimizer:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # trainers wrap it
    twin = object.__new__(type(optimizer))
    groups = [group | {"params": [*map(_meta_twin, group["params"])]} for group in optimizer.param_groups]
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
