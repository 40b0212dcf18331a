"""Where each call of a limited model enters: it finds or begins the step, and hands over to its executor."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxstruct._call import calling
from fxstruct._compat import torch_autograd, torch_callers, torch_engine
from fxstruct._eager.compiled_blocks import DynamoBackend
from fxstruct._eager.executor import EagerExecutor, EagerOptions
from fxstruct._eager.shapes import Shapes, shapes_of
from fxstruct._errors import warn_once
from fxstruct._regions.label import Region
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.controller import StepSignature
from fxstruct._runtime.monitor import ANOTHER_THREAD
from fxstruct._runtime.step import Runtime, Step, limited_step, note_use
from fxstruct._structure import tensors_in
from fxstruct._tape import recording


class Limiter:
    """It holds no module, so that copies and replicas of one need no care."""

    def __init__(
        self,
        budget: MemoryBudget,
        blocks: Sequence[str],
        offload: bool | int,
        defers: bool,
        backend: DynamoBackend | None = None,
    ) -> None:
        self.runtime, self.options = (
            Runtime(budget),
            EagerOptions(Region("limit"), blocks, offload, defers, backend),
        )
        self.thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Limiter, (self.runtime.budget, *self.options[1:])

    @contextlib.contextmanager
    def calling(
        self, model: nn.Module, arguments: object, is_compiled: bool
    ) -> Iterator[Callable[[object], None]]:
        """Around one call of `model`. Hand its output to the function that this yields."""
        if _is_in_other_hands():
            yield lambda output: None
            return
        if not torch_autograd.hooks_are_allowed():
            message = "limit recomputes nothing here, because torch.func's gradients forbid hooks."
            warn_once(self.runtime.budget.warned, "torch.func", message)
            yield lambda output: None
            return
        shapes = shapes_of(arguments)
        step = self.runtime.open_step() or self._new_step(model, arguments, shapes, is_compiled)
        executor, monitor = step.executor(EagerExecutor), step.monitor
        assert executor is not None
        with step.calling(is_limited=True), executor.calling(model, arguments, shapes, is_compiled):
            yield lambda output: monitor.follow(tensors_in(output))
        if monitor.reached and monitor.is_open:  # it ran a backward itself, and none may follow
            step.check(monitor.measurement())
        if torch_callers.is_replica(model):  # its thread ends here, and another runs backward
            monitor.close(ANOTHER_THREAD)

    def _new_step(self, model: nn.Module, arguments: object, shapes: Shapes, is_compiled: bool) -> Step:
        weights = list(itertools.filterfalse(nn.parameter.is_lazy, model.parameters()))
        devices = (tensor.device for tensor in (*weights, *tensors_in(arguments)))
        device = next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))
        step = self.runtime.new_step(
            device, lambda: (*weights, *itertools.filterfalse(nn.parameter.is_lazy, model.buffers()))
        )
        note_use(step, model, *weights[:1])
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        kind = (
            tuple(map(len, shapes)),
            model.training,
            is_compiled,
            device,
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            weights[0].dtype if weights else None,
            len(trained),
            any(weight.grad is not None for weight in trained),  # then they take no new memory
        )
        signature = StepSignature(kind, shapes)
        step.join(signature, functools.partial(EagerExecutor, self.options, signature, weights))
        return step


def _is_in_other_hands() -> bool:
    """Whether a tracer, a region, another limit or a checkpoint's second run decides what this call keeps."""
    is_traced = calling.is_observed() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    is_enclosed = recording.current() is not None or limited_step() is not None
    return is_traced or is_enclosed or torch_engine.in_backward() or not recording.can_record()
