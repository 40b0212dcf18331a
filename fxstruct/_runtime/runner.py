"""Carrying out a plan on a recording, for as long as the operators match the plan's.

With no plan, and for the rest of a section that has left its plan, the profiler decides instead.

After each block the runner compares the allocator with the plan. If the step is heading over its budget, or
has run out of memory, it lets go of the oldest results that the plan kept, and backward recomputes them.
"""

import contextlib
import gc
import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxstruct._config import SMALL_CALL_SHARE
from fxstruct._planner.model.operator_trace import SaveKey, identity_of
from fxstruct._planner.model.playbook import OpPlan, Section, SectionNames
from fxstruct._regions.policy import SavePolicy
from fxstruct._runtime.profile import StepPlan
from fxstruct._runtime.profiler import Profiler
from fxstruct._runtime.step import Step
from fxstruct._tape.executor import OpCall
from fxstruct._tape.offload import HostCopy
from fxstruct._tape.recording import Recording

_SURPLUS_SHARE = 0.01  # of the budget: results that exceed their planned sizes by this leave the plan
_REPLAY_COPIES = 1.5  # times what an unplanned segment has saved: what its replay and backward will hold
_MOST_DIFFERENCES = 2  # operators that a section may add or leave out, and still follow its plan
_UNPLANNED = OpPlan(None, 0, 0, SavePolicy.RECOMPUTE, (), (), (), 0, (), ())
_NOTHING = contextlib.nullcontext()


class _Token(NamedTuple):
    """Lives as long as one saved tensor."""

    key: SaveKey
    buffer: int | None
    position: int  # the number of operators traced before it
    reached: Callable[[], None]  # tells the monitor that backward has come


class Runner:
    """The tape's executor for every call of the model in one step."""

    _recording: Recording  # of the current call

    def __init__(self, step: Step, plan: StepPlan | None, growth: float, profiler: Profiler) -> None:
        """The step is `growth` times as large as its plan's."""
        self._step, self._profiler, self._growth = step, profiler, growth
        self._book = plan.playbook if plan else None
        self._slack = plan.slack(growth, step.aim) if plan and step.aim else math.inf
        self.room = 0.0  # a short batch keeps this much more than its plan, counted at the plan's size
        if plan and 0 < growth < 1 and self._slack < math.inf:
            self.room = (self._slack - (plan.needs - plan.peak)) / growth
        self.has_run_out = False  # of memory, and gone on
        self._let_go_bytes = self._spare_bytes = self._surplus = self._saves = self._differences_left = 0

        self._sections, self._names = self._book.sections if self._book else {}, SectionNames()
        self._section: Section | None = None  # the plan's, for the one that is running
        self._latest = Section(-1, (), 0, 0)  # of the plan's that have run
        self._upcoming: deque[OpPlan] | None = None  # None while the profiler decides
        self._pending: tuple[OpPlan, Sequence[Tensor]] | None = None
        self._prefetches = dict(self._book.prefetches) if self._book else {}
        self._copies: weakref.WeakValueDictionary[int, HostCopy] = weakref.WeakValueDictionary()
        self._unit_results = frozenset[int]()  # of the latest unit of a sharding engine

    @contextlib.contextmanager
    def running(self, recording: Recording) -> Iterator[None]:
        self._recording = self._profiler.recording = recording
        self.begin_section("")
        try:
            yield
            self._keep_within_budget()
        finally:
            self._profiler.end_call()
            self._enter("", self._sections.get(self._names.next("")))
            self._profiler.recording = None
            del self._recording

    @property
    def has_room_to_spare(self) -> bool:
        return self._slack > (1 - SMALL_CALL_SHARE) * (self._step.aim or 0)

    @property
    def unplanned_bytes(self) -> int:
        """Saved by operators that the plan did not expect, or let go."""
        return self._profiler.saved_bytes + max(0, self._let_go_bytes - self._spare_bytes)

    def abandon_plan(self) -> None:
        self._sections, self._upcoming = {}, None

    def begin_section(self, block: str) -> None:
        """Enter a block, or with "" the code between two."""
        profiler, section = self._profiler, self._sections.get(self._names.next(block))
        follows = section is not None and section.number == self._latest.number + 1
        ends_block = bool(profiler.trace.sections and profiler.trace.sections[-1])
        profiler.end_section(not (follows and self._upcoming is not None), self._unit_results)
        if block and section is None and self._book:  # it is taken to be as large as any that is known
            profiler.largest_replay = max(profiler.largest_replay, self._book.block_bytes)
        if ends_block or section is None:
            self._keep_within_budget()
        self._enter(block, section)

    def _enter(self, block: str, section: Section | None) -> None:
        self._profiler.tracer.begin_section(block)
        self._saves, self._section, self._latest = 0, section, section or self._latest
        self._upcoming = None if section is None else deque(section.ops)
        self._differences_left = _MOST_DIFFERENCES

    def _keep_within_budget(self) -> None:
        if self._sections and self._slack < math.inf:
            level, profiler = self._step.monitor.level(), self._profiler
            planned = self._latest.steady + int(self._growth * self._latest.scaling)
            drift = profiler.kept_bytes - self._let_go_bytes if level is None else level - planned
            excess = drift + _REPLAY_COPIES * profiler.largest_replay - self._slack
            self._let_go(excess)

    def _let_go(self, nbytes: float) -> int:
        self._let_go_bytes += (freed := self._recording.let_go(nbytes))
        return freed

    def _match(self, call: OpCall) -> OpPlan | None:
        """Return what the plan has for this operator, or None if the section has left its plan.

        A few operators may come or go with the size, as the padding of a mask to a multiple of eight does.
        """
        if (upcoming := self._upcoming) is None:
            return None
        op, tensors = identity_of(call.op), len(call.results) + len(call.written)
        for skipped, op_plan in enumerate(itertools.islice(upcoming, self._differences_left + 1)):
            if op_plan.op is op and op_plan.tensors <= tensors:
                allowed = int(op_plan.nbytes * max(1, self._growth))
                self._surplus += max(0, sum(tensor.nbytes for tensor in call.results) - allowed)
                if self._surplus > _SURPLUS_SHARE * (self._step.aim or math.inf):
                    break
                self._differences_left -= skipped
                waits = [buffer for _ in range(skipped + 1) for buffer in upcoming.popleft().waits]
                return op_plan._replace(waits=waits) if skipped else op_plan
        else:
            if self._differences_left:
                self._differences_left -= 1
                return _UNPLANNED
        self._upcoming = None
        self._profiler.checkpoint()
        return None

    # Called by the recording

    def will_store(self, op: object) -> bool:
        return bool((ops := self._upcoming) and ops[0].op is op and ops[0].policy)

    def ran(self, call: OpCall) -> SavePolicy:
        if (op_plan := self._match(call)) is None:
            return self._profiler.ran(call)
        self._pending = op_plan, (*call.results, *call.written)
        return op_plan.policy

    def recorded(self) -> None:
        if self._pending is None:
            return
        (op_plan, tensors), self._pending = self._pending, None
        for place in op_plan.saved_unless_short:
            self._recording.retain(tensors[place])
        for place in op_plan.saved_if_room if op_plan.room_needed <= self.room else ():
            self._recording.retain(tensors[place])
            self._spare_bytes += tensors[place].nbytes
        for place in op_plan.saved:
            self._recording.keep(tensors[place])
        for place, buffer in op_plan.offloads:
            if copy := self._recording.offload(tensors[place]):
                self._copies[buffer] = copy
        for buffer in op_plan.waits:
            if copy := self._copies.get(buffer):
                copy.let_go()

    def in_region(self) -> contextlib.AbstractContextManager[None]:
        return self._profiler.in_region()

    def end_unit(self) -> None:
        profiler = self._profiler
        profiler.tracer.take_up_again()
        self._unit_results = frozenset(profiler.tracer.droppable)
        profiler.trace.unit_results |= self._unit_results
        profiler.checkpoint(may_offload=bool(profiler.trace.sections[-1]), leaves_retained=False)

    def make_room(self) -> bool:
        self.has_run_out |= self._book is not None
        self.abandon_plan()
        self._prefetches.clear()
        given_back = [copy.give_back() for copy in list(self._copies.values())]
        let_go = self._profiler.recording and self._let_go(math.inf)
        return any([let_go, *given_back, gc.collect()])  # a step that failed leaves its tensors in cycles

    def saved(self, tensor: Tensor) -> _Token:
        trace, buffer = self._profiler.trace, self._profiler.saved(tensor) if self._upcoming is None else None
        self._saves += 1
        known = -1 if self._section is None else self._section.number
        key = len(trace.sections) - 1 if self._book is None else known, self._saves
        return _Token(key, buffer, len(trace.entries), self._step.monitor.link())

    def unpacking(self, token: _Token) -> contextlib.AbstractContextManager[None]:
        token.reached()
        try:
            for copy in filter(None, map(self._copies.get, self._prefetches.pop(token.key, ()))):
                copy.prefetch()
        except torch.OutOfMemoryError:  # each is then fetched when it is needed
            self.make_room()
        return self._profiler.tracer.requesting(*token[:3]) if self._book is None else _NOTHING
