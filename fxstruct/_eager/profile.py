"""The model of an eager step, from the journal and the measured trace of one careful run of it.

Forward is modelled operator by operator. Backward is modelled by what it asks for. Whatever else the
trace shows, no plan can change: gradients, backward's temporaries, hidden scratch, an outside loss.
That enters the model as measured, at the place where it was seen.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from fxstruct._eager.demand import Choices, on_demand
from fxstruct._eager.executor import Order, Orders
from fxstruct._eager.operator_trace import OperatorTrace
from fxstruct._eager.transfers import offload_costs
from fxstruct._ir.origin import Origin
from fxstruct._ir.step import Buffer, StepModel, StepOp
from fxstruct._planner.graph import Lifetimes
from fxstruct._regions.policy import SavePolicy
from fxstruct._runtime.trace import Trace

_GRADIENTS = Origin("gradients, and what else backward holds")
_TEMPORARIES = Origin("backward's own")
_OUTSIDE = Origin("the loss and other code outside the model")
_UNRECORDED = Origin("tensors from outside the recording")
UNSEEN = 3  # times its results: what a node of backward is allowed where its scratch cannot be seen
NEGLIGIBLE = 500  # a buffer this many times smaller than the largest is taken to die at its last read


class Profile:
    def __init__(
        self, journal: OperatorTrace, trace: Trace, device: torch.device, retains_graph: bool
    ) -> None:
        self.journal, self._trace, self._device = journal, trace, device
        self._end_of_forward = journal.entries[-1].end if journal.entries else journal.start
        # A gradient penalty asks for saved tensors during forward, and its graph holds on to them.
        early = {request.buffer for request in journal.requests if request.start < self._end_of_forward}
        self._fixed = journal.fixed | {buffer for buffer in early if buffer is not None}
        late = [request for request in journal.requests if request.start >= self._end_of_forward]
        self._nodes = [list(group) for _, group in itertools.groupby(late, lambda request: request.node)]
        asked = {request.buffer for request in late}
        self._lasting = frozenset(b for b in journal.saved if retains_graph or b not in asked)
        self._ops: list[StepOp] = []
        self._buffers = [
            Buffer(journal.sizes[buffer], Origin(entry.name, journal.sections[entry.section]))
            for entry in journal.entries
            for buffer in entry.writes
        ]
        self._steady = {buffer: journal.sizes[buffer] for buffer in journal.constant}  # bytes at any size
        self._positions: list[int] = []  # of each entry among the operators
        self._fetches: set[int] = set()  # the operators whose results come back from the host
        self._unrecorded = self._new_buffer(_UNRECORDED)
        self._add_forward()
        self._boundary = len(self._ops)
        self._add_backward()
        self._add_measurements()

    def _new_buffer(self, origin: Origin) -> int:
        self._buffers.append(Buffer(0, origin))
        return len(self._buffers) - 1

    def _add_forward(self) -> None:
        journal, ops = self.journal, self._ops
        last_use = {b: count for count, e in enumerate(journal.entries, 1) for b in (*e.writes, *e.reads)}
        small = max(journal.sizes, default=0) // NEGLIGIBLE
        overwritten = {buffer for entry in journal.entries for buffer in entry.overwrites}
        held_until = defaultdict(list)  # Python's variables outlast their last use
        for buffer, count in journal.released.items():
            if count > last_use[buffer] and journal.sizes[buffer] > small and buffer not in overwritten:
                held_until[count].append(buffer)
        ops.append(StepOp((), (self._unrecorded,)))
        start, stored, moves = (
            journal.start,
            set(self._fixed),
            offload_costs(journal, self._fixed, self._device),
        )
        for count, entry in enumerate(journal.entries, 1):
            recomputable = (
                entry.repeatable
                and stored.isdisjoint(entry.overwrites)
                and not stored.issuperset(entry.writes)
            )
            stored.update(() if recomputable else entry.writes)
            origin = Origin(entry.name, journal.sections[entry.section])
            scratch = self._trace.scratch(start, entry.end) if self._trace.is_exact else entry.nbytes
            in_place = len(entry.overwrites) == len(entry.writes) == 1
            self._positions.append(len(ops))
            op = StepOp(entry.reads, entry.writes, entry.cost, recomputable, scratch, in_place, origin)
            if count - 1 in moves:  # to the solver, a fetch is a recomputation from nothing
                self._fetches.add(len(ops))
                ops.append(StepOp((), entry.writes, moves[count - 1], True, origin=origin))
                op = op._replace(
                    reads=entry.reads + entry.writes, writes=(), recomputable=False, in_place=False
                )
            ops.append(op)
            if count in held_until:
                ops.append(StepOp(tuple(held_until[count]), (), origin=origin))
            start = entry.end
        ops.append(StepOp((self._unrecorded,), ()))

    def _add_backward(self) -> None:
        """Each autograd node is two operators: what is there when it starts, and its own work."""
        self._ops.append(StepOp((), (), origin=_OUTSIDE))
        for requests in self._nodes:
            level = self._new_buffer(_GRADIENTS)
            saved = {request.buffer for request in requests if request.buffer is not None}
            self._ops += [StepOp((), (level,)), StepOp((level, *saved), (), origin=_TEMPORARIES)]

    def _add_measurements(self) -> None:
        """Enter what the trace holds beyond the buffers that the careful step is modelled to have had."""
        journal, trace, ops, boundary = self.journal, self._trace, self._ops, self._boundary
        problem = self.model(1).graph({})
        dropped = self._dropped_with_care()
        schedule = on_demand(problem, dropped, {buffer for edge in journal.edges for buffer in edge})
        lives = Lifetimes(dataclasses.replace(problem, pinned=self._lasting - dropped), schedule)
        memory = lives.memory.copy()
        for copy, birth in enumerate(lives.birth if not trace.is_exact else ()):
            if birth > boundary:
                memory[birth : lives.death[copy] + 1] -= lives.size[copy]
        known = {index: int(memory[step]) for step, index in reversed(list(enumerate(schedule)))}
        beyond = (
            trace.level(entry.end) - known[index] + problem.ops[index].workspace
            for entry, index in zip(journal.entries, self._positions, strict=True)
        )
        self._buffers[self._unrecorded] = Buffer(max([0, *beyond]), _UNRECORDED)
        starts = [*(requests[0].start for requests in self._nodes), math.inf]
        outside = trace.highest(self._end_of_forward, starts[0]) - known[boundary]
        ops[boundary] = ops[boundary]._replace(workspace=max(0, outside))
        floor = trace.level(math.inf)
        for number in reversed(range(len(self._nodes))):
            index = boundary + 2 + 2 * number
            level = max(0, trace.level(starts[number]) - known[index - 1])
            highest = trace.highest(self._nodes[number][-1].end, starts[number + 1]) - known[index]
            # Nothing is kept past the last node, so an allowance there could only pass for a floor.
            is_seen = trace.is_exact or number == len(self._nodes) - 1
            ops[index] = ops[index]._replace(workspace=max(0, highest - level) * (1 if is_seen else UNSEEN))
            (buffer,) = ops[index - 1].writes
            self._buffers[buffer] = Buffer(level, _GRADIENTS)
            self._steady[buffer] = floor = max(0, min(floor, level))  # what stays to the end is gradients

    def model(self, scale: float) -> StepModel:
        """The step on `scale` times as much data. Scratch may not depend on that, so it only grows."""
        steady, growth = self._steady, max(scale, 1)
        buffers = [
            Buffer(math.ceil(steady.get(number, 0) * (1 - scale) + size * scale), origin)
            for number, (size, origin) in enumerate(self._buffers)
        ]
        ops = [op._replace(workspace=int(op.workspace * growth)) for op in self._ops]
        nothing: frozenset[int] = frozenset()
        return StepModel(
            ops, buffers, self._boundary, nothing, nothing, [None] * self._boundary, self._device
        )

    def _dropped_with_care(self) -> frozenset[int]:
        ops = self._ops
        recomputable = {buffer for op in ops if op.recomputable for buffer in op.writes}
        return frozenset(
            (recomputable - self.journal.kept - self._fixed).union(
                *(ops[index].writes for index in self._fetches)
            )
        )

    def choices(self, model: StepModel) -> Choices:
        overwritten = {
            buffer: entry.overwrites
            for index, entry in zip(self._positions, self.journal.entries, strict=True)
            if entry.overwrites and index not in self._fetches
            for buffer in entry.writes
        }
        fetches = frozenset(self._fetches)
        return Choices(
            model.graph({}),
            overwritten,
            fetches,
            frozenset(self._fixed),
            self._lasting,
            self._dropped_with_care(),
            self.journal.edges,
        )

    def _growth_of(self, buffers: Sequence[int], scale: float) -> float:
        sizes, constant = self.journal.sizes, self.journal.constant
        if constant.issuperset(buffers):
            return 1
        steady = sum(sizes[buffer] for buffer in buffers if buffer in constant)
        return scale + (1 - scale) * steady / max(1, sum(sizes[buffer] for buffer in buffers))

    def orders(self, dropped: frozenset[int], scale: float) -> Orders:
        sections: list[list[Order]] = [[] for _ in self.journal.sections]
        for index, entry in zip(self._positions, self.journal.entries, strict=True):
            nbytes = math.ceil(entry.nbytes * self._growth_of(entry.writes, scale))
            if dropped.isdisjoint(entry.writes):
                order = Order(entry.op, nbytes, SavePolicy.SAVE)
            elif index in self._fetches:
                order = Order(entry.op, nbytes, SavePolicy.OFFLOAD)
            else:
                places = zip(entry.places, entry.writes, strict=True)
                order = Order(
                    entry.op, nbytes, SavePolicy.RECOMPUTE, tuple(p for p, b in places if b not in dropped)
                )
            sections[entry.section].append(order)
        return sections
