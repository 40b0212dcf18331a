"""Passes that have Inductor write values where the plan does, and once."""

import functools
import itertools
from typing import Any

import torch
from torch import fx

from fxstruct import _torch
from fxstruct.passes._partition import STORE_KEY
from fxstruct.passes._prepare import interpose
from fxstruct.passes._scratch import is_channels_last

aten = torch.ops.aten


def pin_planned_buffers(graph: fx.Graph) -> None:
    """Inductor would compute each as part of a later reader."""
    for node in list(graph.nodes):
        if node.meta.get(STORE_KEY) and all(user.op != "output" for user in node.users):
            _pin(node)


def pin_products(graph: fx.Graph) -> None:
    """Inductor would turn a product into an addmm at a later addition, and hold its operands until then."""
    products = [node for node in graph.nodes if node.target in (aten.mm.default, aten.bmm.default)]
    position = {node: index for index, node in enumerate(graph.nodes)}
    late = [
        node
        for node, following in itertools.pairwise(products)
        if any(user.target is aten.add.Tensor and position[user] > position[following] for user in node.users)
    ]
    for node in late:
        _pin(node)


def pin_convolution_layouts(graph: fx.Graph) -> None:
    """Inductor would lay a recomputed input out once for its convolution, and again for the backward."""
    example = functools.partial(torch.empty_like, memory_format=torch.channels_last)
    for convolution in graph.find_nodes(op="call_function", target=aten.convolution.default):
        source = convolution.all_input_nodes[0]
        value, result = source.meta["val"], convolution.meta["val"]
        converts = is_channels_last(result.stride()) and not is_channels_last(value.stride())
        backwards = [user for user in source.users if user.target is aten.convolution_backward.default]
        if backwards and converts and value.dim() == 4:
            with graph.inserting_before(min(convolution, *backwards)):
                shared = graph.call_function(_torch.as_lowering(_channels_last, example), (source,))
            shared.meta["val"] = example(value)
            for user in (convolution, *backwards):
                user.replace_input_with(source, shared)


def _channels_last(value: Any) -> Any:
    return _torch.inductor_ir.ExternKernel.require_channels_last(value)


def _store(value: Any) -> Any:
    value.realize()
    return value


def _pin(node: fx.Node) -> None:
    interpose(node, _torch.as_lowering(_store), {"val": node.meta["val"]})
