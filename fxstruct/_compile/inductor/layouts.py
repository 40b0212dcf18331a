"""Having Inductor write a convolution's operands in the layout that it reads, and once.

Inductor settles that layout when it reaches the convolution. An operand that was laid out before then,
as those that a plan stores are, would be copied. No result changes its example strides here, because
`as_strided` relies on them.
"""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_inductor
from fxstruct._ir.cost import tensors_of
from fxstruct._ir.scratch import is_channels_last
from fxstruct.passes._partition import MATERIALIZE_KEY

aten = torch.ops.aten
_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_PURPOSE = "lay out the operands of convolutions"

_like_channels_last = functools.partial(torch.empty_like, memory_format=torch.channels_last)


def lay_out_convolution_operands(graph: fx.Graph) -> None:
    """Convert to channels-last, where they are made, the operands that Inductor would otherwise copy."""
    converts_all = False
    with torch_inductor.optional(_PURPOSE):
        converts_all = torch_inductor.prefers_channels_last(graph)
    for node in list(graph.nodes):
        readers = [user for user in node.users if _reads_images_from(user, node)]
        if not readers:
            continue
        converting = [r for r in readers if any(is_channels_last(t.stride()) for t in tensors_of(r))]
        concatenates = node.target is aten.cat.default and bool(converts_all or converting)
        if concatenates:
            _concatenate_in_layout(node)
        if not converting or is_channels_last(node.meta["val"].stride()):
            continue
        if _reshapes_a_stored_value(node) and len(converting) == len(node.users):
            node.all_input_nodes[0].meta[MATERIALIZE_KEY] = False
            max(node.all_input_nodes).append(node)
            _convert(node, converting, before=node.next)
        elif concatenates or len(converting) > 1:  # such as a recomputed convolution and its backward
            _convert(node, converting, before=min(converting))


def _reads_images_from(call: fx.Node, operand: fx.Node) -> bool:
    images = call.args[:1] if call.target is _FORWARD else call.args[:2] if call.target is _BACKWARD else ()
    return operand in images and operand.meta["val"].dim() == 4


def _reshapes_a_stored_value(node: fx.Node) -> bool:
    """A group norm's gradient is stored by group, and in that shape it has no channels to put last."""
    if node.target not in (aten.view.default, aten.reshape.default):
        return False
    source = node.all_input_nodes[0]
    return bool(source.meta.get(MATERIALIZE_KEY)) and len(source.users) == 1


def _convert(source: fx.Node, readers: list[fx.Node], before: fx.Node) -> None:
    with source.graph.inserting_before(before):
        converted = source.graph.call_function(
            torch_inductor.as_lowering(_channels_last, _like_channels_last), (source,)
        )
    converted.meta["val"] = _like_channels_last(source.meta["val"])
    for reader in readers:
        reader.replace_input_with(source, converted)


def _channels_last(value: Any) -> Any:
    with torch_inductor.optional(_PURPOSE):
        value = torch_inductor.inductor_ir.ExternKernel.require_channels_last(value)
    return value


def _concatenate_in_layout(node: fx.Node) -> None:
    """Inductor lays a concatenation out like the examples of its parts, if none of them is in memory."""

    def unstored(part: Any) -> fx.Node:
        copy = node.graph.call_function(aten.clone.default, (part,), {"memory_format": torch.channels_last})
        copy.meta["val"] = _like_channels_last(part.meta["val"])
        return copy

    parts: Any = node.args[0]
    with node.graph.inserting_before(node):
        node.update_arg(0, [unstored(part) for part in parts if part.meta["val"].dim() == 4])
    node.target = torch_inductor.as_lowering(_concatenate, _like_concatenated)
    node.update_kwarg("traced_channels_last", is_channels_last(node.meta["val"].stride()))


def _concatenate(parts: list[Any], dim: int = 0, *, traced_channels_last: bool) -> Any:
    return torch_inductor.inductor_lowering.lowerings[aten.cat.default](parts, dim)


def _like_concatenated(parts: list[Tensor], dim: int = 0, *, traced_channels_last: bool) -> Tensor:
    layout = torch.channels_last if traced_channels_last else torch.contiguous_format
    return torch.cat(parts, dim).contiguous(memory_format=layout)
