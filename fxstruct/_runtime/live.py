"""Counting tensors that exist already, where no allocator's report covers them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fxstruct._compat import torch_engine, torch_tensors
from fxstruct._structure import subclass


def storages_on(device: torch.device, values: Iterable[object]) -> list[torch.UntypedStorage]:
    """Each storage once. A wrapper subclass counts as its parts, and anything but a tensor as nothing."""
    found = {}
    pending = list(values)
    with torch_tensors.no_torch_function():
        while pending:
            if not isinstance(tensor := pending.pop(), Tensor):
                continue
            if subclass.is_wrapper(tensor):
                pending += subclass.inner_tensors(tensor)[0].values()
            elif tensor.device == device and torch_tensors.is_ordinary(tensor):
                storage = tensor.untyped_storage()
                found[id(storage)] = storage
    return list(found.values())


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
    leaves = storages_on(device, (getattr(node, "variable", None) for node in nodes))
    saved = [value for node in nodes for value in torch_engine.saved_by(node)]
    weights = storages_on(device, filter(torch_engine.is_weight, saved))
    older = {id(storage) for storage in (*leaves, *weights)}
    return [storage for storage in storages_on(device, [*computed, *saved]) if id(storage) not in older]
