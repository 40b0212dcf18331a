"""Fusing a log-softmax with the cast before it and the gather after it.

Autograd would scatter the gradient into a wide tensor of zeros, make a third from that and the log-softmax,
and cast it back. Here one float32 copy of the scores turns into probabilities in place, and one more pass
scales and casts them. For bfloat16 scores that moves 22 bytes for each, where autograd moves 60.
For a compiler the three are written so that they make one kernel, which reads each row twice.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_ops
from fxstruct._tiling.program import Instruction, Program, Result
from fxstruct._tiling.terms import flat

aten = torch.ops.aten

_COMMUTE_WITH_CASTS = (aten.reshape.default, aten.alias.default, aten.clone.default, aten.slice.Tensor)


class _Softmax(NamedTuple):
    dim: int
    dtype: torch.dtype | None  # that the scores are cast to
    is_compiled: bool


def fuse_log_softmax_gather(program: Program, is_compiled: bool = False) -> Program:
    """Return the program with each such pair fused. It allows one backward, and keeps its numbering."""
    steps = list(program.steps)
    values = (*program.outputs, *(value for step in steps for value in flat(step.arguments)))
    uses = Counter(value.step for value in values if isinstance(value, Result))

    def source_of(index: int) -> int | None:
        """The step that makes the first operand of this one, if nothing else reads it."""
        value = steps[index].arguments.get("self")
        return value.step if isinstance(value, Result) and uses[value.step] == 1 else None

    def skip(index: int) -> None:
        steps[index] = Instruction(aten.alias.default, {"self": steps[index].arguments["self"]})

    for index, step in enumerate(program.steps):
        logs = source_of(index) if step.op in _FUSED else None
        if logs is None or steps[logs].op is not aten._log_softmax.default:
            continue
        along, widens = (steps[logs].arguments[name] for name in ("dim", "half_to_float"))
        cast = source_of(logs)
        while cast is not None and steps[cast].op in _COMMUTE_WITH_CASTS:
            cast = source_of(cast)
        if cast is not None and not widens and _casts_to_float32(steps[cast]):
            skip(cast)
            widens = True
        skip(logs)
        softmax = _Softmax(along, torch.float32 if widens else None, is_compiled)
        steps[index] = Instruction(_FUSED[step.op], {**step.arguments, "softmax": softmax})
    return dataclasses.replace(program, steps=tuple(steps))


def _casts_to_float32(step: Instruction) -> bool:
    is_cast = step.op is aten._to_copy.default and step.arguments.get("device") is None
    return is_cast and step.arguments.get("dtype") is torch.float32


def _gather(self: Tensor, dim: int, index: Tensor, softmax: _Softmax, sparse_grad: bool = False) -> Tensor:
    dim, along = (number % max(1, self.dim()) for number in (dim, softmax.dim))
    dtype = softmax.dtype or self.dtype
    covers = dim == along and all(index.size(d) == self.size(d) for d in range(self.dim()) if d != dim)
    # 16 bits would round.
    is_exact = self.is_floating_point() and dtype.itemsize >= max(4, self.element_size())
    if not (covers and is_exact and self.dim()) or (softmax.is_compiled and index.size(dim) != 1):
        return self.log_softmax(along, dtype).gather(dim, index)
    if softmax.is_compiled:
        return _by_reductions(self.to(dtype), dim, index)
    return _LogSoftmaxGather.apply(self, dim, index, dtype)  # type: ignore[no-any-return, no-untyped-call]


def _by_reductions(scores: Tensor, dim: int, index: Tensor) -> Tensor:
    """The score is picked by a masked sum, so backward needs no sum over a one-hot row."""
    classes = torch.arange(scores.size(dim), device=scores.device)
    torch_ops.assert_on_device(((index >= 0) & (index < scores.size(dim))).all(), "a label is out of bounds")
    is_picked = classes.reshape(-1, *[1] * (scores.dim() - dim - 1)) == index
    top = scores.detach().amax(dim, keepdim=True)
    total = (scores - top).exp().sum(dim, keepdim=True)
    return torch.where(is_picked, scores, 0).sum(dim, keepdim=True) - top - total.log()


def _nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, softmax: _Softmax
) -> Any:
    """A loop only holds it with no reduction, and with classes as the second dimension."""
    target = target.long()
    counted = target != ignore_index
    target = target * counted
    gathered = _gather(self, 1, target.unsqueeze(1), softmax).squeeze(1)
    weighted = gathered if weight is None else gathered * torch.where(counted, weight[target], 0)
    return torch.where(counted, -weighted, 0), gathered.new_zeros(())


_FUSED: dict[Any, Callable[..., Any]] = {
    aten.gather.default: _gather,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
}


class _LogSoftmaxGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, dim: int, index: Tensor, dtype: torch.dtype) -> Tensor:
        if scores.dtype == dtype:
            chances = scores.softmax(dim)
        else:
            chances = scores.to(dtype, memory_format=torch.contiguous_format)
            torch.softmax(chances, dim, out=chances)
        # A gathered probability may have underflowed. The largest cannot, so logarithms are taken from it.
        top, position = scores.max(dim, keepdim=True)
        ctx.call = chances, dim, index, scores.dtype
        return scores.gather(dim, index).to(dtype) - top + chances.gather(dim, position).log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        chances, dim, index, dtype = vars(ctx).pop("call")
        factor = -gradient.sum(dim, keepdim=True)
        if index.size(dim) > 1 or dtype == chances.dtype or chances.is_cpu:
            return chances.mul_(factor).scatter_add_(dim, index, gradient).to(dtype), None, None, None
        chances.scatter_add_(dim, index, torch.full_like(gradient, -1))
        return torch.mul(chances, factor, out=torch.empty_like(chances, dtype=dtype)), None, None, None
