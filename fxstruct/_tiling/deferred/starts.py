"""The calls that start a chain, each with an upper bound on the elements of its result.

The bounds spare almost every call a rehearsal on fake tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxstruct._compat import sharding


def _linear(rows: Tensor, weight: Tensor, *_: object, **__: object) -> int:
    widens = weight.shape[0] >= 2 * weight.shape[1]
    return rows.numel() // rows.shape[-1] * weight.shape[0] * widens


def _product(*args: Tensor, **_: object) -> int:
    left, right = args[-2:]
    batch = _broadcast_elements(left.shape[:-2], right.shape[:-2])
    return batch * left.shape[-2] * right.shape[-1]


def _broadcast_elements(first: Sequence[int], second: Sequence[int]) -> int:
    rank = max(len(first), len(second))
    return math.prod(map(max, *((*[1] * (rank - len(shape)), *shape) for shape in (first, second))))


def _broadcast(first: Tensor, second: object, **_: object) -> int:
    if not isinstance(second, Tensor) or first.shape == second.shape:
        return 0
    count = _broadcast_elements(first.shape, second.shape)
    return count if count >= 2 * max(first.numel(), second.numel()) else 0


def _einsum(equation: str, *operands: Any) -> int:
    tensors = operands[0] if len(operands) == 1 else operands
    terms, _, result = equation.replace(" ", "").partition("->")
    if "." in equation or not result:
        return math.prod(tensor.numel() for tensor in tensors)
    labelled = zip(terms.split(","), tensors, strict=False)
    sizes = {label: size for term, t in labelled for label, size in zip(term, t.shape, strict=False)}
    return math.prod(sizes.get(label, 1) for label in result)


def _rows(source: Tensor, index: object) -> int:
    return index.numel() * (source.numel() // source.shape[0]) if isinstance(index, Tensor) else 0


def _distances(first: Tensor, second: Tensor, *_: object, **__: object) -> int:
    return _broadcast_elements(first.shape[:-2], second.shape[:-2]) * first.shape[-2] * second.shape[-2]


def _resized(images: Tensor, *_: object, size: Any = None, scale_factor: Any = None, **__: object) -> int:
    """Only a batch can be tiled, since the loss that follows needs all channels."""
    given, rank = scale_factor if size is None else size, images.dim() - 2
    factor = math.prod(given) if isinstance(given, Sequence) else given**rank
    count = int(factor * (images.numel() if size is None else images.shape[0] * images.shape[1]))
    return count if images.shape[0] > 1 and count >= 2 * images.numel() else 0


def _filled(*args: Any, **_: object) -> int:
    """Only a matrix or more, such as a mask over pairs."""
    sizes = args[0] if isinstance(args[0], Sequence) else args
    return math.prod(sizes) if len(sizes) > 1 else 0


def _comparison(first: Tensor, second: object) -> int:
    """Its result has one byte for each pair, and is counted in elements of its operands."""
    return _broadcast(first, second) // first.element_size()


def _named(elements: Callable[..., int], names: str) -> dict[object, Callable[..., int]]:
    return {getattr(owner, name): elements for owner in (torch, Tensor) for name in names.split()}


ELEMENTS: dict[object, Callable[..., int]] = {
    sharding.linear: _linear,
    torch.einsum: _einsum,
    Tensor.__getitem__: _rows,
    F.embedding: lambda index, weight, *_, **__: _rows(weight, index),
    **dict.fromkeys(
        (torch.index_select, Tensor.index_select), lambda t, d, i: i.numel() * t.numel() // t.shape[d]
    ),
    **_named(_product, "matmul mm bmm addmm baddbmm"),
    **_named(_broadcast, "add sub mul div minimum maximum"),
    **_named(_comparison, "eq ne lt le gt ge"),
    Tensor.__eq__: _comparison,
    torch.cdist: _distances,
    F.interpolate: _resized,
    F.one_hot: lambda labels, num_classes: labels.numel() * max(0, num_classes),
    torch.eye: lambda n, m=None, **_: n * (n if m is None else m),
    **dict.fromkeys((torch.ones, torch.full), _filled),
    Tensor.__matmul__: _product,
}
