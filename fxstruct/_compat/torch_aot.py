"""AOTAutograd and its partitioner."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "the backend",
    aot_autograd="torch._dynamo.backends.common:aot_autograd",
    functorch_config="torch._functorch.config:",
    eliminate_common_subexpressions="torch._functorch.compile_utils:fx_graph_cse",
    extract_graphs="torch._functorch.partitioners:_extract_fwd_bwd_modules",
    must_be_in_backward="torch._functorch.partitioners:_must_be_in_backward",
    is_backward_state="torch._functorch.partitioners:_is_backward_state",
    lazy_graph_module="torch.fx._lazy_graph_module:_make_graph_module",
    is_tangent="torch._functorch.partitioners:_is_tangent",
    run_and_save_rng_state="torch._prims.rng_prims:run_and_save_rng_state",
    run_with_rng_state="torch._prims.rng_prims:run_with_rng_state",
    aot_compiler="torch._functorch._aot_autograd.graph_compile:",
    BoxedCodeGen="torch.fx.graph:_BoxedCodeGen",
)
_this = sys.modules[__name__]


def frees_tangents() -> bool:
    """Whether a compiled backward can free the gradients it is given before it returns."""
    return hasattr(torch.autograd.Function, "boxed_grads_call")


GraphPair = tuple[fx.GraphModule, fx.GraphModule]


def as_partitioner(
    split: Callable[[fx.GraphModule, int, Sequence[int]], GraphPair],
) -> Callable[..., GraphPair]:
    """`split` takes the joint graph, the number of forward's outputs, and which inputs are parameters."""

    def partitioner(
        module: fx.GraphModule,
        inputs: object,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Sequence[int] | None = None,
        **_: object,
    ) -> GraphPair:
        return split(module, num_fwd_outputs, static_lifetime_input_indices or ())

    return partitioner


def boxed(function: Any) -> Any:
    """Declare that `function` takes its arguments as one list, which it may empty."""
    function._boxed_call = True
    return function


def boxed_copy(graph: fx.Graph) -> fx.Graph:
    """A copy of `graph` whose code takes one list of arguments, and empties it."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(_this.BoxedCodeGen())
    return copy


def without_alias_checks(run: Callable[..., Any]) -> Callable[..., Any]:
    """Before torch 2.16, a first-call check of custom operators fails on `__torch_function__` subclasses."""

    def call(*args: Any) -> Any:
        with _this.functorch_config.patch(check_custom_op_aliasing=False):
            return run(*args)

    return call
