"""Where two structures differ, apart from their tensors' data."""

import dataclasses
import reprlib
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fxstruct._errors import StructureError
from fxstruct._structure.objects import captured, is_atom
from fxstruct._structure.spec import Kind, Node, Spec


def same_value(first: Any, second: Any) -> bool:
    """Equality that tells 1 from True and 0.0 from -0.0, finds NaN equal to itself, and accepts arrays."""
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, Tensor):
        return False
    if isinstance(first, np.ndarray):
        return first.dtype == second.dtype and np.array_equal(first, second, first.dtype.kind in "fc")
    if isinstance(first, (float, np.floating)):
        return repr(first) == repr(second)
    if isinstance(first, types.FunctionType):
        return _same_function(first, second)
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(same_value, first, second))
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # an element-wise comparison has no single answer
        return False


def _same_function(first: types.FunctionType, second: types.FunctionType) -> bool:
    """Each run of a `lambda` or a `def` makes another object, which behaves alike if it captures the same."""
    if first.__code__ is not second.__code__ or first.__globals__ is not second.__globals__:
        return False
    ours, theirs = captured(first), captured(second)
    return len(ours) == len(theirs) and all(
        a is b or (is_atom(a) and same_value(a, b)) for a, b in zip(ours, theirs, strict=True)
    )


def first_difference(first: Spec, second: Spec) -> str | None:
    """A clause that names the first path at which the specs disagree, or None if they agree.

    Specs that agree list their tensors in the same order.
    """
    return _pair_rows(first, second, any_order=False)[1]


def pair_tensors(first: Spec, second: Spec) -> list[int] | str:
    """For each tensor of `first`, the position of its like among those of `second`, or else a difference.

    Attributes, and the items of dictionaries, are paired by name.
    """
    partners, difference = _pair_rows(first, second, any_order=True)
    positions = {row: position for position, row in enumerate(second.tensor_rows)}
    return difference or [positions[partners[row]] for row in first.tensor_rows]


def _pair_rows(first: Spec, second: Spec, *, any_order: bool) -> tuple[dict[int, int], str | None]:
    pending, seen = [(0, 0)], set()
    partners: tuple[dict[int, int], dict[int, int]] = {}, {}
    while pending:
        left, right = pair = pending.pop()
        if pair in seen:
            continue
        seen.add(pair)
        nodes = first.nodes[left], second.nodes[right]
        if any_order:
            nodes = nodes[0], _in_order_of(*nodes)
        mismatch = _mismatch(*nodes)
        if not mismatch and _has_identity(nodes[0]):
            paired = partners[0].setdefault(left, right), partners[1].setdefault(right, left)
            if paired != (right, left):
                mismatch = f"is a {'tensor' if nodes[0].kind is Kind.TENSOR else nodes[0].cls.__name__} "
                mismatch += "that appears twice in only one"
        if mismatch:
            return {}, f"{first.row_paths[left]} {mismatch}"
        pending += reversed(list(zip(nodes[0].children, nodes[1].children, strict=True)))
    return partners[0], None


def _in_order_of(model: Node, node: Node) -> Node:
    """`node`, with its attributes and its keys in the order of `model`'s, where it has the same ones."""
    is_keyed = node.kind is Kind.NATIVE and issubclass(node.cls, dict)
    items = _order(node.keys, model.keys) if is_keyed else range(len(node.keys))
    names = _order(node.names, model.names)
    places = [*items, *(len(items) + place for place in names)]
    if places == sorted(places):
        return node
    return dataclasses.replace(
        node,
        children=[node.children[place] for place in places],
        keys=[node.keys[place] for place in items] if is_keyed else node.keys,
        names=[node.names[place] for place in names],
        mirrors={name: items.index(place) for name, place in (node.mirrors or {}).items()},
    )


def _order(own: Sequence[object], wanted: Sequence[object]) -> Sequence[int]:
    places = {key: place for place, key in enumerate(own)}
    return [places[key] for key in wanted] if places.keys() == set(wanted) else range(len(own))


def _has_identity(node: Node) -> bool:
    """Whether code can tell one such object met twice from two equal ones, by changing it."""
    immutable = issubclass(node.cls, (tuple, frozenset, slice, types.MethodType))
    return node.kind not in (Kind.ATOM, Kind.OPAQUE) and not immutable


def _mismatch(left: Node, right: Node) -> str | None:
    if left.cls is not right.cls or left.kind is not right.kind:
        return f"is a {left.cls.__name__} in one and a {right.cls.__name__} in the other"
    if not same_value(left.keys, right.keys):
        labels = ("".join(map(node.label, range(len(node.keys)))) for node in (left, right))
        return "has items {} in one and {} in the other".format(*map(reprlib.repr, labels))
    if list(left.names) != list(right.names):
        if missing := set(left.names) ^ set(right.names):
            return f"has the attribute {min(missing)!r} in only one"
        return "has its attributes in another order in each"
    if (left.mirrors or {}) != (right.mirrors or {}) or (left.namespace is None) != (right.namespace is None):
        return "shares its attributes differently in each"
    if same_value(left.context, right.context):
        return None
    return f"is {reprlib.repr(left.context)} in one and {reprlib.repr(right.context)} in the other"


def require_order(spec: Spec) -> None:
    """Refuse a structure whose tensors cannot be paired with those of another like it."""
    sets = [row for row in spec.finished if issubclass(spec.nodes[row].cls, (set, frozenset))]
    holders = spec.holders() if sets else set()
    for row in sets:
        if row in holders and len(spec.nodes[row].keys) > 1:
            raise StructureError(
                f"{spec.row_paths[row]} is a set that holds tensors. It has no order, so they cannot be "
                "paired with those of another. Use a list or a dict."
            )
