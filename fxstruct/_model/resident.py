"""The memory that stays on the device between steps: weights, gradients and optimizer state."""

from typing import NamedTuple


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
