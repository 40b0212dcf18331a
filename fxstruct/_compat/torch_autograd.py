"""Autograd's hooks, nodes and custom Functions."""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "eager regions",
    autograd_c="torch._C._autograd:",
    top_hooks="torch._C._autograd:_top_saved_tensors_default_hooks",
    push_hooks="torch._C._autograd:_push_saved_tensors_default_hooks",
    pop_hooks="torch._C._autograd:_pop_saved_tensors_default_hooks",
    hooks_are_allowed="torch._C._autograd:_saved_tensors_hooks_is_enabled",
    backward_keeps_graph="torch._C._autograd:_get_current_graph_task_keep_graph",
    current_autograd_node="torch._C:_current_autograd_node",
    next_node_number="torch._C._autograd:_get_sequence_nr",
    FunctionBase="torch.autograd.function:_SingleLevelFunction",
    traced_function="torch._functorch.autograd_function:autograd_function_apply",
)
_this = sys.modules[__name__]


def is_stock_checkpoint_hook(pack: Any) -> bool:
    return getattr(pack, "__qualname__", "").startswith(("_checkpoint_hook.", "_recomputation_hook."))


@functools.cache
def owner_of_apply() -> Any:
    """The class to patch so as to see calls of custom Functions.

    Before torch 2.14 `Function.apply` is Python and calls its base's, so even `f = MyFunction.apply` from
    long ago is seen. From then on it is native, and such an alias goes past the patch.
    """
    return torch.autograd.Function if torch.__version__ >= "2.14" else _this.FunctionBase


def is_compiled_function(cls: type) -> bool:
    return hasattr(cls, "_aot_id")


def function_of(node: Any) -> type | None:
    """The custom Function that made an autograd node."""
    return getattr(node, "_forward_cls", None)


raw_saved_tensors: Callable[[Any], Any] = operator.attrgetter("_raw_saved_tensors")


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")


def apply_traced(forward: Any, backward: Any, *args: Any, non_differentiable_idx: Any, **options: Any) -> Any:
    """Run a Function that Dynamo has traced. Torch's own operator saves where no hook sees, in a cycle."""
    constant, dirty = tuple(non_differentiable_idx), tuple(options.get("dirty_idx", ()))
    return _traced_function(forward, backward, constant, dirty).apply(*args)


@functools.cache
def _traced_function(forward: Any, backward: Any, constant: tuple[int, ...], dirty: tuple[int, ...]) -> Any:
    class TracedFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            output, saved = forward(*args)
            ctx.others = {i: value for i, value in enumerate(saved) if not isinstance(value, Tensor)}
            ctx.save_for_backward(*(None if i in ctx.others else value for i, value in enumerate(saved)))
            outputs = output if isinstance(output, (tuple, list)) else [output]
            ctx.mark_dirty(*(outputs[index] for index in dirty))
            ctx.mark_non_differentiable(*(outputs[index] for index in constant))
            return output

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            saved = (ctx.others.get(index, tensor) for index, tensor in enumerate(ctx.saved_tensors))
            return backward(*gradients, *saved)

    return TracedFunction
