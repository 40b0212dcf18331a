"""Walking autograd's graph. No public name tells a node's age, or the tensor that it accumulates into."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.checkpoint import CheckpointFunction

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(__name__, "verify", next_node_number="torch._C._autograd:_get_sequence_nr")
_this = sys.modules[__name__]


def leaf_of(node: object) -> Tensor | None:
    return getattr(node, "variable", None) if type(node).__name__ == "AccumulateGrad" else None


def is_accumulator(node: object) -> bool:
    return leaf_of(node) is not None


def frontier(
    roots: Sequence[Tensor], first: int, older: Collection[object]
) -> tuple[list[GradientEdge], bool]:
    """The edges by which gradients leave the nodes that this thread has made, from number `first` on.

    Also returns whether one of those nodes is a reentrant checkpoint. Numbers count within each thread, so
    nodes that are known to be `older` are named too.
    """
    numbers = range(first, _this.next_node_number())
    pending: list[Any] = [root.grad_fn for root in roots]
    seen, edges, is_reentrant = set(pending), {}, False
    while pending:
        node = pending.pop()
        is_reentrant |= getattr(node, "_forward_cls", None) is CheckpointFunction
        for child, output in node.next_functions:
            if child is None:
                continue
            if is_accumulator(child) or child in older or child._sequence_nr() not in numbers:
                edges[child, output] = GradientEdge(child, output)
            elif child not in seen:
                seen.add(child)
                pending.append(child)
    return list(edges.values()), is_reentrant
