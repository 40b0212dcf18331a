"""Counting tensors that exist already, where no allocator's report covers them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fxstruct._compat import torch_engine
from fxstruct._structure.storages import storages_on


def bytes_on(device: torch.device, values: Iterable[object]) -> int:
    return sum(storage.nbytes() for storage in storages_on(device, values))


def reachable(roots: list[Node | None]) -> Iterator[Node]:
    seen: set[Node] = set()
    while roots:
        if (node := roots.pop()) is not None and node not in seen:
            seen.add(node)
            roots += (source for source, _ in node.next_functions)
            yield node


def activations_behind(device: torch.device, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """The storages of those `tensors` that were computed, and of what their history has saved."""
    computed = [tensor for tensor in tensors if not tensor.is_leaf]
    nodes = list(reachable([tensor.grad_fn for tensor in computed]))
    leaves = storages_on(device, map(torch_engine.leaf_of, nodes))
    saved = [value for node in nodes for value in torch_engine.saved_by(node)]
    weights = storages_on(device, filter(torch_engine.is_weight, saved))
    older = {id(storage) for storage in (*leaves, *weights)}
    return [storage for storage in storages_on(device, [*computed, *saved]) if id(storage) not in older]
