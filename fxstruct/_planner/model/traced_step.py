"""The model of a step, from its operator trace and the allocator's trace of the same run.

Forward is modelled operator by operator. Backward is modelled by what it asks for. No plan can change
whatever else the allocator shows: gradients, backward's temporaries, hidden scratch, an outside loss.
That enters the model as measured, at the place where it was seen.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Set

import numpy as np

from fxstruct._planner.graph import Op, Origin, StepGraph, Tape
from fxstruct._planner.model.cost import LoopCost, Rates
from fxstruct._planner.model.memory_trace import Trace
from fxstruct._planner.model.operator_trace import OperatorTrace, SaveKey
from fxstruct._planner.search import replayed
from fxstruct._planner.transfers import idle_spans
from fxstruct._regions.operators import REUSING

_GRADIENTS = Origin("gradients, and what else backward holds")
_TEMPORARIES = Origin("backward's own")
_OUTSIDE = Origin("the loss and other code outside the model")
_UNRECORDED = Origin("tensors from outside the recording")


class TracedStep:
    """One profiled step, as a `StepGraph` at any size."""

    def __init__(
        self, trace: OperatorTrace, memory: Trace, rates: Rates, retains_graph: bool, is_dry: bool
    ) -> None:
        """In a step on fakes, which `is_dry`, `memory` is that of the plain step."""
        self.trace, self._memory, self._is_dry = trace, memory, is_dry
        self.rates = rates
        trace.entries[:] = (entry._replace(seconds=entry.effort.seconds(rates)) for entry in trace.entries)
        self._end_of_forward = trace.entries[-1].end if trace.entries else trace.start
        # A gradient penalty asks for saved tensors during forward, and its graph holds on to them.
        early = {request.buffer for request in trace.requests if request.start < self._end_of_forward}
        fixed = frozenset(trace.fixed | {buffer for buffer in early if buffer is not None})
        late = [request for request in trace.requests if request.start >= self._end_of_forward]
        if retains_graph:  # a later backward recomputes afresh, and what that takes enters as measured
            first = {request.key: request for request in reversed(late)}
            late = [r if first[r.key] is r else r._replace(buffer=None) for r in late]
        self._nodes = [list(group) for _, group in itertools.groupby(late, lambda request: request.node)]
        asked = {request.buffer for request in late}
        self._sizes = list(trace.sizes)
        self._steady = {buffer: trace.sizes[buffer] for buffer in trace.constant}  # bytes at any size
        self._unrecorded = self._new_buffer()
        self.overwritten = {buffer for entry in trace.entries for buffer in entry.overwrites}
        self._ops: list[Op] = []
        self.positions: list[int] = []  # of each entry among the operators
        self._add_forward(fixed | trace.unit_results)
        self.boundary = len(self._ops)
        self._add_backward()
        recomputable = frozenset(buffer for op in self._ops if op.recomputable for buffer in op.writes)
        self.tape = Tape(
            [self.positions[entry] for entry in sorted(trace.segment_starts) if entry < len(trace.entries)],
            trace.boundaries,
            {at: e.overwrites for at, e in zip(self.positions, trace.entries, strict=True) if e.overwrites},
            fixed,
            frozenset(buffer for buffer in trace.saved if retains_graph or buffer not in asked),
            recomputable - trace.kept - fixed,
            frozenset(trace.unit_results),
            (recomputable & trace.in_regions) - trace.kept - fixed,
        )
        self._add_measurements()

    def _new_buffer(self) -> int:
        self._sizes.append(0)
        return len(self._sizes) - 1

    def _add_forward(self, fixed: frozenset[int]) -> None:
        trace, ops = self.trace, self._ops
        last_use = {b: count for count, e in enumerate(trace.entries, 1) for b in (*e.writes, *e.reads)}
        held_until = defaultdict(list)  # Python's variables outlast their last use
        for buffer, count in trace.released.items():
            if count > last_use[buffer] and buffer not in self.overwritten:
                held_until[count].append(buffer)
        ops.append(Op((), (self._unrecorded,), origin=_UNRECORDED))
        start, stored = trace.start, set(fixed)
        for count, entry in enumerate(trace.entries, 1):
            repeats = entry.repeatable and stored.isdisjoint(entry.overwrites)
            repeats &= not stored.issuperset(entry.writes)
            stored.update(() if repeats else entry.writes)
            origin = Origin(entry.name, trace.sections[entry.section], entry.source)
            scratch = self._memory.scratch(start, entry.end) if self._memory.is_exact else entry.nbytes
            in_place = len(entry.overwrites) == len(entry.writes) == 1
            self.positions.append(len(ops))
            op = Op(entry.reads, entry.writes, entry.seconds, repeats, scratch, in_place, origin)
            # No budget is refused for what a replay saves so, and no plan of a real step counts on it.
            ops.append(op._replace(reuses=self._is_dry and entry.name in REUSING and bool(entry.writes)))
            if count in held_until:
                ops.append(Op(tuple(held_until[count]), (), origin=origin))
            start = entry.end
        returned = (b for b, count in trace.released.items() if count == len(trace.entries))
        ops.append(Op((self._unrecorded, *(b for b in returned if b not in self.overwritten)), ()))

    def _add_backward(self) -> None:
        """Each autograd node is two operators: what is there when it starts, and its own work.

        Its time only decides what a copy can hide behind. It is taken to be no more than forward's.
        """
        self._ops.append(Op((), (), origin=_OUTSIDE))
        elapsed = [0.0, *itertools.accumulate(entry.seconds for entry in self.trace.entries)]
        reached = len(self.trace.entries)
        for requests in self._nodes:
            level, position = self._new_buffer(), min(reached, *(r.position for r in requests))
            saved = {request.buffer for request in requests if request.buffer is not None}
            work = Op((level, *saved), (), elapsed[reached] - elapsed[position], origin=_TEMPORARIES)
            self._ops += [Op((), (level,), origin=_GRADIENTS), work]
            reached = position
        outlasting = self.trace.outlasting - self.overwritten  # such as a cache that the caller holds
        self._ops[-1] = self._ops[-1]._replace(reads=tuple(outlasting.union(self._ops[-1].reads)))

    @property
    def outside_bytes(self) -> int:
        """The most that code outside the recording held, up to backward."""
        return self._sizes[self._unrecorded] + self._ops[self.boundary].workspace

    def first_unpacked(self, op: int) -> SaveKey | None:
        """The saved tensor whose unpacking starts the autograd node that `op` belongs to."""
        return self._nodes[(op - self.boundary - 1) // 2][0].key if op > self.boundary else None

    def _modelled_memory(self) -> dict[int, int]:
        """By operator, the bytes that the model's buffers took in the profiling step."""
        graph = self.model(1)
        lives = replayed(graph, frozenset() if self._is_dry else self.tape.profiled)
        memory = lives.memory
        spans = idle_spans(graph, lives) if self.trace.offloaded and not self._is_dry else {}
        for buffer in self.trace.offloaded & spans.keys():  # it came back once its node had begun
            memory[spans[buffer].start : spans[buffer].stop] -= graph.sizes[buffer]
        for copy, birth in enumerate(() if self._memory.is_exact else lives.birth):
            if birth > self.boundary:
                memory[birth : lives.death[copy] + 1] -= lives.size[copy]
        return dict(zip(reversed(lives.schedule), memory[::-1].tolist(), strict=True))

    def _add_measurements(self) -> None:
        """Enter what the allocator held beyond the model's buffers."""
        memory, ops, boundary, known = self._memory, self._ops, self.boundary, self._modelled_memory()
        beyond = (
            memory.level(entry.end) - known[index] + ops[index].workspace
            for entry, index in zip(self.trace.entries, self.positions, strict=True)
        )
        self._sizes[self._unrecorded] = max([0, *beyond])
        starts = [*(requests[0].start for requests in self._nodes), math.inf]
        outside = memory.highest(self._end_of_forward, starts[0]) - known[boundary]
        ops[boundary] = ops[boundary]._replace(workspace=max(0, outside))
        floor = memory.level(math.inf)
        for number in reversed(range(len(self._nodes))):
            index = boundary + 2 + 2 * number
            level = max(0, memory.level(starts[number]) - known[index - 1])
            highest = memory.highest(self._nodes[number][-1].end, starts[number + 1]) - known[index]
            saved = () if memory.is_exact else {r.buffer for r in self._nodes[number] if r.is_compiled}
            # No log sees into a compiled backward, which is taken to make a gradient for all that it saved.
            unseen = sum(self._sizes[buffer] for buffer in saved if buffer is not None)
            ops[index] = ops[index]._replace(workspace=max(0, highest - level) + unseen)
            (buffer,) = ops[index - 1].writes
            self._sizes[buffer] = level
            self._steady[buffer] = floor = max(0, min(floor, level))  # what stays to the end is gradients

    def model(self, scale: float) -> StepGraph:
        """The step on `scale` times as much data. Scratch may not depend on that, so it only grows."""
        sizes, ops, steady = list(self._sizes), list(self._ops), self._steady
        if scale != 1:
            sizes = [math.ceil(steady.get(b, 0) * (1 - scale) + size * scale) for b, size in enumerate(sizes)]
            for buffer in self.trace.square if scale > 1 else ():
                sizes[buffer] = math.ceil(sizes[buffer] * scale)
            capped = {op for loop, own in self._loops() if loop.tiles > loop.fewest_tiles for op in own}
            for index, op in enumerate(ops):
                growth = 1 if index in capped else max(scale, 1)
                ops[index] = op._replace(cost=op.cost * scale, workspace=int(op.workspace * growth))
        return StepGraph(ops, sizes, self.boundary, self.tape)

    def memory(self, dropped: Set[int], absences: Mapping[int, range]) -> tuple[np.ndarray, np.ndarray]:
        """At each step of a schedule: the bytes that stay as they are, and those that scale with the data."""
        found = []
        for graph in (self.model(0), self.model(1)):
            found.append(replayed(graph, dropped).memory)
            for buffer, steps in absences.items():
                found[-1][steps.start : steps.stop] -= graph.sizes[buffer]
        return found[0], np.maximum(found[1] - found[0], 1)

    def _loops(self) -> list[tuple[LoopCost, list[int]]]:
        """Each loop over tiles, with its operator in forward and those that run it again in backward."""
        nodes = defaultdict(set)
        for number, requests in enumerate(self._nodes):
            for request in requests:
                nodes[request.position - 1].add(self.boundary + 2 + 2 * number)
        return [
            (entry.loop, [self.positions[number], *(nodes[number] if entry.loop.recomputes else ())])
            for number, entry in enumerate(self.trace.entries)
            if entry.loop
        ]

    def peaks_in_loop(self, dropped: Set[int]) -> bool:
        """Return whether a step that recomputes `dropped` takes the most memory while it runs a tile."""
        lives = replayed(self.model(1), dropped)
        return any(lives.schedule[lives.memory.argmax()] in ops for _, ops in self._loops())

    def untiled_bytes(self) -> int:
        """What the loops that are run twice would add to the profiled peak if each were one tile."""
        loops = ((loop.tiles, op) for loop, ops in self._loops() if loop.recomputes for op in ops)
        return max(((tiles - 1) * self._ops[op].workspace for tiles, op in loops), default=0)
