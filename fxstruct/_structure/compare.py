"""Where two structures differ, apart from their tensors' data."""

import reprlib
from typing import Any

import numpy as np

from fxstruct._structure.walk import Kind, Node, Spec


def same_value(first: Any, second: Any) -> bool:
    """Equality that tells 1 from True, finds NaN equal to itself, and accepts arrays."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "fc")
    if isinstance(first, (float, np.floating)) and first != first:
        return bool(second != second)
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # an element-wise comparison has no single answer
        return False


def first_difference(first: Spec, second: Spec, name: str = "value") -> str | None:
    """A clause that names the first path at which the specs disagree, or None if they agree."""
    pending = [(first.root, second.root, name)]
    seen = set()
    while pending:
        left, right, path = pending.pop()
        if (left, right) in seen:
            continue
        seen.add((left, right))
        if mismatch := _mismatch(left, right):
            return f"{path} {mismatch}"
        children = [(a, b, path + label) for (label, a), (_, b) in zip(left.items, right.items, strict=True)]
        children += [(a, right.attributes[key], f"{path}.{key}") for key, a in left.attributes.items()]
        pending += reversed(children)
    return None


def _mismatch(left: Node, right: Node) -> str | None:
    if left.cls is not right.cls or left.kind is not right.kind:
        return f"is a {left.cls.__name__} in one and a {right.cls.__name__} in the other"
    labels = [[label for label, _ in node.items] for node in (left, right)]
    if labels[0] != labels[1]:
        return "has items {} in one and {} in the other".format(*(reprlib.repr("".join(x)) for x in labels))
    if missing := left.attributes.keys() ^ right.attributes.keys():
        return f"has the attribute {min(missing)!r} in only one"
    if same_value(left.context, right.context):
        return None
    if left.kind is Kind.TENSOR:
        return "is a tensor that appears twice in only one"
    return f"is {reprlib.repr(left.context)} in one and {reprlib.repr(right.context)} in the other"
