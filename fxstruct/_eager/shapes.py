"""The tensors of a call, and how much larger one call is than another."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from fxstruct._compat import torch_tensors

Shapes = tuple[tuple[int, ...], ...]
DEPTH = 4


def tensors_within(value: object, depth: int = DEPTH) -> Iterator[Tensor]:
    """A cheap look, on every call. A tensor that it misses makes a plan less apt, and never wrong."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_within(item, depth - 1)
    elif depth and not callable(value) and hasattr(value, "__dict__"):
        yield from tensors_within(vars(value), depth - 1)


def shapes_of(value: object) -> Shapes:
    with torch_tensors.no_torch_function():
        return tuple((t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors_within(value))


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
