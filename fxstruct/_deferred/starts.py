"""The calls that start a chain, each with an upper bound on the elements of its result.

The bounds spare almost every call a rehearsal on fake tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _linear(rows: Tensor, weight: Tensor, *_: object) -> int:
    widens = weight.shape[0] >= 2 * weight.shape[1]
    return rows.numel() // rows.shape[-1] * weight.shape[0] * widens


def _product(*args: Tensor) -> int:
    left, right = args[-2:]
    batch = _broadcast_elements(left.shape[:-2], right.shape[:-2])
    return batch * left.shape[-2] * right.shape[-1]


def _broadcast_elements(first: Sequence[int], second: Sequence[int]) -> int:
    rank = max(len(first), len(second))
    return math.prod(map(max, *((*[1] * (rank - len(shape)), *shape) for shape in (first, second))))


def _broadcast(first: Tensor, second: object) -> int:
    if not isinstance(second, Tensor) or first.shape == second.shape:
        return 0
    count = _broadcast_elements(first.shape, second.shape)
    return count if count >= 2 * max(first.numel(), second.numel()) else 0


def _einsum(equation: str, *operands: Any) -> int:
    tensors = operands[0] if len(operands) == 1 else operands
    terms, _, result = equation.replace(" ", "").partition("->")
    if "." in equation or not result:
        return math.prod(tensor.numel() for tensor in tensors)
    sizes = {
        k: n
        for term, t in zip(terms.split(","), tensors, strict=False)
        for k, n in zip(term, t.shape, strict=False)
    }
    return math.prod(sizes.get(label, 1) for label in result)


def _rows(source: Tensor, index: object) -> int:
    return index.numel() * (source.numel() // source.shape[0]) if isinstance(index, Tensor) else 0


ELEMENTS: dict[object, Callable[..., int]] = {
    F.linear: _linear,
    torch.einsum: _einsum,
    Tensor.__getitem__: _rows,
    F.embedding: lambda index, weight, *_: _rows(weight, index),
    **dict.fromkeys(
        (torch.index_select, Tensor.index_select), lambda t, d, i: i.numel() * t.numel() // t.shape[d]
    ),
    **{
        getattr(owner, name): _product
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "addmm")
    },
    **{getattr(owner, name): _broadcast for owner in (torch, Tensor) for name in ("add", "sub", "mul")},
    Tensor.__matmul__: _product,
}
