"""Where each call of a limited model or a graph enters: it finds or begins the step, and hands over."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._budget import format_bytes
from fxstruct._compat import sharding, torch_autograd, torch_callers, torch_engine, torch_modes
from fxstruct._compat.torch_modules import parts_of, state_of
from fxstruct._context import context
from fxstruct._errors import Error, warn_once
from fxstruct._runtime.blocks import blocks_in
from fxstruct._runtime.budget import MemoryBudget, StepBudget, guessed_budget
from fxstruct._runtime.call import Arguments, Call, DynamoBackend, shapes_of
from fxstruct._runtime.controller import StepSignature
from fxstruct._runtime.executor import TrainingExecutor
from fxstruct._runtime.forward_only import ForwardCalls
from fxstruct._runtime.monitor import ANOTHER_THREAD
from fxstruct._runtime.step import Runtime, Step, note_use
from fxstruct._structure import tensors_in
from fxstruct._tape import recording
from fxstruct._tiling.compiled import CompilingLauncher
from fxstruct._tiling.function import EagerLauncher

# Of the budget. Gradients that exist take no new memory, and this many make a step another kind. Where
# fewer are accumulated, the steps that make them share the others' profiles, and leave room.
_GRADIENT_SHARE = 0.05


class Limiter:
    """The model and its parts share one. It holds no module, so that copies and replicas need no care."""

    def __init__(
        self,
        budget: MemoryBudget,
        blocks: Sequence[str] = (),
        offload: bool | int = False,
        defers: bool = True,
        backend: DynamoBackend | None = None,  # compiles each block, or the model if it has none
    ) -> None:
        self.runtime, self.forward_calls = Runtime(budget), ForwardCalls(budget)
        self.blocks, self.offload, self.defers, self.backend = blocks, offload, defers, backend
        self.model: Callable[[], nn.Module | None] = lambda: None  # a weak reference
        self.covers_layers = False
        self._accumulated = 0  # the most bytes of gradients that a profile may have missed
        self.thread = threading.local()  # its `is_inside` is read under Dynamo, which misreads the context

    def __reduce__(self) -> tuple[Any, ...]:
        return Limiter, (self.runtime.budget, self.blocks, self.offload, self.defers, self.backend)

    def call_of(self, module: nn.Module, path: str, arguments: Arguments, is_traced: bool = False) -> Call:
        """Describe a call of the model, or of its part at `path`."""
        model = self.model() if path else None
        parts, blocks = parts_of(module), blocks_in(module, path, self.blocks)
        weights = state_of(parts, "_parameters")
        # Where the user has compiled anything but whole blocks, the graphs are followed.
        is_traced |= not {*filter(torch_callers.is_compiled, parts)} <= {*blocks.values()}

        def resident() -> list[Tensor]:
            whole = parts if model is None else parts_of(model)
            parameters = weights if model is None else state_of(whole, "_parameters")
            return parameters + state_of(whole, "_buffers")

        backend = self.backend if self.backend and self._may_compile(arguments) else None
        compiling = backend, CompilingLauncher if backend else EagerLauncher, is_traced
        return Call(
            module, path, arguments, blocks, weights, shapes_of(arguments), resident, self.defers, *compiling
        )

    def _may_compile(self, arguments: Arguments) -> bool:
        """A compiled backward has no derivative. A first step shows whether an input's gradient needs one."""
        runtime = self.runtime
        if runtime.has_second_derivatives:
            message = "blocks are not compiled, because a step calls autograd.grad with create_graph=True."
            warn_once(runtime.budget.warned, "second derivatives", message)
            return False
        return runtime.has_stepped or not any(t.requires_grad and t.is_leaf for t in tensors_in(arguments))

    @contextlib.contextmanager
    def calling(self, call: Call, has_backward: bool) -> Iterator[Callable[[object], None]]:
        """Around one call. Hand its output to the function that this yields."""
        if _is_in_other_hands():
            yield lambda output: None
        elif not has_backward:
            may_yet_move = self.runtime.budget.fills_device and call.device.type != "cuda"
            calls = self.forward_calls
            with contextlib.nullcontext() if may_yet_move else calls.calling(call, self._room_for(call)):
                yield lambda output: None
        elif not torch_autograd.hooks_are_allowed():
            message = "limit recomputes nothing here, because torch.func's gradients forbid hooks."
            warn_once(self.runtime.budget.warned, "torch.func", message)
            yield lambda output: None
        else:
            step = self.runtime.open_step() or self._new_step(call)
            executor, monitor = step.executor, step.monitor
            assert isinstance(executor, TrainingExecutor)
            with _explaining_weights_on_the_host(call), step.calling(call), executor.calling(call):
                yield step.follow
            if monitor.reached and monitor.is_open:  # it ran a backward itself, and none may follow
                step.check(monitor.measurement())
            if torch_callers.is_replica(call.module):  # its thread ends here, and another runs backward
                monitor.close(ANOTHER_THREAD)

    def _new_step(self, call: Call) -> Step:
        budget, weights = self.runtime.budget, call.weights
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        dense = functools.partial(_with_dense_gradients, call.module, trained)
        room = budget.for_step(call.device, call.resident, dense)
        if room.resident.between_steps:  # which gradients and an optimizer's state are about to add to
            self.forward_calls.forget_sizes()
        accumulated = sum(weight.numel() * weight.itemsize for weight in trained if weight.grad is not None)
        share = _GRADIENT_SHARE * (room.budget if isinstance(room.budget, int) else 0)
        self._accumulated = max(self._accumulated, accumulated if accumulated <= share else 0)
        room = room._replace(unplanned=max(0, self._accumulated - accumulated))
        kind = (
            call.path,
            tuple(map(len, call.shapes)),
            call.module.training,
            call.is_traced,
            call.backend is None,
            call.device,
            call.dtype,
            torch.is_autocast_enabled(call.device.type),
            len(trained),
            accumulated > share,
            budget.optimizers_in_backward,
            # ZeRO-3 learns the order of the modules in its first step, and prefetches only in later ones.
            sharding.any_partitioned(weights) and self.runtime.controller.has_profiles,
        )
        signature = StepSignature(kind, call.shapes)
        executor = functools.partial(TrainingExecutor, call, signature, self.offload)
        note_use(step := self.runtime.new_step(call, room, signature, executor), call.module, *weights[:1])
        return step

    def _room_for(self, call: Call) -> StepBudget:
        """What the open step has left, or else the budget. "min" and a share mean what training took."""
        if (step := self.runtime.open_step()) and step.budget_bytes:  # which reports an overrun itself
            return StepBudget(max(1, step.budget_bytes - (step.monitor.level() or 0)), is_promised=False)
        found, latest = self.runtime.budget.for_call(call.device, call.resident), self.runtime.latest
        if isinstance(found.budget, int):
            return found
        known = latest and (latest.budget_bytes or latest.measured_peak)
        return StepBudget(known or guessed_budget(call.resident()), is_promised=False)


@contextlib.contextmanager
def _explaining_weights_on_the_host(call: Call) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        on_host = sum(weight.nbytes for weight in call.weights if weight.is_cpu)
        if "on the same device" not in str(error) or not on_host or call.device.type == "cpu":
            raise
        raise Error(
            f"{format_bytes(on_host)} of the model's weights are on the host, with a batch on {call.device}. "
            "A limit's offload= moves activations only. Move the model, or for weights larger than the GPU "
            "see docs/recipes.md."
        ) from error


def _with_dense_gradients(module: nn.Module, trained: Sequence[Tensor]) -> list[Tensor]:
    tables = (part for part in module.modules() if isinstance(part, (nn.Embedding, nn.EmbeddingBag)))
    sparse = {id(table.weight) for table in tables if table.sparse}
    return [weight for weight in trained if id(weight) not in sparse]


def _is_in_other_hands() -> bool:
    """Whether a tracer, a region, another limit or a checkpoint decides what this call keeps."""
    is_traced = context.observer is not None or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced or context.step is not None or torch_engine.in_backward():
        return True
    if torch.is_grad_enabled():
        return context.recording is not None or not recording.can_record()
    return context.recording is not None or torch_modes.is_tracing() or torch_modes.is_in_custom_function()
