"""Engines that gather a module's weights for its forward, free them, and gather them again for its backward.

Such a module is a unit. FSDP2 and DeepSpeed ZeRO-3 gather by collectives that every rank must make, so a
replay never asks for weights. It runs a unit's operators only within that unit's backward.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._compat.patches import SharedPatch, holding, notifying
from fxstruct._context import context

_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_ZERO = "deepspeed.runtime.zero.parameter_offload"
_ZERO_WEIGHTS = "deepspeed.runtime.zero.partition_parameters"
_ZERO_LINEAR = "deepspeed.runtime.zero.linear"
_LEAF, _SET_BY_FXSTRUCT = "_z3_leaf", "fxstruct"

linear: Callable[..., Tensor] = torch._C._nn.linear  # `zero.Init` replaces `F.linear` for good


class UnitWatcher:
    """Is told what an engine does during a forward."""

    def end_unit(self, freed: Sequence[Tensor]) -> None:
        """A unit's forward is over, and these weights are about to be freed."""

    def absent(self) -> contextlib.AbstractContextManager[object]:
        """A context around an engine's own operators."""
        return contextlib.nullcontext()

    def hook_output(self, identity: Callable[[Tensor], Tensor], output: Tensor) -> bool:
        """Return whether it has taken care of the identity whose backward has ZeRO gather the weights."""
        return False

    def may_save_views(self) -> bool:
        """Whether an operator may save a view of a weight now, and not keep the weight's memory by that."""
        return False


def may_be_sharding() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 frees it. It replaces `.data`, so any view of the weight keeps the memory."""
    return not vars(weight).get("ds_persist", True)


def any_partitioned(weights: Sequence[Tensor]) -> bool:
    return may_be_sharding() and any(map(is_partitioned, weights))


def set_unit(module: nn.Module, is_unit: bool) -> None:
    """Have ZeRO-3, if it is ever used, gather all of a block at once, or leave that to the user again."""
    own = vars(module)
    if is_unit:
        own.setdefault(_LEAF, _SET_BY_FXSTRUCT)
    elif own.get(_LEAF) == _SET_BY_FXSTRUCT:
        del own[_LEAF]


def watching_units(watcher: UnitWatcher) -> contextlib.AbstractContextManager[None]:
    """Tell `watcher` of the units that run on this thread."""
    patches = (patch for name, patch in _PATCHES if name in sys.modules and may_be_sharding())
    return holding(*patches, unit_watchers=(watcher, *context.unit_watchers))


def _end_unit(freed: Sequence[Tensor]) -> None:
    for watcher in context.unit_watchers:
        watcher.end_unit(freed)


def _end_fsdp_unit(group: Any, *_: object) -> None:
    """Weights that stay after forward still go after a backward, which need not be this forward's."""
    _end_unit([weight.unsharded_param for weight in group.fsdp_params if group._reshard_after_forward])


def _unwatched(method: Callable[..., Any]) -> Callable[..., Any]:
    """An engine gathers differently from step to step, and what it gathers is no activation."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for watcher in context.unit_watchers:
                stack.enter_context(watcher.absent())
            stack.enter_context(context.setting(unit_watchers=()))
            return method(*args, **kwargs)

    return call


def _ending_zero_unit(release: Callable[..., Any]) -> Callable[..., Any]:
    def call(engine: Any, module: Any) -> Any:
        weights = sys.modules[_ZERO].iter_params(module, recurse=bool(vars(module).get(_LEAF)))
        if freed := [w for w in weights if is_partitioned(w) and w.ds_active_sub_modules <= {module.ds_id}]:
            _end_unit(freed)
        return _unwatched(release)(engine, module)

    return call


def _offering_outputs(apply_to_tensors: Callable[..., Any]) -> Callable[..., Any]:
    def hook(identity: Callable[[Tensor], Tensor], output: Tensor) -> Tensor:
        is_done = any(watcher.hook_output(identity, output) for watcher in context.unit_watchers)
        return output if is_done else identity(output)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        is_for_outputs = "PreBackward" in getattr(getattr(function, "__self__", None), "__name__", "")
        each = functools.partial(hook, function) if is_for_outputs else function
        return apply_to_tensors(each, *args, **kwargs)

    return call


def _plain_linear(apply: Callable[..., Tensor]) -> Any:
    """ZeRO's linear is a custom Function, which cannot be tiled. It exists only to save no view."""

    def call(*args: Any) -> Tensor:
        is_needed = not any(watcher.may_save_views() for watcher in context.unit_watchers)
        return (apply if is_needed else linear)(*args)

    return staticmethod(call)


def _fsdp() -> Any:
    return sys.modules[_FSDP].FSDPParamGroup


def _zero() -> Any:
    return sys.modules[_ZERO].DeepSpeedZeRoOffload


_PATCHES = (
    (_FSDP, notifying(_fsdp, "post_forward", _end_fsdp_unit)),
    (_FSDP, SharedPatch(_fsdp, "unshard", _unwatched)),
    (_FSDP, SharedPatch(_fsdp, "wait_for_unshard", _unwatched)),
    (_ZERO, SharedPatch(_zero, "pre_sub_module_forward_function", _unwatched)),
    (_ZERO, SharedPatch(_zero, "post_sub_module_forward_function", _ending_zero_unit)),
    (_ZERO, SharedPatch(lambda: sys.modules[_ZERO_WEIGHTS].Init, "_all_gather", _unwatched)),
    (_ZERO, SharedPatch(lambda: sys.modules[_ZERO], "apply_to_tensors_only", _offering_outputs)),
    (
        _ZERO,
        SharedPatch(lambda: sys.modules[_ZERO_LINEAR].LinearFunctionForZeroStage3, "apply", _plain_linear),
    ),
)
