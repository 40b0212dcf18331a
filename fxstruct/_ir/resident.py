"""The memory that stays on the device between steps: weights, gradients and optimizer state."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxstruct._budget import format_bytes
from fxstruct._errors import BudgetError
from fxstruct._ir.optimizers import OptimizerLike, optimizer_bytes
from fxstruct._sizes import allocated
from fxstruct._structure import subclass


class Resident(NamedTuple):
    weights: int = 0  # parameters and buffers
    gradients: int = 0  # those of an earlier batch, which accumulation keeps through the step
    optimizer: int = 0
    update: int = 0  # what the optimizer's step adds while it runs

    @property
    def between_steps(self) -> int:
        return self.weights + self.gradients + self.optimizer

    def total_with(self, step_peak: int) -> int:
        return self.between_steps + max(step_peak, self.update)

    def left_of(self, total: int, batch: int = 0) -> int:
        """What `total` leaves for the step."""
        if (needed := self.total_with(1) + batch) > total:
            raise BudgetError(
                f"A total of {format_bytes(total)} cannot be met: before any activation, {self} take "
                f"{format_bytes(needed)}. Train fewer weights, as LoRA does, use a smaller dtype or a fused "
                "or smaller optimizer, or shard the model.",
                total,
                needed,
            )
        return total - self.between_steps - batch

    def __str__(self) -> str:
        names = ("weights", "gradients", "optimizer state", "the optimizer's step")
        return ", ".join(
            f"{name} ({format_bytes(size)})" for name, size in zip(names, self, strict=True) if size
        )


def resident_of(model: nn.Module, optimizer: OptimizerLike | None, device: torch.device) -> Resident:
    """What training `model` keeps on `device`. Nothing is allocated, and meta tensors count too."""
    weights = _pieces([*model.parameters(), *model.buffers()], device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    storages = {piece.untyped_storage() for piece in weights}
    return Resident(
        sum(allocated(storage.nbytes(), device) for storage in storages),
        sum(allocated(piece.nbytes, device) for piece in _pieces(trained, device)),
        *(() if optimizer is None else optimizer_bytes(optimizer, trained, device)),
    )


def _pieces(tensors: Iterable[Tensor], device: torch.device) -> list[Tensor]:
    """The plain tensors on `device` that these are made of."""
    pieces = (piece for tensor in tensors for piece in subclass.innermost(tensor))
    return [
        piece
        for piece in pieces
        if piece.layout is torch.strided and (piece.is_meta or piece.device == device)
    ]
