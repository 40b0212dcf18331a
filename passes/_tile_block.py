"""Tiling a whole block: attention in groups of heads, and all between attentions in tiles of rows."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxstruct._compat import torch_fakes
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.reading import read
from fxstruct._tiling.rewriting import rewrite
from fxstruct._tiling.stretches import Stretches, StretchFinder

# Groups of heads that a tiled block's attention runs in. Backward's scratch, which is four times the
# query for flash attention, shrinks by as much. Chosen on the null CUDA runtime.
_ATTENTION_GROUPS = 4
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_BATCH, _HEADS = 0, 1


def tile_block(
    graph: fx.GraphModule,
    fakes: Sequence[Any],
    fake_mode: Any,
    launcher: EagerLauncher,
    by_batch: bool = False,
) -> Stretches:
    """Make each row-wise stretch of Dynamo's graph of a block one loop, and return what was found.

    The stretches cut attention's operands into groups and join its results, so no copy of either is made,
    and each group is an ordinary operator that a plan may store, offload or recompute.
    With `by_batch` the rows are the items of the batch, and a stretch runs on through attention.
    """
    attentions = graph.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    for node in () if by_batch else attentions:
        split_attention(node)
    graph.recompile()
    if any(isinstance(fake, torch.SymInt) for fake in fakes):
        read(graph, fakes, fake_mode)  # the first run finds out which sizes are equal
    reading = read(graph, fakes, fake_mode, by_batch)
    inputs = [
        term
        for call, fake in zip((c for c in reading.calls if c.node.op == "placeholder"), fakes, strict=True)
        if isinstance(fake, Tensor) and not isinstance(fake, nn.Parameter)
        for term in reading.terms_of(call.value)
    ]
    found = StretchFinder(reading, inputs).stretches() if inputs else Stretches([], 0, None)
    rewrite(reading, found.chains, launcher)
    return found


def split_attention(node: fx.Node) -> None:
    """Replace one call of attention by a call for each group of heads, or else of the batch.

    With dropout it stays whole, since the groups would draw other masks.
    """
    graph = node.graph
    arguments: dict[str, Any] = dict(zip(_ATTENTION_ARGUMENTS, node.args, strict=False)) | dict(node.kwargs)
    operands = {name: arguments[name] for name in _ATTENTION_ARGUMENTS[:4] if arguments.get(name) is not None}
    shapes = {name: operand.meta["example_value"].shape for name, operand in operands.items()}
    if arguments.get("dropout_p") or any(len(shapes[name]) != 4 for name in _ATTENTION_ARGUMENTS[:3]):
        return

    def sizes_along(dim: int) -> dict[str, Any]:
        """The sizes of the operands that are not broadcast along `dim`."""
        sizes = {name: shape[dim - 4] for name, shape in shapes.items() if len(shape) >= 4 - dim}
        return {name: size for name, size in sizes.items() if type(size) is not int or size > 1}

    def groups_along(dim: int) -> int:
        sizes = sizes_along(dim)
        if "query" not in sizes or any(type(size) is not int for size in sizes.values()):
            return 1
        return max(n for n in range(1, _ATTENTION_GROUPS + 1) if not any(size % n for size in sizes.values()))

    dim = max((_HEADS, _BATCH), key=groups_along)
    if (groups := groups_along(dim)) == 1:
        return
    with graph.inserting_before(node):
        parts = {}
        for name, size in sizes_along(dim).items():
            split = graph.call_function(torch.split, (operands[name], size // groups, dim - 4))
            parts[name] = [graph.call_function(operator.getitem, (split, group)) for group in range(groups)]
        results = [
            graph.call_function(
                F.scaled_dot_product_attention, (), arguments | {name: parts[name][group] for name in parts}
            )
            for group in range(groups)
        ]
        # In the layout that the kernel would have chosen, so that a later `view` still works.
        strides = node.meta["example_value"].stride()
        order = sorted(range(4), key=lambda dim: -torch_fakes.hint(strides[dim]))
        results = [graph.call_function(torch.permute, (result, order)) for result in results]
        joined = graph.call_function(torch.cat, (results, order.index(dim)))
        joined = graph.call_function(torch.permute, (joined, [order.index(dim) for dim in range(4)]))
    node.replace_all_uses_with(joined, propagate_meta=True)
    graph.erase_node(node)
