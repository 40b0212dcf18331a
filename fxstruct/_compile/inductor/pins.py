"""Passes that have Inductor write values where the plan does, and once."""

import itertools
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_inductor
from fxstruct.passes._partition import MATERIALIZE_KEY
from fxstruct.passes._prepare import interpose

aten = torch.ops.aten


def pin_planned_buffers(graph: fx.Graph) -> None:
    """Store each value that the plan holds in memory. Inductor would compute it within a later reader."""
    for node in list(graph.nodes):
        if node.meta.get(MATERIALIZE_KEY) and all(user.op != "output" for user in node.users):
            _pin(node)


def pin_products(graph: fx.Graph) -> None:
    """Store each product that is added much later. As an addmm, it would hold its operands until then."""
    products = [node for node in graph.nodes if node.target in (aten.mm.default, aten.bmm.default)]
    position = {node: index for index, node in enumerate(graph.nodes)}
    late = [
        node
        for node, following in itertools.pairwise(products)
        if any(user.target is aten.add.Tensor and position[user] > position[following] for user in node.users)
    ]
    for node in late:
        _pin(node)


def _store(value: Any) -> Any:
    with torch_inductor.optional("store the planned buffers"):
        value.realize()
    return value


def _pin(node: fx.Node) -> None:
    interpose(node, torch_inductor.as_lowering(_store), {"val": node.meta["val"]})
