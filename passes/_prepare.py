"""Rewrites of a joint graph that come before planning."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_aot
from fxstruct._config import STORE_IF_FREES
from fxstruct._ir.cost import flops
from fxstruct._ir.nodes import downstream, may_vary
from fxstruct._sizes import Size, bytes_of

aten = torch.ops.aten
_CALL_NUMBER = "fxstruct_call_number"


def simplify(module: fx.GraphModule) -> None:
    """Remove dead and repeated nodes, which would be planned as if they took memory."""
    module.graph.eliminate_dead_code()
    # torch merges equal calls of all but a few random operators, so each other one is made unequal.
    for number, node in enumerate(filter(may_vary, module.graph.nodes)):
        node.update_kwarg(_CALL_NUMBER, number)
    graph = torch_aot.eliminate_common_subexpressions(module.graph)
    for node in filter(may_vary, graph.nodes):
        node.kwargs = {name: value for name, value in node.kwargs.items() if name != _CALL_NUMBER}
    module.graph = graph


def copy_waiting_slices(graph: fx.Graph, evaluate: Callable[[Size], int]) -> None:
    """Copy out a slice of a gradient that is read much later, so that it does not hold the whole.

    The gradient of a concatenated skip connection is one.
    """
    stage, heavy = {}, 0
    for node in graph.nodes:
        stage[node] = heavy = heavy + (flops(node) != 0)

    def size(node: fx.Node) -> int:
        return evaluate(bytes_of(node.meta["val"]))

    for whole in downstream(graph.nodes, torch_aot.is_tangent):
        parts = list(whole.users)
        if whole.op != "call_function" or any(part.target is not aten.slice.Tensor for part in parts):
            continue
        waiting = [part for part in parts if any(stage[user] > stage[part] + 1 for user in part.users)]
        # Element-wise readers do not mind that the copy has other strides.
        tags = (getattr(user.target, "tags", ()) for part in waiting for user in part.users)
        if not waiting or not all(torch.Tag.pointwise in own for own in tags):
            continue
        if STORE_IF_FREES * sum(map(size, waiting)) <= size(whole):
            for part in waiting:
                interpose(part, aten.clone.default, {**part.meta, "val": part.meta["val"].clone()})


def interpose(node: fx.Node, function: Callable[..., Any], meta: dict[str, Any]) -> None:
    """Have the users of `node` read `function(node)` instead."""
    with node.graph.inserting_after(node):
        result = node.graph.call_function(function, (node,))
    result.meta.update(meta)
    node.replace_all_uses_with(result, lambda user: user is not result)
