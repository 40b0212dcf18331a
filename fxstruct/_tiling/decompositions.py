"""Operators rewritten so that whatever crosses tiles is a plain sum.

Each function returns NotImplemented for a call that needs no rewriting.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # torch's codes for a loss's reduction


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sixteen bits would overflow, or round at every tile."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _mean(
    self: Tensor, dim: tuple[int, ...] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or self.dtype
    count = math.prod(self.shape[d] for d in dim) if dim and self.dim() else self.numel()
    return (self.sum(dim or None, keepdim, dtype=summing_dtype(dtype)) / count).to(dtype)


def _elementwise_loss(op: Any, reduction: int = _MEAN, **arguments: Any) -> Any:
    if reduction == _NONE:
        return NotImplemented
    each = op(reduction=_NONE, **arguments)
    return each.mean() if reduction == _MEAN else each.sum()


def _nll_loss(
    op: Any, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> Any:
    """The mean is over the labels that are not ignored, which are counted before any tile runs."""
    if reduction == _NONE or self.dim() < 2:
        return NotImplemented
    dtype = summing_dtype(self.dtype)
    total = op(self, target, weight, _NONE, ignore_index)[0].sum(dtype=dtype)
    counted = target != ignore_index
    count = (counted if weight is None else weight[target * counted] * counted).sum(dtype=dtype)
    return (total / count if reduction == _MEAN else total).to(self.dtype), count.to(self.dtype)


def _scattered_sum(op: Any, self: Tensor, **arguments: Any) -> Tensor:
    """Each tile scatters into zeros, so that `self` is counted once."""
    return self + op(self.new_zeros(()).expand(self.shape), **arguments)  # type: ignore[no-any-return]


def _scatter_reduce(reduce: str, include_self: bool = True, **arguments: Any) -> Any:
    is_sum = reduce == "sum" and include_self
    return _scattered_sum(aten.scatter_add.default, **arguments) if is_sum else NotImplemented


def _index_put(accumulate: bool = False, **arguments: Any) -> Any:
    if not accumulate:
        return NotImplemented
    return _scattered_sum(aten.index_put.default, accumulate=True, **arguments)


def one_from_each_row(matrix: Tensor, columns: Tensor) -> Tensor:
    columns = torch.where(columns < 0, columns + matrix.shape[1], columns)
    return matrix.gather(1, columns.to(matrix.device).unsqueeze(1)).squeeze(1)


def _copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """The functional form of `copy_` has no derivative."""
    return src.to(self).expand(self.shape).clone()


def _eye(n: int, m: int | None = None, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    rows, columns = (torch.arange(size, device=options.get("device")) for size in (n, n if m is None else m))
    return (rows.unsqueeze(1) == columns).to(dtype or torch.get_default_dtype())


def _triangle(keeps: Callable[[Tensor, Tensor], Tensor], self: Tensor, diagonal: int = 0) -> Tensor:
    """A tile does not know its position, so it is given its part of each range."""
    rows, columns = (torch.arange(size, device=self.device) for size in self.shape[-2:])
    return self.masked_fill(keeps(columns, (rows + diagonal).unsqueeze(1)).logical_not(), 0)


def _diagonal_copy(self: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if self.dim() != 2 or offset or self.shape[0] != self.shape[1]:
        return NotImplemented
    return one_from_each_row(self, torch.arange(self.shape[0], device=self.device))


def _log_sigmoid(self: Tensor) -> tuple[Tensor, Tensor]:
    """Its second result is a scratch buffer whose shape depends on the device."""
    return -torch.nn.functional.softplus(-self, threshold=40), self.new_empty(0)


ELEMENTWISE_LOSSES = (
    "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)  # fmt: skip


def _each(function: Callable[..., Any], *names: str) -> dict[Any, Callable[..., Any]]:
    return {(op := getattr(aten, name).default): functools.partial(function, op) for name in names}


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    **dict.fromkeys((aten.eye.default, aten.eye.m), _eye),
    **_each(_elementwise_loss, *ELEMENTWISE_LOSSES),
    **_each(_nll_loss, "nll_loss_forward", "nll_loss2d_forward"),
    **_each(_scattered_sum, "index_add", "scatter_add"),
    aten.triu.default: functools.partial(_triangle, torch.ge),
    aten.tril.default: functools.partial(_triangle, torch.le),
    aten.diagonal_copy.default: _diagonal_copy,
    # Torch decomposes resizing into this.
    aten._unsafe_index.Tensor: lambda self, indices: aten.index.Tensor(self, indices),
    aten.copy.default: _copy,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.index_put.default: _index_put,
    aten.log_sigmoid_forward.default: _log_sigmoid,
}
