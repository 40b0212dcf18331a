"""Where each call of a limited model enters: it finds or begins the step, and hands over to its executor."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._call import calling
from fxstruct._compat import sharding, torch_autograd, torch_callers, torch_engine, torch_modes, torch_tensors
from fxstruct._eager.blocks import Callee
from fxstruct._eager.compiled_blocks import DynamoBackend
from fxstruct._eager.executor import EagerExecutor, EagerOptions
from fxstruct._eager.forward_only import ForwardCalls, signature_of
from fxstruct._eager.shapes import Shapes, shapes_of
from fxstruct._errors import warn_once
from fxstruct._regions.label import Region
from fxstruct._runtime.budget import MemoryBudget, StepBudget, guessed_budget
from fxstruct._runtime.controller import StepSignature
from fxstruct._runtime.monitor import ANOTHER_THREAD
from fxstruct._runtime.step import Runtime, Step, limited_step, note_use
from fxstruct._structure import tensors_in
from fxstruct._tape import recording

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Limiter:
    """The model and its parts share one. It holds no module, so that copies and replicas need no care."""

    def __init__(
        self,
        budget: MemoryBudget,
        blocks: Sequence[str],
        offload: bool | int,
        defers: bool,
        backend: DynamoBackend | None = None,
    ) -> None:
        self.runtime, self.forward_calls = Runtime(budget), ForwardCalls(budget)
        self.options = EagerOptions(Region("limit"), blocks, offload, defers, backend)
        self.thread = threading.local()
        self.model: Callable[[], nn.Module | None] = lambda: None  # a weak reference
        self.covers_layers = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Limiter, (self.runtime.budget, *self.options[1:])

    @contextlib.contextmanager
    def calling(
        self, callee: Callee, arguments: Arguments, is_compiled: bool
    ) -> Iterator[Callable[[object], None]]:
        """Around one call of the model or of a part. Hand its output to the function that this yields."""
        if _is_in_other_hands():
            yield lambda output: None
        elif not torch.is_grad_enabled():
            with self._without_gradients(callee, arguments, is_compiled):
                yield lambda output: None
        elif not torch_autograd.hooks_are_allowed():
            message = "limit recomputes nothing here, because torch.func's gradients forbid hooks."
            warn_once(self.runtime.budget.warned, "torch.func", message)
            yield lambda output: None
        else:
            shapes = shapes_of(arguments)
            step = self.runtime.open_step() or self._new_step(callee, arguments, shapes, is_compiled)
            executor, monitor = step.executor(EagerExecutor), step.monitor
            assert executor is not None
            with step.calling(is_limited=True), executor.calling(callee, arguments, shapes, is_compiled):
                yield lambda output: monitor.follow(tensors_in(output))
            if monitor.reached and monitor.is_open:  # it ran a backward itself, and none may follow
                step.check(monitor.measurement())
            if torch_callers.is_replica(callee.module):  # its thread ends here, and another runs backward
                monitor.close(ANOTHER_THREAD)

    def _new_step(self, callee: Callee, arguments: Arguments, shapes: Shapes, is_compiled: bool) -> Step:
        module, budget = callee.module, self.runtime.budget
        weights = list(itertools.filterfalse(nn.parameter.is_lazy, module.parameters()))
        device = _device_of(weights, arguments)
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        everything = functools.partial(self._tensors, callee)
        step = self.runtime.new_step(
            device, budget.for_step(device, everything, lambda: _with_dense_gradients(module, trained))
        )
        if step.resident.between_steps:  # which gradients and an optimizer's state are about to add to
            self.forward_calls.forget_sizes()
        note_use(step, module, *weights[:1])
        kind = (
            callee.path,
            tuple(map(len, shapes)),
            module.training,
            is_compiled,
            device,
            _dtype_of(weights, device),
            torch.is_autocast_enabled(device.type),
            len(trained),
            any(weight.grad is not None for weight in trained),  # then they take no new memory
            budget.optimizers_in_backward,
            # ZeRO-3 learns the order of the modules in its first step, and prefetches only in later ones.
            sharding.any_partitioned(weights) and self.runtime.controller.has_profiles,
        )
        signature = StepSignature(kind, shapes)
        step.join(signature, functools.partial(EagerExecutor, self.options, signature, weights))
        return step

    def _without_gradients(
        self, callee: Callee, arguments: Arguments, is_compiled: bool
    ) -> contextlib.AbstractContextManager[None]:
        weights = list(itertools.filterfalse(nn.parameter.is_lazy, callee.module.parameters()))
        device = _device_of(weights, arguments)
        if self.runtime.budget.fills_device and device.type != "cuda":  # the model may yet be moved
            return contextlib.nullcontext()
        with torch_tensors.no_torch_function():
            signature = signature_of(callee.path, *arguments)
        return self.forward_calls.calling(
            signature,
            device,
            _dtype_of(weights, device),
            self._budget_without_gradients(callee, device),
            callee,
            self.options._replace(defers=False) if is_compiled else self.options,
        )

    def _budget_without_gradients(self, callee: Callee, device: torch.device) -> StepBudget:
        """What the open step has left, or else the budget. "min" and a share mean what training took."""
        if (step := self.runtime.open_step()) and step.budget_bytes:  # which reports an overrun itself
            return StepBudget(max(1, step.budget_bytes - (step.monitor.level() or 0)), is_promised=False)
        found = self.runtime.budget.for_call(device, functools.partial(self._tensors, callee))
        if isinstance(found.budget, int):
            return found
        known = self.runtime.latest and (
            self.runtime.latest.budget_bytes or self.runtime.latest.measured_peak
        )
        return StepBudget(known or guessed_budget(self._tensors(callee)), is_promised=False)

    def _tensors(self, callee: Callee) -> Iterator[Tensor]:
        """The whole model's weights and buffers."""
        model = self.model() if callee.path else None
        model = callee.module if model is None else model
        return itertools.filterfalse(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))


def _device_of(weights: Sequence[Tensor], arguments: Arguments) -> torch.device:
    devices = (tensor.device for tensor in (*weights, *tensors_in(arguments)))
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def _dtype_of(weights: Sequence[Tensor], device: torch.device) -> torch.dtype:
    """That of the activations."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return next((weight.dtype for weight in weights if weight.is_floating_point()), torch.float32)


def _with_dense_gradients(module: nn.Module, trained: Sequence[Tensor]) -> list[Tensor]:
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    sparse = {id(table.weight) for table in tables if table.sparse}
    return [weight for weight in trained if id(weight) not in sparse]


def _is_in_other_hands() -> bool:
    """Whether a tracer, a region, another limit or a checkpoint decides what this call keeps."""
    is_traced = calling.is_observed() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or limited_step() is not None or torch_engine.in_backward():
        return True
    if torch.is_grad_enabled():
        return recording.current() is not None or not recording.can_record()
    return recording.current() is not None or torch_modes.is_tracing() or torch_modes.is_in_custom_function()
