"""The bytes that the next step may add: given outright, or what is left of a total or of the device."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from fxstruct._budget import Budget, Parsed, format_bytes, parse_budget, parse_bytes
from fxstruct._compat import torch_dynamo
from fxstruct._errors import OptionError, warn_once
from fxstruct._ir.resident import Resident
from fxstruct._runtime import device_memory
from fxstruct._runtime.live import bytes_on


class MemoryBudget:
    def __init__(self, budget: Budget | None, total: int | str | None, fills_device: bool = False) -> None:
        if budget is not None and total is not None:
            raise OptionError(
                "Give a budget or a total, not both. A budget is what one step adds, "
                "and a total is every tensor on the device."
            )
        self.budget = None if budget is None else parse_budget(budget)
        self.total = None if total is None else parse_bytes(total)
        self.fills_device = fills_device
        self.warned: set[Hashable] = set()
        self._optimizers: weakref.WeakSet[Optimizer] | None = None
        self._record = 0
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, (self.budget, self.total, self.fills_device)

    @property
    def is_unlimited(self) -> bool:
        return self.budget is None and self.total is None and not self.fills_device

    def for_step(
        self, device: torch.device, weights: Callable[[], Iterable[Tensor]]
    ) -> tuple[Parsed | None, Resident]:
        if self.total is None and not self.fills_device:
            return self.budget, Resident()
        if self._optimizers is None:
            self._optimizers = weakref.WeakSet()
            hook = register_optimizer_step_post_hook(functools.partial(_after_update, weakref.ref(self)))
            weakref.finalize(self, hook.remove)
        total = self.total or device_memory.usable_bytes(device)
        resident, to_come = self._resident(device, list(weights()))
        resident._replace(gradients=resident.gradients + to_come).left_of(total)  # raises if nothing is
        self._device = device
        room = total - resident.between_steps
        grain = 1 << max(room.bit_length() - 9, 0)  # so that like steps ask for the same plan
        return room - room % grain, resident

    def _resident(self, device: torch.device, weights: list[Tensor]) -> tuple[Resident, int]:
        """What is on the device now, and the bytes of the gradients that are not there yet."""
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        states = (state for optimizer in self._optimizers or () for state in optimizer.state.values())
        optimizer = bytes_on(device, (value for state in states for value in state.values()))
        gradients = bytes_on(device, (weight.grad for weight in trained))
        # Where the allocator counts, other models and the batch are counted with the weights.
        others = max(device_memory.allocated(device).now - optimizer - gradients, 0) or bytes_on(
            device, weights
        )
        to_come = bytes_on(device, (weight for weight in trained if weight.grad is None))
        return Resident(others, gradients, optimizer), to_come

    def note_end_of_step(self) -> None:
        if self._device is not None:
            self._record = device_memory.allocated(self._device).most

    def _note_update(self, optimizer: Optimizer) -> None:
        assert self._optimizers is not None
        self._optimizers.add(optimizer)
        if (
            self.total
            and self._device
            and (most := device_memory.allocated(self._device).most) > max(self._record, self.total)
        ):
            message = (
                f"the optimizer's step peaked at {format_bytes(most)}, over the total of "
                f"{format_bytes(self.total)}. Give it fused=True or foreach=False, or raise the total."
            )
            warn_once(self.warned, "optimizer", message)


@torch_dynamo.never_compiled
def _after_update(budget: "weakref.ref[MemoryBudget]", optimizer: Optimizer, *call: object) -> None:
    if found := budget():
        found._note_update(optimizer)
