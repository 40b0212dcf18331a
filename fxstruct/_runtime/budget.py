"""The bytes that the next step may add: given outright, or what is left of a total or of the device."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from fxstruct._budget import Budget, Parsed, format_bytes, parse_budget, parse_bytes
from fxstruct._compat import torch_dynamo, torch_engine, torch_tensors
from fxstruct._config import GUESSED_BUDGET
from fxstruct._errors import OptionError, warn_once
from fxstruct._planner.report.resident import Resident, first_update_bytes
from fxstruct._runtime import device_memory
from fxstruct._structure.storages import bytes_on

Weights = Callable[[], Iterable[Tensor]]


class StepBudget(NamedTuple):
    budget: Parsed | None
    resident: Resident = Resident()
    is_promised: bool = True  # to the user, so that going over it is reported
    unplanned: int = 0  # bytes that the step takes and its profile may not show


def guessed_budget(weights: Iterable[Tensor]) -> int:
    """The bytes to tile by, until "min" or a share has a number."""
    return max(GUESSED_BUDGET, sum(weight.numel() * weight.element_size() for weight in weights) // 2)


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
        self.optimizers_in_backward = 0  # the step in which each first ran also allocated its state
        self._optimizers: weakref.WeakSet[Optimizer] | None = None  # that have stepped
        self._weights: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._has_stepped = False
        self._record = 0
        self._device: torch.device | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, (self.budget, self.total, self.fills_device)

    @property
    def is_unlimited(self) -> bool:
        return self.budget is None and self.total is None and not self.fills_device

    def for_call(self, device: torch.device, weights: Weights) -> StepBudget:
        """What is left now. It refuses nothing, as suits a call with no gradients."""
        device_memory.take_workspaces(device, has_backward=False)
        if self.total is None and not self.fills_device:
            return StepBudget(self.budget)
        total, resident = self.total or device_memory.usable_bytes(device), self._resident(device, weights)
        room = max(1, total - resident.between_steps)
        grain = 1 << max(room.bit_length() - 9, 0)  # so that like steps ask for the same plan
        return StepBudget(room - room % grain, resident)

    def for_step(self, device: torch.device, weights: Weights, trained: Weights | None = None) -> StepBudget:
        """The same for a step that gives dense gradients to `trained`. Raises if nothing would be left."""
        device_memory.take_workspaces(device, has_backward=True)
        if self._device is None and (self.total or self.fills_device):
            gc.collect()  # a step that failed before the limit was set has left its tensors in cycles
        found, self._device = self.for_call(device, weights), device
        if self._optimizers is None and not self.is_unlimited:
            self._optimizers = weakref.WeakSet()
            _watchers().add(self)
        if not self._has_stepped and not self.is_unlimited:
            self._weights.update((id(weight), weight) for weight in weights())
        if self.total or self.fills_device:
            # Once a step has been measured, its gradients are part of its peak, however long they live.
            to_come = () if self._has_stepped else filter(_will_keep_gradient, (trained or weights)())
            if (gradients := bytes_on(device, to_come)) or found.budget == 1:
                resident = found.resident._replace(gradients=found.resident.gradients + gradients)
                resident.left_of(self.total or device_memory.capacity(device))
        return found

    def _resident(self, device: torch.device, weights: Weights) -> Resident:
        """What is on the device now."""
        listed = list(weights())
        states = (state for optimizer in self._optimizers or () for state in optimizer.state.values())
        optimizer = bytes_on(device, (value for state in states for value in state.values()))
        gradients = bytes_on(device, (w.grad for w in listed if w.requires_grad and w.is_leaf))
        # Where the allocator counts, other models and the batch are counted with the weights.
        others = max(device_memory.allocated(device).now - optimizer - gradients, 0)
        return Resident(others or bytes_on(device, listed), gradients, optimizer)

    def note_end_of_step(self) -> None:
        if self._device is not None:
            self._has_stepped, self._record = True, device_memory.allocated(self._device).most

    def _updates_the_model(self, optimizer: Optimizer) -> bool:
        return any(id(w) in self._weights for group in optimizer.param_groups for w in group["params"])

    def _before_update(self, optimizer: Optimizer) -> None:
        """Before an optimizer of the model allocates its state, raise if that cannot fit."""
        assert self._optimizers is not None and self._device is not None
        if optimizer in self._optimizers or optimizer.state:
            return
        if not self._updates_the_model(optimizer):
            return
        device = self._device
        if torch_engine.in_backward():
            self.optimizers_in_backward += 1
        # Another library's may wrap a real optimizer, which a trial on meta tensors would step.
        is_known = type(optimizer).step.__module__.startswith("torch.optim.")
        if is_known and (self.total or device.type == "cuda"):
            with contextlib.suppress(OptionError):  # it cannot step on meta tensors
                state, update = first_update_bytes(optimizer, device)
                now = self._resident(device, self._weights.values)
                after = now._replace(optimizer=now.optimizer + state)
                if self.total:
                    after.left_of(self.total)
                if device.type == "cuda":
                    after._replace(update=update).left_of(device_memory.capacity(device))

    def _after_update(self, optimizer: Optimizer) -> None:
        assert self._optimizers is not None and self._device is not None
        self._optimizers.add(optimizer)
        if (
            self.total
            and not torch_engine.in_backward()  # there it is part of the step
            and (most := device_memory.allocated(self._device).most) > max(self._record, self.total)
            and self._updates_the_model(optimizer)
        ):
            message = (
                f"the optimizer's step peaked at {format_bytes(most)}, over the total of "
                f"{format_bytes(self.total)}. Give it fused=True or foreach=False, or raise the total."
            )
            warn_once(self.warned, "optimizer", message)


def _will_keep_gradient(weight: Tensor) -> bool:
    """A hook may apply the gradient and free it, as an optimizer inside backward does."""
    is_hooked = any(torch_tensors.hook_tables(weight)) or hasattr(weight, "_in_backward_optimizers")
    return weight.requires_grad and weight.is_leaf and weight.grad is None and not is_hooked


@functools.cache
def _watchers() -> weakref.WeakSet[MemoryBudget]:
    """The budgets that follow optimizers. The hooks stay: to remove one while they run would raise."""
    budgets = weakref.WeakSet[MemoryBudget]()

    def tell(method: Callable[[MemoryBudget, Optimizer], None], optimizer: Optimizer, *call: object) -> None:
        for budget in list(budgets):
            method(budget, optimizer)

    hook = torch_dynamo.never_compiled(tell)
    register_optimizer_step_pre_hook(functools.partial(hook, MemoryBudget._before_update))
    register_optimizer_step_post_hook(functools.partial(hook, MemoryBudget._after_update))
    return budgets
