"""The tensors of a call, and how much larger one call is than another."""

import math

from fxstruct._compat import torch_tensors
from fxstruct._structure import tensors_in

Shapes = tuple[tuple[int, ...], ...]


def shapes_of(value: object) -> Shapes:
    with torch_tensors.no_torch_function():
        return tuple((t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors_in(value))


def growth(shapes: Shapes, reference: Shapes, is_quadratic: bool = False) -> float:
    """A bound on how many times larger the activations for `shapes` are than those for `reference`."""
    if shapes == reference:
        return 1.0
    if [*map(len, shapes)] != [*map(len, reference)]:
        return math.inf
    ratios = []
    for shape, other in zip(shapes, reference, strict=True):
        if shape and all(other):
            ratio = math.prod(shape) / math.prod(other)
            per_sample = math.prod(shape[1:]) / math.prod(other[1:])
            ratios.append(
                ratio * max(1, per_sample, ratio if shape[1:] == other[1:] else 1) if is_quadratic else ratio
            )
        elif shape != other:
            return math.inf
    return max(ratios, default=1.0)
