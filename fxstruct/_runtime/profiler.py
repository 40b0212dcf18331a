"""Running operators that no plan knows: tracing them, and keeping only checkpoints.

Checkpoints are at the boundaries between blocks, and at narrow places where no block is known. That is all
of a profiling step, real or on fakes, and what a planned step falls back on.
"""

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fxstruct._config import BLOCK_COPIES
from fxstruct._planner.checkpoints import OnlineCheckpoints, kept_boundaries
from fxstruct._planner.model.operator_trace import OperatorTracer
from fxstruct._regions.policy import SavePolicy
from fxstruct._runtime.rates import can_be_timed
from fxstruct._tape import offload
from fxstruct._tape.executor import OpCall
from fxstruct._tape.recording import Recording

_BOUNDARY_SHARE = 0.25  # of the budget. The rest is for a block's replay, temporaries and new gradients


class Profiler:
    """An infinite `budget` keeps as little as can be. One that `is_plain` recomputes only marked regions."""

    def __init__(self, device: torch.device, budget: float, host_bytes: int, is_plain: bool = False) -> None:
        self.tracer = OperatorTracer(device)
        self.trace = self.tracer.trace
        self.recording: Recording | None = None  # of the current call; a step on fakes has none
        self.kept_bytes = self.saved_bytes = self.largest_replay = 0
        self._budget, self._host_bytes, self._is_plain = budget, host_bytes, is_plain
        self._device = device
        self._checkpoints = OnlineCheckpoints(budget)
        self._regions = 0  # that are running, one inside another
        self._blocks = self._blocks_left = 0  # in the current call
        self._kept_boundaries: set[int] = set()  # by the blocks that are left after each

    def expect_blocks(self, blocks: int, keeps_all: bool = False) -> None:
        """Unless it `keeps_all` their boundaries, a replay may pass through several blocks."""
        self._blocks, self._blocks_left = blocks, 0 if keeps_all or self._is_plain else blocks
        self._kept_boundaries = set()

    def end_section(self, is_unplanned: bool = True, unit_results: frozenset[int] = frozenset()) -> None:
        """`unit_results` stand for a block's boundary if a sharding engine has had it stored already."""
        if self.trace.sections and self.trace.sections[-1] and not self._end_block(unit_results):
            self.tracer.pass_over()
        if is_unplanned:
            self.checkpoint()

    def end_call(self) -> None:
        """No replay may cross from one call into another."""
        self.tracer.end_call()
        self.checkpoint(may_offload=False, leaves_retained=False)

    def _end_block(self, unit_results: frozenset[int]) -> bool:
        """Return whether to keep this boundary. If they would take too much, only some are kept."""
        tracer, width = self.tracer, self.tracer.droppable_bytes
        if self.recording:
            self.recording.note_boundary()
        self.trace.boundaries.append(frozenset(tracer.droppable) or unit_results)
        self._blocks_left -= 1
        self._checkpoints.dropped_bytes = 0
        # To replay a block is to hold what it stored, which a checkpoint after it would have let go.
        if self._blocks_left <= 0 or 2 * tracer.stored_bytes >= width or self._can_offload():
            return True
        if not self._kept_boundaries:
            blocks = self._blocks_left + 1 if self.trace.offloaded else self._blocks
            alive = int(_BOUNDARY_SHARE * self._budget / width) if self._budget < math.inf else 0
            self._kept_boundaries = {blocks - number for number in kept_boundaries(blocks, alive)}
        return self._blocks_left in self._kept_boundaries

    def _can_offload(self) -> bool:
        """Pinning is slow, so checkpoints stay on the device while they leave room for a block."""
        width = self.tracer.droppable_bytes
        needed = self.kept_bytes + (self._blocks + BLOCK_COPIES) * width
        is_roomy = needed <= (1 - _BOUNDARY_SHARE) * self._budget < math.inf
        return self._host_bytes > 0 and width <= self._host_bytes and not is_roomy

    def checkpoint(self, may_offload: bool = True, leaves_retained: bool = True) -> None:
        """Store all that is alive, so that no replay goes back past here."""
        width, offloads = self.tracer.droppable_bytes, may_offload and self._can_offload()
        link = offload.link_to(self._device) if offloads and self.recording else None
        if link and not link.make_room(width):  # the driver refuses to pin more
            offloads, self._host_bytes = False, 0
        if self.recording:
            save_policy = SavePolicy.OFFLOAD if offloads else SavePolicy.SAVE
            self.recording.checkpoint(save_policy, leaves_retained, self.tracer.passed_over)
        self.kept_bytes += width
        self.tracer.checkpoint(offloads)
        self._checkpoints.placed(width)
        self._host_bytes -= width if offloads else 0

    def ran(self, call: OpCall) -> SavePolicy:
        if self.recording and can_be_timed(self._device):
            self.trace.stamps.append(offload.stamp(torch.accelerator.current_stream(self._device)))
        in_block = bool(self.trace.sections[-1] or self._regions)
        repeats = self._blocks if in_block and not self._can_offload() else 1
        if not self._is_plain and self._checkpoints.is_due(self.tracer.droppable_bytes, in_block, repeats):
            self.checkpoint()
        is_stored = not call.repeatable or (self._is_plain and not self._regions)
        self.tracer.add(call, is_stored)
        return SavePolicy.SAVE if is_stored else SavePolicy.RECOMPUTE

    def saved(self, tensor: Tensor) -> int | None:
        """Note that autograd has saved `tensor`, and return its buffer."""
        if (buffer := self.tracer.buffer_of(tensor)) is not None and buffer not in self.trace.saved:
            self.trace.saved.add(buffer)
            self._checkpoints.dropped_bytes += self.tracer.droppable.get(buffer, 0)
            self.largest_replay = max(self.largest_replay, self._checkpoints.dropped_bytes)
            self.saved_bytes += self.trace.sizes[buffer]
        return buffer

    @contextlib.contextmanager
    def in_region(self) -> Iterator[None]:
        first = len(self.trace.sizes)
        try:
            self._regions += 1
            yield
        finally:
            self._regions -= 1
        alive = {*self.tracer.droppable, *self.tracer.passed_over.values()}
        self.trace.in_regions |= set(range(first, len(self.trace.sizes))) - alive
        if self._is_plain and not self._regions:
            self.checkpoint()
