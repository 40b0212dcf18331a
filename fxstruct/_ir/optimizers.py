"""What an optimizer holds, found by running one update on meta tensors. It knows no optimizer by name."""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxstruct._budget import parse_bytes
from fxstruct._compat import torch_modes, torch_pytree
from fxstruct._errors import OptionError
from fxstruct._sizes import allocated

# An optimizer, a function from parameters to one such as its class, or the size of its state.
OptimizerLike = Optimizer | Callable[[list[nn.Parameter]], Optimizer] | int | str


def optimizer_bytes(
    given: OptimizerLike, trained: list[nn.Parameter], device: torch.device
) -> tuple[int, int]:
    """The size of the state, and the most that an update adds to it."""
    if isinstance(given, (int, str)):
        return _stated(given), 0
    try:
        optimizer = _on_meta(given) if isinstance(given, Optimizer) else given([*map(_meta_twin, trained)])
        fused = _as_it_runs_on(device, optimizer)
        with torch.no_grad(), _LiveBytes(device) as live:
            live.ignore(t for group in optimizer.param_groups for p in group["params"] for t in (p, p.grad))
            inspect.unwrap(type(optimizer).step)(optimizer)  # without anyone's hooks
    except Exception as error:
        raise OptionError(
            f"optimizer={getattr(given, '__name__', type(given).__name__)} cannot step on meta tensors "
            f'({error}). Give the size of its state instead, as in optimizer="2GiB".'
        ) from error
    return live.now, 0 if fused else live.most - live.now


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


class _LiveBytes(torch_modes.TorchDispatchMode):
    """Counts the meta storages that operators make, for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.now, self.most = device, 0, 0
        self._seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def ignore(self, tensors: Any) -> None:
        self._seen.update(tensor.untyped_storage() for tensor in tensors if tensor is not None)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if torch.Tag.data_dependent_output in op.tags and args[0].is_meta:
            return 1.0
        results = op(*args, **kwargs or {})
        for result in torch_pytree.tree_leaves(results):
            if (
                isinstance(result, Tensor)
                and result.is_meta
                and (new := result.untyped_storage()) not in self._seen
            ):
                self._seen.add(new)
                self._add(size := allocated(new.nbytes(), self.device))
                weakref.finalize(new, self._add, -size)
        return results

    def _add(self, size: int) -> None:
        self.now += size
        self.most = max(self.most, self.now)
