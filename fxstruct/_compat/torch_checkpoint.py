"""Stock checkpointing, and its operator, which carries a region through Dynamo."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint as stock
from torch import fx

from fxstruct._compat.lookup import on_first_use
from fxstruct._compat.patches import SharedPatch, holding
from fxstruct._context import context

__getattr__ = on_first_use(
    __name__,
    "regions under torch.compile",
    allow_side_effects="torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    checkpoint_op="torch._higher_order_ops.wrap:tag_activation_checkpoint",
    comptime="torch._dynamo.comptime:comptime",
    from_functional="torch._functorch._aot_autograd.functional_utils:from_fun",
)


def subgraph_and_local(dynamo: Any, node: fx.Node, name: str) -> tuple[fx.GraphModule, Any]:
    """Within `comptime`: the body of a higher-order call, and the object that a local variable holds."""
    translator = dynamo._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    body = translator.output.nn_modules[node.all_input_nodes[0].target]
    return body, dynamo.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def before_output(graph: fx.Graph, act: Callable[[fx.Graph], None]) -> None:
    """Call `act` when a graph that is being traced gets its output. No release has a hook for that."""
    if "create_node" in vars(graph):
        return
    create_node = graph.create_node

    def create_and_act(op: str, *args: Any, **kwargs: Any) -> fx.Node:
        if op == "output":
            del vars(graph)["create_node"]
            act(graph)
        return create_node(op, *args, **kwargs)

    vars(graph)["create_node"] = create_and_act


def is_exporting() -> bool:
    """On torch 2.11, Dynamo takes the public function for true in every compile."""
    return torch.compiler._is_exporting_flag


def context_fn_of(body: fx.GraphModule) -> Any:
    """What the stock checkpoint around this body was given, or None."""
    return body.meta.get("_checkpoint_context_fn")


def _unless_taken_over(around: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        context_fn = kwargs.get("context_fn", args[2] if len(args) > 2 else stock.noop_context_fn)
        if context.takes_over_checkpoints and context_fn is stock.noop_context_fn:
            return (nothing for nothing in [None])  # it is run up to the call, and then to its end
        return around(*args, **kwargs)

    return call


def _reentrant_unless_taken_over(_: object) -> Any:
    def apply(cls: Any, function: Any, preserves: Any, *args: Any) -> Any:
        if context.takes_over_checkpoints:
            return function(*args)
        return super(stock.CheckpointFunction, cls).apply(function, preserves, *args)

    return classmethod(apply)


# Libraries bind `checkpoint` as they are imported, so it is what that calls that is patched.
_GENERATOR = "_checkpoint_without_reentrant_generator" + ("_impl" if torch.__version__ >= "2.14" else "")
_TAKING_OVER = (
    SharedPatch(lambda: stock, _GENERATOR, _unless_taken_over),
    SharedPatch(lambda: stock.CheckpointFunction, "apply", _reentrant_unless_taken_over),
)


def taking_over() -> contextlib.AbstractContextManager[None]:
    """Make this thread's stock checkpoints plain calls, unless they have contexts of their own."""
    return holding(*_TAKING_OVER, takes_over_checkpoints=True)
