"""A step of `limit` on fake tensors, which gives the profile that a real one would.

Nothing is recomputed here. The profile is of the plain step, with the same results deferred and the same
blocks tiled, and the planner does the rest.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import patches, torch_autograd, torch_dynamo, torch_engine, torch_fakes, torch_modes
from fxstruct._config import LARGEST_REAL_INDEX
from fxstruct._deferred import DeferredTensor, deferring
from fxstruct._eager.blocks import Callee
from fxstruct._eager.operator_trace import OperatorTrace, OperatorTracer, Request, SaveKey
from fxstruct._eager.thresholds import Thresholds
from fxstruct._eager.tiled_blocks import BlockTiling
from fxstruct._errors import Error
from fxstruct._ir.cost import ample_tile
from fxstruct._ir.scratch import working_memory
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.trace import Trace, now
from fxstruct._structure import tensors_in
from fxstruct._structure.storages import StorageLog
from fxstruct._tape import modes, opaque
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.sweep import sweep_forward, sweep_gradients


def dry_step(
    call: Callable[[], object],
    model: nn.Module,
    blocks: Mapping[str, nn.Module],
    thresholds: Thresholds,
    device: torch.device,
    fake_mode: Any,
) -> tuple[OperatorTrace, Measurement]:
    """Run `call`, which calls `model`, and its backward. `fake_mode` made the weights, and is not active."""
    tracing = _FakeStep(device, fake_mode)
    begin = tracing.tracer.begin_section
    trace, launcher = tracing.tracer.trace, _FirstTile(2, thresholds.tile, ample_tile(device))
    tiling = BlockTiling(thresholds.hidden, launcher, 1, trace.tiled)
    torch_dynamo.hide_from_dynamo(_FakeStep.__torch_dispatch__, _FakeStep.pack)
    with modes.stacked([tracing]), torch.enable_grad():
        with (
            torch.autograd.graph.saved_tensors_hooks(tracing.pack, tracing.unpack),
            patches.intercepting_functions(tracing.call_function),
            tiling.following(Callee(model, ""), blocks, begin),
            deferring(thresholds.wide, launcher, frozenset(thresholds.wasted)) as policy,
        ):
            begin("")
            roots = [tensor for tensor in tensors_in(call()) if tensor.requires_grad]
            tracing.end_forward()
        if not roots:
            raise Error("There is no backward to plan: nothing that the model returns needs a gradient.")
        roots, start = [root for root in roots if not root.dim()] or roots, now()
        roots = [root.sum() for root in roots]
        torch.autograd.backward(roots)
    memory = Trace(tracing.reports)
    model.zero_grad()
    trace.deferred, trace.declined, trace.wasted = policy.widths, policy.declined, policy.wasted()
    trace.kept.update(range(len(trace.sizes)))
    trace.released = {buffer: count for buffer, count in trace.released.items() if buffer not in trace.saved}
    return trace, Measurement(memory.peak, memory, False, start)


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


@dataclasses.dataclass
class _FakeSave:
    tensor: Tensor
    key: SaveKey
    buffer: int | None = None
    position: int = 0


class _FakeStep(torch_modes.QuietMode):
    """Runs operators on fakes, and traces those of forward.

    Small integer tensors stay real, because a model may read its positions to learn that it needs no mask.
    """

    def __init__(self, device: torch.device, fake_mode: Any) -> None:
        self.tracer, self._fake_mode = OperatorTracer(device), fake_mode
        self.reports: list[tuple[float, int]] = []  # as an allocator would give them
        self._log = StorageLog(device, lambda size: self.reports.append((now(), size)))
        self._is_tracing, self._saves = True, 0
        self._unplaced: list[_FakeSave] = []  # saved by the loop that is running

    def end_forward(self) -> None:
        self._is_tracing, trace = False, self.tracer.trace
        self.tracer.end_call()
        made_in = {buffer: entry.section for entry in trace.entries for buffer in entry.writes}
        crossing = {b for entry in trace.entries for b in entry.reads if made_in[b] != entry.section}
        trace.boundaries = [
            frozenset(buffer for buffer in crossing if made_in[buffer] == section)
            for section, block in enumerate(trace.sections)
            if block
        ]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DeferredTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        if op.namespace == "prim" or getattr(op, "is_view", False):
            return op(*args, **kwargs)
        reads = tensors_in([args, *kwargs.values()], only_sequences=True)
        if not any(map(torch_fakes.is_fake, reads)) and self._stays_real(op, args, kwargs):
            return op(*args, **kwargs)
        out = kwargs.get("out")  # some overloads with one do not run on fakes, and none needs to
        with self._fake_mode:
            result = out if isinstance(out, Tensor) and out.numel() else op(*args, **kwargs)
        results, old = tensors_in(result, only_sequences=True), {id(read.untyped_storage()) for read in reads}
        for tensor in results:
            if tensor.device.type == self._log.device.type and id(tensor.untyped_storage()) not in old:
                self._log.add(tensor.untyped_storage())
        if size := _scratch_of(op, args, kwargs, result):
            self.reports += [(now(), size), (now(), -size)]
        if self._is_tracing:
            written = [tensor for tensor in results if any(tensor is read for read in reads)]
            self.tracer.add(op, args, kwargs, reads, [] if written else results, written, repeatable=True)
        return result

    def _stays_real(self, op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        try:
            with torch_modes.no_modes(), self._fake_mode:
                results = tensors_in(op(*args, **kwargs), only_sequences=True)
        except torch_fakes.data_dependent_errors():
            return True
        return all(t.nbytes <= LARGEST_REAL_INDEX and not t.is_floating_point() for t in results)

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
            [tensor for tensor in tensors_in(given, only_sequences=True) if torch_fakes.is_fake(tensor)]
            for given in (args, [output, [save.tensor for save in saves]])
        )
        results = [t for t in results if all(t.untyped_storage() is not r.untyped_storage() for r in reads)]
        repeats = hasattr(function, "_fxstruct_rerun") and function._fxstruct_rerun(*args) is not None
        self.tracer.add(function, args, kwargs, reads, results, [], repeats)
        for save in saves:
            self._place(save)
        return output

    def pack(self, tensor: Tensor) -> _FakeSave:
        self._saves += 1
        save = _FakeSave(tensor.detach(), (len(self.tracer.trace.sections), self._saves))
        (self._place if self._is_tracing else self._unplaced.append)(save)
        return save

    def _place(self, save: _FakeSave) -> None:
        save.buffer, save.position = self.tracer.buffer_of(save.tensor), len(self.tracer.trace.entries)
        self.tracer.trace.saved.update(() if save.buffer is None else (save.buffer,))

    def unpack(self, save: _FakeSave) -> Tensor:
        node = torch_autograd.current_autograd_node()
        number = -1 if node is None else torch_engine.sequence_number(node)
        self.tracer.trace.requests.append(Request(save.key, save.buffer, save.position, number, now(), now()))
        return save.tensor


def _scratch_of(op: Any, args: Any, kwargs: dict[str, Any], result: object) -> int:
    """What the real kernel would take for itself, by the model that compiled graphs use."""
    graph = fx.Graph()

    def as_node(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        node = graph.placeholder("operand")
        node.meta["val"] = value
        return node

    node = graph.call_function(op, *fx.node.map_aggregate((tuple(args), dict(kwargs)), as_node))
    node.meta["val"] = result
    size = int(working_memory(node))
    for other in graph.nodes:  # a graph is a cycle, and must not keep the tensors alive
        other.meta.clear()
    return size
