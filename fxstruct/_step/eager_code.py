"""Estimating the eager code around a step's compiled graphs, from the autograd nodes that it left."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fxstruct._compat import torch_autograd, torch_engine

TEMPORARIES = 3  # times the largest result, for one eager operator's backward
_TAKE_NO_MEMORY = (
    "View", "UnsafeView", "Reshape", "Transpose", "TBackward", "Permute", "Expand", "Squeeze", "Unsqueeze",
    "Alias", "RegisterPostBackward", "_DDPSink", "torch::autograd::",
)  # fmt: skip


class EagerCode(NamedTuple):
    """The bytes of the eager code between two compiled graphs."""

    held: int = 0
    peak: int = 0
    gradients: int = 0


def compiled_node(outputs: Sequence[Any]) -> Any:
    """The autograd node of the compiled call that returned `outputs`, if there is one."""
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        for _ in range(8):  # AOTAutograd rebuilds views of its outputs outside the node
            if node is None or not node.next_functions:
                break
            if torch_autograd.is_compiled_function(torch_autograd.function_of(node) or object):
                return node
            node = node.next_functions[0][0]
    return None


def estimate_eager_code(nodes: Sequence[Any], thread: int) -> list[EagerCode]:
    """The code before, between and after the compiled `nodes`, in the backward that `thread` started."""
    compiled = set(map(torch_engine.sequence_number, nodes))
    sizes: list[list[int]] = [[] for _ in range(len(nodes) + 1)]
    leaves: list[dict[int, int]] = [{} for _ in sizes]
    for node in reachable([*nodes, *torch_engine.backward_roots(thread)]):
        number = torch_engine.sequence_number(node)
        if number in compiled or hasattr(node, "variable"):
            continue
        place, takes_memory = (
            sum(number > other for other in compiled),
            not node.name().startswith(_TAKE_NO_MEMORY),
        )
        if takes_memory:
            sizes[place] += map(_bytes, torch_engine.gradient_layouts(node))
        if takes_memory or torch_autograd.function_of(node) is None:
            weights = (source.variable for source, _ in node.next_functions if hasattr(source, "variable"))
            leaves[place] |= {id(weight): weight.numel() * weight.element_size() for weight in weights}
    return [
        EagerCode(sum(found), sum(found) + TEMPORARIES * max(found, default=0), sum(weights.values()))
        for found, weights in zip(sizes, leaves, strict=True)
    ]


def reachable(roots: list[Any]) -> Iterator[Any]:
    seen = {None}
    while roots:
        if (node := roots.pop()) not in seen:
            seen.add(node)
            roots += (source for source, _ in node.next_functions)
            yield node


def _bytes(layout: Any) -> int:
    try:
        return int(math.prod(layout.shape) * layout.dtype.itemsize)
    except RuntimeError:  # a nested tensor, or an output that takes no gradient
        return 0
