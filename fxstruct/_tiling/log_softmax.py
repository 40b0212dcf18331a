"""Fusing a log-softmax with the gather that reads it, for tiles that no compiler fuses.

Autograd scatters the gradient into a wide tensor of zeros, and makes a third from that and the log-softmax.
Here the log-softmax turns into the gradient in place.
"""

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from fxstruct._tiling.program import Instruction, Program, Result
from fxstruct._tiling.terms import flat

aten = torch.ops.aten


def fuse_log_softmax_gather(program: Program) -> Program:
    """Return the program with each such pair fused. It allows one backward, and keeps its numbering."""
    steps = list(program.steps)
    values = (*program.outputs, *(value for step in steps for value in flat(step.arguments)))
    uses = Counter(value.step for value in values if isinstance(value, Result))
    for index, step in enumerate(program.steps):
        logs = step.arguments.get("self")
        if step.op in _FUSED and isinstance(logs, Result) and uses[logs.step] == 1:
            source = steps[logs.step]
            if source.op is aten._log_softmax.default and not source.arguments["half_to_float"]:
                steps[logs.step] = Instruction(aten.alias.default, {"self": source.arguments["self"]})
                steps[index] = Instruction(
                    _FUSED[step.op], {**step.arguments, "along": source.arguments["dim"]}
                )
    return dataclasses.replace(program, steps=tuple(steps))


def _gather(self: Tensor, dim: int, index: Tensor, along: int, sparse_grad: bool = False) -> Tensor:
    dim, along = (number % max(1, self.dim()) for number in (dim, along))
    covers = dim == along and all(index.size(d) == self.size(d) for d in range(self.dim()) if d != dim)
    if covers and self.element_size() >= 4:  # in 16 bits, each step in place would round
        return _LogSoftmaxGather.apply(self, dim, index)  # type: ignore[no-any-return, no-untyped-call]
    return self.log_softmax(along).gather(dim, index)


def _nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, along: int
) -> Any:
    if weight is not None or reduction or self.dim() != 2 or target.dtype is not torch.int64:
        return aten.nll_loss_forward(self.log_softmax(along), target, weight, reduction, ignore_index)
    counted = target != ignore_index
    gathered = _gather(self, 1, (target * counted).unsqueeze(1), along).squeeze(1)
    return torch.where(counted, -gathered, 0), self.new_zeros(())


_FUSED = {aten.gather.default: _gather, aten.nll_loss_forward.default: _nll_loss}


class _LogSoftmaxGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.call = (logs := scores.log_softmax(dim)), dim, index
        return logs.gather(dim, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        logs, dim, index = vars(ctx).pop("call")
        spread = logs.exp_().mul_(-gradient.sum(dim, keepdim=True))
        return spread.scatter_add_(dim, index, gradient), None, None
