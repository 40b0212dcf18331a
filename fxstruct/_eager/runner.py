"""Carrying out a plan's actions on a recording, for as long as the operators match the plan's.

With no plan, and for the rest of a section that has left its plan, it falls back on minimum memory: it
drops everything but checkpoints. Those are at the boundaries between blocks, and at narrow places where
no block is known. It also traces the operators, which is all that a profiling step does besides.

After each block it compares the allocator with the plan. If the step is heading over its budget, or has
run out of memory, it lets go of the oldest results that the plan kept, and backward recomputes them.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxstruct._compat import torch_autograd, torch_engine
from fxstruct._config import BOUNDARY_SHARE, REPLAY_COPIES, SMALL_CALL_SHARE, SURPLUS_SHARE
from fxstruct._eager.operator_trace import OperatorTracer, Request, SaveKey, identity_of
from fxstruct._eager.orders import Order, Section, SectionNames
from fxstruct._eager.profile import EagerPlan
from fxstruct._planner.checkpoints import OnlineCheckpoints, kept_boundaries
from fxstruct._regions.policy import SavePolicy
from fxstruct._runtime.step import Step
from fxstruct._runtime.trace import now
from fxstruct._tape.offload import HostCopy
from fxstruct._tape.recording import Recording

_NOTHING = contextlib.nullcontext()


class _Token(NamedTuple):
    """Lives as long as one saved tensor."""

    key: SaveKey
    buffer: int | None
    position: int  # the number of operators traced before it
    reached: Callable[[], None]  # tells the monitor that backward has come


class ActionRunner:
    """The tape's executor for every call of the model in one step."""

    _recording: Recording  # of the current call

    def __init__(
        self, step: Step, plan: EagerPlan | None, growth: float, blocks: int, host_bytes: int
    ) -> None:
        """The step is `growth` times as large as its plan's."""
        self._step, self._budget, self._growth = step, step.aim or math.inf, growth
        self._slack = plan.slack(growth, step.aim) if plan and step.aim else math.inf
        # A short batch keeps more than its plan, as far as the margin. This is counted at the plan's size.
        is_short = plan is not None and 0 < growth < 1 and self._slack < math.inf
        self._spare_bytes = (self._slack - (plan.needs - plan.peak)) / growth if plan and is_short else 0
        orders = plan.orders if plan else None
        self._tracer = OperatorTracer(step.device)
        self.trace = self._tracer.trace
        self.unplanned_bytes = 0  # saved by operators that the plan did not expect, or let go
        self._is_profiling = orders is None
        self.has_run_out = False  # of memory, and gone on
        self.on_shortage: Callable[[], None] = lambda: None
        self._sections, self._names = orders.sections if orders else {}, SectionNames()
        self._section: Section | None = None  # the plan's, for the one that is running
        self._latest = Section(-1, (), 0, 0)  # of the plan's that have run
        self._block_bytes = orders.block_bytes if orders else 0
        self._unplanned_kept = self._unplanned_replay = 0  # bytes: of checkpoints, and of the largest segment
        self._prefetches = dict(orders.prefetches) if orders else {}
        self._upcoming: Iterator[Order] | None = None  # None while falling back
        self._pending: tuple[Order, Sequence[Tensor]] | None = None
        self._copies: weakref.WeakValueDictionary[int, HostCopy] = weakref.WeakValueDictionary()
        self._saves = self._surplus = 0
        self._blocks, self._host_bytes = blocks, host_bytes if orders is None else 0
        self._checkpoints = OnlineCheckpoints(self._budget)
        self._kept_boundaries: set[int] = set()
        self._skips_boundary = False  # the latest
        self._unit_results = frozenset[int]()  # of the latest unit of a sharding engine

    @contextlib.contextmanager
    def running(self, recording: Recording) -> Iterator[None]:
        self._recording = recording
        self.begin_section("")
        try:
            yield
            self._keep_within_budget()
        finally:
            self._tracer.end_call()
            self.begin_section("", is_fixed=True)
            del self._recording

    @property
    def has_room_to_spare(self) -> bool:
        return self._slack > (1 - SMALL_CALL_SHARE) * (self._step.aim or 0)

    def abandon_plan(self) -> None:
        self._sections, self._upcoming = {}, None

    def keep_no_spares(self) -> None:
        self._spare_bytes = 0

    def end_step(self) -> None:
        self._tracer.end_step()

    def begin_section(self, block: str, *, is_fixed: bool = False) -> None:
        """Enter a block, or with "" the code between two. No replay may cross a start that `is_fixed`."""
        trace, section = self.trace, self._sections.get(self._names.next(block))
        follows = section is not None and section.number == self._latest.number + 1
        if is_fixed:
            trace.fixed.update(self._tracer.droppable)
        elif trace.sections and trace.sections[-1]:
            self._end_block()
        if is_fixed or not (self._skips_boundary or (follows and self._upcoming is not None)):
            self._checkpoint(may_offload=not is_fixed, spares_pinned=not is_fixed)
        if block and section is None:  # it is taken to be as large as any that is known
            self._unplanned_replay = max(self._unplanned_replay, self._block_bytes)
        if not is_fixed and ((trace.sections and trace.sections[-1]) or section is None):
            self._keep_within_budget()
        self._tracer.begin_section(block)
        self._saves, self._section, self._latest = 0, section, section or self._latest
        self._upcoming = None if section is None else iter(section.orders)

    def _drift(self) -> int:
        """The bytes that the step holds beyond what the plan has after the latest section that it knows."""
        level = self._step.monitor.level()
        planned = self._latest.steady + int(self._growth * self._latest.scaling)
        return self._unplanned_kept if level is None else level - planned

    def _keep_within_budget(self) -> None:
        if self._sections and self._slack < math.inf:
            excess = self._drift() + REPLAY_COPIES * self._unplanned_replay - self._slack
            if excess > 0 and self._let_go(excess) < excess:
                self.on_shortage()

    def _let_go(self, nbytes: float) -> int:
        freed = self._recording.unpin(nbytes)
        self.unplanned_bytes += freed
        self._unplanned_kept -= freed
        return freed

    def _end_block(self) -> None:
        """Decide whether to keep this boundary. If they would take too much, only some are kept."""
        tracer = self._tracer
        self._recording.note_boundary()
        self.trace.boundaries.append(frozenset(tracer.droppable) or self._unit_results)
        number, width = len(self.trace.boundaries), tracer.droppable_bytes
        # To replay a block is to hold what it stored, which a checkpoint after it would have let go.
        may_skip = self._is_profiling and number < self._blocks and 2 * tracer.stored_bytes < width
        self._skips_boundary = may_skip and not self._can_offload()
        if self._skips_boundary:
            alive = int(BOUNDARY_SHARE * self._budget / width) if self._budget < math.inf else 0
            if not self._kept_boundaries:
                offloaded = number - 1 if self.trace.offloaded else 0
                self._kept_boundaries = {
                    offloaded + n for n in kept_boundaries(self._blocks - offloaded, alive)
                }
            self._skips_boundary = number not in self._kept_boundaries
        self._checkpoints.dropped_bytes = 0

    def _can_offload(self) -> bool:
        return 0 < self._host_bytes >= self._tracer.droppable_bytes

    def _checkpoint(self, may_offload: bool = True, spares_pinned: bool = False) -> None:
        width, offloads = self._tracer.droppable_bytes, may_offload and self._can_offload()
        save_policy = SavePolicy.OFFLOAD if offloads else SavePolicy.SAVE
        self._recording.checkpoint(save_policy, spares_pinned=spares_pinned)
        self._unplanned_kept += width
        self._tracer.checkpoint(offloads)
        self._checkpoints.placed(width)
        self._host_bytes -= width if offloads else 0

    # Called by the recording

    def ran(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        reads: list[Tensor],
        results: list[Tensor],
        written: list[Tensor],
        repeatable: bool,
    ) -> SavePolicy:
        if self._upcoming is not None:
            order = next(self._upcoming, None)
            if order is not None and order.op is identity_of(op):
                allowed = int(order.nbytes * max(1, self._growth))
                self._surplus += max(0, sum(tensor.nbytes for tensor in results) - allowed)
                if self._surplus <= SURPLUS_SHARE * self._budget:
                    if order.spares and order.spare_bytes <= self._spare_bytes:
                        order = order._replace(pins=(*order.pins, *order.spares))
                    if order.pins or order.keeps or order.offloads or order.waits:
                        self._pending = order, (*results, *written)
                    return order.policy
            self._upcoming = None
            self._checkpoint(spares_pinned=True)
        else:
            in_block = bool(self.trace.sections[-1])
            repeats = self._blocks if in_block and not self._can_offload() else 1
            if self._checkpoints.is_due(self._tracer.droppable_bytes, in_block, repeats):
                self._checkpoint(spares_pinned=True)
        self._tracer.add(op, args, kwargs, reads, results, written, repeatable)
        return SavePolicy.RECOMPUTE if repeatable else SavePolicy.SAVE

    def recorded(self) -> None:
        if self._pending is not None:
            (order, tensors), self._pending = self._pending, None
            for place in order.pins:
                self._recording.pin(tensors[place])
            for place in order.keeps:
                self._recording.keep(tensors[place])
            for place, buffer in order.offloads:
                if copy := self._recording.offload(tensors[place]):
                    self._copies[buffer] = copy
            for copy in filter(None, map(self._copies.get, order.waits)):
                copy.let_go()

    def end_unit(self) -> None:
        self._unit_results = frozenset(self._tracer.droppable)
        self.trace.unit_results |= self._unit_results
        self._checkpoint(may_offload=bool(self.trace.sections[-1]))

    def make_room(self) -> bool:
        self.has_run_out |= not self._is_profiling
        self.abandon_plan()
        self.on_shortage()
        for copy in list(self._copies.values()):
            copy.let_go()
        return self._let_go(math.inf) > 0 or len(self._copies) > 0

    def saved(self, tensor: Tensor) -> _Token:
        trace, buffer = self.trace, self._tracer.buffer_of(tensor) if self._upcoming is None else None
        if buffer is not None and buffer not in trace.saved:
            trace.saved.add(buffer)
            self._checkpoints.dropped_bytes += self._tracer.droppable.get(buffer, 0)
            self._unplanned_replay = max(self._unplanned_replay, self._checkpoints.dropped_bytes)
            self.unplanned_bytes += trace.sizes[buffer]
        self._saves += 1
        known = -1 if self._section is None else self._section.number
        key = len(trace.sections) - 1 if self._is_profiling else known, self._saves
        return _Token(key, buffer, len(trace.entries), self._step.monitor.link())

    def unpacking(self, token: _Token) -> contextlib.AbstractContextManager[None]:
        token.reached()
        for copy in filter(None, map(self._copies.get, self._prefetches.pop(token.key, ()))):
            copy.prefetch()
        return self._noting_request(token) if self._is_profiling else _NOTHING

    @contextlib.contextmanager
    def _noting_request(self, token: _Token) -> Iterator[None]:
        start = now()
        yield
        node = torch_autograd.current_autograd_node()
        number = -1 if node is None else torch_engine.sequence_number(node)
        self.trace.requests.append(Request(token.key, token.buffer, token.position, number, start, now()))
