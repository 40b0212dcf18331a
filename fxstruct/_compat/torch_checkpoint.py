"""Torch's checkpoint operator, which carries a region through Dynamo."""

from typing import Any

import torch
from torch import fx

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "regions under torch.compile",
    allow_side_effects="torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    checkpoint_op="torch._higher_order_ops.wrap:tag_activation_checkpoint",
    comptime="torch._dynamo.comptime:comptime",
    from_functional="torch._functorch._aot_autograd.functional_utils:from_fun",
)


def subgraph_and_local(context: Any, node: fx.Node, name: str) -> tuple[fx.GraphModule, Any]:
    """Within `comptime`: the body of a higher-order call, and the object that a local variable holds."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    body = translator.output.nn_modules[node.all_input_nodes[0].target]
    return body, context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def is_exporting() -> bool:
    """On torch 2.11, Dynamo takes the public function for true in every compile."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()
