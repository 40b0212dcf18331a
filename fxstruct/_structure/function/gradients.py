"""Flat gradients to a structure, and back.

A `backward` is written without knowing which of its objects are shared, so it adds up the gradients in
all their places. Each place therefore has a gradient of its own, and these add up to the whole.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fxstruct._errors import StructureError
from fxstruct._structure import Kind, Node, Spec, flatten, unflatten
from fxstruct._structure.compare import require_order

Gradients = Sequence[Tensor | None]
_MOST_PLACES = 2**100  # still finite in float32, so that zeros stay zeros


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def structured(flat: Gradients, spec: Spec) -> object:
    """`flat` in the structure of `spec`. A shared object has its gradient in the nearest place only.

    Its other places all lead to one twin that holds zeros. A reference back to an enclosing object stays.
    """
    repeats = _repeated_edges(spec)
    if not repeats:
        return unflatten(flat, spec, bare=True)
    doubled = spec.below(spec.nodes[row].children[position] for row, position in repeats) & spec.holders()
    twins = {row: len(spec.nodes) + index for index, row in enumerate(sorted(doubled))}

    def moved(row: int, new_row: int, children: list[int]) -> Node:
        namespace = new_row if spec.nodes[row].namespace == row else None
        return dataclasses.replace(spec.nodes[row], children=children, namespace=namespace)

    nodes = [
        moved(row, row, [twins[c] if (row, i) in repeats else c for i, c in enumerate(node.children)])
        for row, node in enumerate(spec.nodes)
    ]
    nodes += (moved(row, twins[row], [twins.get(c, c) for c in spec.nodes[row].children]) for row in twins)
    finished = [new for row in spec.finished for new in (twins.get(row), row) if new is not None]
    zeros = {
        twins[row]: None if gradient is None else torch.zeros_like(gradient)
        for row, gradient in zip(spec.tensor_rows, flat, strict=True)
        if row in twins
    }
    unshared = Spec(spec.name, nodes, finished, [*spec.tensor_rows, *zeros])
    return unflatten([*flat, *zeros.values()], unshared, bare=True)


def _repeated_edges(spec: Spec) -> set[tuple[int, int]]:
    """As (row, position): each way to a holder of tensors that is neither the shortest nor a way back."""
    order, parent, others = [0], {0: 0}, []
    for row in order:
        for position, child in enumerate(spec.nodes[row].children):
            if child in parent:
                others.append((row, position, child))
            else:
                parent[child] = row
                order.append(child)
    if not others:
        return set()
    # Number the tree of shortest ways so that each row's descendants are one range.
    size = dict.fromkeys(order, 1)
    for row in reversed(order[1:]):
        size[parent[row]] += size[row]
    start, free = {0: 0}, {0: 1}
    for row in order[1:]:
        start[row] = free[parent[row]]
        free[parent[row]] += size[row]
        free[row] = start[row] + 1
    holders = spec.holders()
    return {
        (row, position)
        for row, position, child in others
        if child in holders and not start[child] <= start[row] < start[child] + size[child]
    }


def flat(given: object, spec: Spec, source: str, *, add: bool = True) -> list[Tensor | None]:
    """The gradient of each tensor of `spec`, from a structure in which None may stand for any part.

    Tangents are not added up: each place of a shared object has the whole of its tangent.
    """
    tensors, given_spec = flatten(given, spec.name, is_tensor)
    require_order(given_spec)
    pairs, edges = _pair_up(spec, given_spec, source)
    gradient_in = dict(zip(given_spec.tensor_rows, tensors, strict=True))
    found: dict[int, Tensor] = {}
    for (row, given_row), places in zip(pairs, _count_places(edges), strict=True):
        if given_row in gradient_in and (add or row not in found):
            gradient = gradient_in[given_row]
            if add and places > 1:
                gradient = gradient * float(places)
            found[row] = found[row] + gradient if row in found else gradient
    return [found.get(row) for row in spec.tensor_rows]


def _pair_up(spec: Spec, given: Spec, source: str) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Each object with the gradient that is in its place, and for each such pair the pairs inside it."""
    holders = given.holders()
    pairs, numbers, edges = [(0, 0)], {(0, 0): 0}, []
    for row, given_row in pairs:
        value, gradient = spec.nodes[row], given.nodes[given_row]
        if (value.kind is Kind.TENSOR) != (gradient.kind is Kind.TENSOR):
            raise StructureError(
                f"What {source} returned for {spec.row_paths[row]} is a {gradient.cls.__name__}, "
                f"but belongs to a {value.cls.__name__}. Match the structure."
            )
        parts, labels = value.labelled(), gradient.labelled()
        sequences = issubclass(value.cls, (tuple, list)) and issubclass(gradient.cls, (tuple, list))
        if sequences and len(value.keys) == len(gradient.keys):  # a plain tuple may stand for a named one
            count = len(value.keys)
            labels = dict(zip([*list(parts)[:count], *list(labels)[count:]], gradient.children, strict=True))
        inside = []
        for label, child in labels.items():
            if child not in holders:
                continue
            if label not in parts:
                raise StructureError(
                    f"What {source} returned for {spec.row_paths[row]} has {label}, "
                    f"which the {value.cls.__name__} it belongs to does not."
                )
            if (pair := (parts[label], child)) not in numbers:
                numbers[pair] = len(pairs)
                pairs.append(pair)
            inside.append(numbers[pair])
        edges.append(inside)
    return pairs, edges


def _count_places(edges: list[list[int]]) -> list[int]:
    """The number of ways from the first pair to each. One that is in a cycle, or behind one, counts once."""
    waiting = [0] * len(edges)
    for inside in edges:
        for pair in inside:
            waiting[pair] += 1
    places = [1] + [0] * (len(edges) - 1)
    ready = [] if waiting[0] else [0]
    for outer in ready:
        for pair in edges[outer]:
            places[pair] = min(places[pair] + places[outer], _MOST_PLACES)
            waiting[pair] -= 1
            if not waiting[pair]:
                ready.append(pair)
    return [1 if left else count for count, left in zip(places, waiting, strict=True)]
