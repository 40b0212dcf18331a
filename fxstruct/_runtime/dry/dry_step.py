"""A profiling step on fake tensors, which gives the profile that a real one would.

It defers the same results, tiles the same blocks and chooses the same checkpoints. Nothing is recomputed, so
the memory that it logs is the plain step's, and the planner does the rest.
"""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import (
    patches,
    torch_checkpoint,
    torch_dynamo,
    torch_fakes,
    torch_modes,
    torch_ops,
    torch_pytree,
    torch_tensors,
)
from fxstruct._context import context
from fxstruct._errors import Error, users_line
from fxstruct._planner.model.memory_trace import Trace, now
from fxstruct._planner.model.operator_trace import SaveKey
from fxstruct._planner.model.scratch import scratch
from fxstruct._regions import policy
from fxstruct._regions.label import Region
from fxstruct._regions.operators import Repeats
from fxstruct._runtime.call import Call
from fxstruct._runtime.dry.sizing import Trial
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.profile import StepProfile
from fxstruct._runtime.profiler import Profiler
from fxstruct._runtime.tiling import tiling, whole_tensors
from fxstruct._sizes import allocated
from fxstruct._structure import listed_tensors, tensors_in
from fxstruct._tape import calling, modes, opaque
from fxstruct._tape.executor import OpCall
from fxstruct._tape.geometry import Geometry, geometry_of
from fxstruct._tape.operators import decides, facts_of
from fxstruct._tiling.deferred import DeferredTensor
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.sweep import sweep_forward, sweep_gradients


def dry_step(call: Call, trial: Trial, fake_mode: Any, real_bytes: int = 0) -> StepProfile:
    """Make `call`, whose tensors are fakes, and run its backward. `fake_mode` made them, and is not active.

    Integer tensors up to `real_bytes` stay real, since a model may read positions to learn that it needs
    no mask.
    """
    profiler = Profiler(call.device, trial.budget, trial.host_bytes, trial.is_plain)
    profiler.expect_blocks(len(call.blocks))
    step, trace = _FakeStep(profiler, call.device, fake_mode, real_bytes), profiler.trace
    call = dataclasses.replace(call, launcher=_FirstTile, backend=None)
    torch_dynamo.hide_from_dynamo(_FakeStep.__torch_dispatch__, _FakeStep.pack)
    with modes.stacked([step]), torch.enable_grad():
        tiled = tiling(call, trial.thresholds, trace, step.begin_section)
        with step.tracing(), tiled, torch_checkpoint.taking_over():
            outputs = tensors_in(call.module(*call.arguments[0], **call.arguments[1]))
            outputs = outputs if trial.defers_outputs else whole_tensors(outputs)
            trace.returns_deferred = DeferredTensor in map(type, outputs)
        if not (outputs := [tensor for tensor in outputs if tensor.requires_grad]):
            raise Error("There is no backward to plan: nothing that the model returns needs a gradient.")
        # A caller keeps only the loss. Any other output gets a gradient of its own size.
        outputs, start = [t for t in outputs if not t.dim()] or [(2 * t).sum() for t in outputs], now()
        torch.autograd.backward(outputs)
    memory = Trace(step.reports)
    measured = Measurement(memory.peak, memory, False, start)
    return StepProfile(trace, measured, [()], call.device, trial.thresholds, trial.host_bytes, False, True)


@dataclasses.dataclass(frozen=True)
class _FirstTile(EagerLauncher):
    """Runs one tile of each loop, since the others take the same memory."""

    def _shortened(self, loop: Loop, sizes: Sizes) -> Loop:
        rows = math.ceil(torch_fakes.evaluate(loop.length, sizes) / self.count(loop, sizes))
        return dataclasses.replace(loop, length=rows)

    def forward(self, loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        return sweep_forward(self._shortened(loop, sizes), 1, inputs, sizes)

    def gradients(
        self, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        return sweep_gradients(self._shortened(loop, sizes), 1, inputs, cotangents, sizes)


class _Allocation:
    """Logs its bytes for as long as a storage or a saved tensor holds it."""

    def __init__(self, nbytes: int, reports: list[tuple[float, int]]) -> None:
        reports.append((now(), nbytes))
        weakref.finalize(self, lambda: reports.append((now(), -nbytes)))


@dataclasses.dataclass
class _FakeSave:
    """As under a recording, it lets the tensor's storage die."""

    geometry: Geometry
    device: torch.device
    allocation: _Allocation | None
    key: SaveKey
    buffer: int | None = None
    position: int = 0


class _FakeStep(torch_modes.QuietMode):
    """Runs operators on fakes, logs their memory, and shows those of forward to the profiler."""

    def __init__(self, profiler: Profiler, device: torch.device, fake_mode: Any, real_bytes: int) -> None:
        self.reports: list[tuple[float, int]] = []  # as an allocator would give them
        self._profiler, self._device = profiler, device
        self._fake_mode, self._real_bytes = fake_mode, real_bytes
        self._allocations = weakref.WeakKeyDictionary[torch.UntypedStorage, _Allocation]()
        self._is_tracing, self._saves = False, 0
        self._policy: policy.Policy | None = None
        self._unplaced: list[tuple[_FakeSave, Tensor]] = []  # saved by the loop that is running
        profiler.tracer.locate = users_line

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Around forward."""
        self._is_tracing = True
        self.begin_section("")
        with (
            torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack),
            patches.intercepting_functions(self.call_function),
            context.setting(observer=self, step=None, call=None),
        ):
            yield
        self._is_tracing = False
        self._profiler.end_call()

    def begin_section(self, block: str) -> None:
        self._profiler.end_section()
        self._profiler.tracer.begin_section(block)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls is not torch_fakes.FakeTensor and torch_tensors.defines_dispatch(cls) for cls in types):
            return NotImplemented  # the subclass runs first, and the operators on its parts come back here
        kwargs = kwargs or {}
        is_operator = torch_ops.is_operator(op)
        if op.namespace == "prim" or (is_operator and op.is_view):
            return op(*args, **kwargs)
        reads = listed_tensors(args, *kwargs.values())
        if not any(map(torch_fakes.is_fake, reads)) and self._stays_real(op, args, kwargs):
            return op(*args, **kwargs)
        out = kwargs.get("out")  # some overloads with one do not run on fakes, and none needs to
        with self._fake_mode:
            result = out if isinstance(out, Tensor) and out.numel() else op(*args, **kwargs)
        reads, results = _dense(reads), _dense(listed_tensors(result))
        old = {read.untyped_storage() for read in reads}
        for storage in {t.untyped_storage() for t in results if t.device.type == self._device.type} - old:
            self._allocations[storage] = _Allocation(allocated(storage.nbytes(), self._device), self.reports)
        _Allocation(scratch(op, args, kwargs, result), self.reports)
        if self._is_tracing:
            written = [tensor for tensor in results if any(tensor is read for read in reads)]
            facts = facts_of(op)
            repeats = facts.repeats is not Repeats.NEVER and not (
                facts.selects and decides(facts, reads, results)
            )
            repeats &= not (self._policy and self._policy(op, args, kwargs, result))
            self._profiler.ran(OpCall(op, args, kwargs, reads, [] if written else results, written, repeats))
        return result

    def _stays_real(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            with torch_modes.no_modes(), self._fake_mode:
                # Given real scalars, the mode would run the operator, and a write would happen twice.
                args, kwargs = torch_pytree.tree_map_only(Tensor, torch.empty_like, (args, kwargs))
                results = listed_tensors(op(*args, **kwargs))
        except torch_fakes.data_dependent_errors():
            return True
        if torch.Tag.nondeterministic_seeded in op.tags:
            return False
        limit = self._real_bytes
        return all(t.nbytes <= limit and not t.is_floating_point() if t.dim() else t.is_cpu for t in results)

    def call_function(self, function: Any, apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not opaque.is_trusted(function):
            return apply(*args, **kwargs)
        try:
            self._is_tracing = False
            output = apply(*args, **kwargs)
        finally:
            self._is_tracing = True
        saves, self._unplaced = self._unplaced, []
        reads, results = (
            [tensor for tensor in listed_tensors(given) if torch_fakes.is_fake(tensor)]
            for given in (args, [output, [tensor for _, tensor in saves]])
        )
        results = [t for t in results if all(t.untyped_storage() is not r.untyped_storage() for r in reads)]
        repeats = hasattr(function, "_fxstruct_rerun") and function._fxstruct_rerun(*args) is not None
        self._profiler.ran(OpCall(function, args, kwargs, reads, results, [], repeats))
        for save in saves:
            self._place(*save)
        return output

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        outer, (keeps, function) = self._policy, calling.with_policy(region, function)
        self._policy = policy.combine(outer, policy.save_everything if region.stored else keeps)
        with contextlib.nullcontext() if region.stored else self._profiler.in_region():
            result = function(*args, **kwargs)
        self._policy = outer
        return result

    def keep(self, tensor: Tensor) -> None:
        if (buffer := self._profiler.tracer.buffer_of(tensor)) is not None:
            self._profiler.trace.fixed.add(buffer)

    def pack(self, tensor: Tensor) -> _FakeSave | Tensor:
        if type(tensor) is not torch_fakes.FakeTensor or not _dense([tensor]):
            return tensor.detach()
        self._saves += 1
        allocation, key = self._allocations.get(tensor.untyped_storage()), (0, self._saves)
        save = _FakeSave(geometry_of(tensor), tensor.device, allocation, key)
        if self._is_tracing:
            self._place(save, tensor)
        else:
            self._unplaced.append((save, tensor))
        return save

    def _place(self, save: _FakeSave, tensor: Tensor) -> None:
        save.buffer, save.position = self._profiler.saved(tensor), len(self._profiler.trace.entries)

    def unpack(self, save: _FakeSave | Tensor) -> Tensor:
        if isinstance(save, Tensor):
            return save
        size, stride, _, dtype = save.geometry
        request = self._profiler.tracer.requesting(save.key, save.buffer, save.position)
        with request, torch_modes.no_modes(), self._fake_mode:
            return torch.empty_strided(size, stride, dtype=dtype, device=save.device)


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(filter(torch_tensors.is_ordinary, tensors))
