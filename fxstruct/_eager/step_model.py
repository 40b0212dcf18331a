"""The model of an eager step, from its operator trace and the allocator's trace of the same run.

Forward is modelled operator by operator. Backward is modelled by what it asks for. No plan can change
whatever else the allocator shows: gradients, backward's temporaries, hidden scratch, an outside loss.
That enters the model as measured, at the place where it was seen.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

import numpy as np
import torch

from fxstruct._config import TILE_GROWTHS, UNSEEN_SCRATCH
from fxstruct._eager.costs import LoopCost
from fxstruct._eager.operator_trace import OperatorTrace, SaveKey
from fxstruct._ir.origin import Origin
from fxstruct._ir.step import Buffer, StepModel, StepOp
from fxstruct._planner.graph import Tape, TileOption
from fxstruct._planner.tape_search import replayed
from fxstruct._planner.transfers import idle_spans
from fxstruct._runtime.trace import Trace

_GRADIENTS = Origin("gradients, and what else backward holds")
_TEMPORARIES = Origin("backward's own")
_OUTSIDE = Origin("the loss and other code outside the model")
_UNRECORDED = Origin("tensors from outside the recording")


class TracedStep:
    """One profiled step, as a `StepModel` at any size."""

    def __init__(
        self, trace: OperatorTrace, memory: Trace, device: torch.device, retains_graph: bool
    ) -> None:
        self.trace, self._memory, self._device = trace, memory, device
        self._end_of_forward = trace.entries[-1].end if trace.entries else trace.start
        # A gradient penalty asks for saved tensors during forward, and its graph holds on to them.
        early = {request.buffer for request in trace.requests if request.start < self._end_of_forward}
        fixed = frozenset(trace.fixed | {buffer for buffer in early if buffer is not None})
        late = [request for request in trace.requests if request.start >= self._end_of_forward]
        self._nodes = [list(group) for _, group in itertools.groupby(late, lambda request: request.node)]
        asked = {request.buffer for request in late}
        self._buffers = [
            Buffer(trace.sizes[buffer], Origin(entry.name, trace.sections[entry.section]))
            for entry in trace.entries
            for buffer in entry.writes
        ]
        self._steady = {buffer: trace.sizes[buffer] for buffer in trace.constant}  # bytes at any size
        self._unrecorded = self._new_buffer(_UNRECORDED)
        self.overwritten = {buffer for entry in trace.entries for buffer in entry.overwrites}
        self._ops: list[StepOp] = []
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
        )
        self._add_measurements()

    def _new_buffer(self, origin: Origin) -> int:
        self._buffers.append(Buffer(0, origin))
        return len(self._buffers) - 1

    def _add_forward(self, fixed: frozenset[int]) -> None:
        trace, ops = self.trace, self._ops
        last_use = {b: count for count, e in enumerate(trace.entries, 1) for b in (*e.writes, *e.reads)}
        held_until = defaultdict(list)  # Python's variables outlast their last use
        for buffer, count in trace.released.items():
            if count > last_use[buffer] and buffer not in self.overwritten:
                held_until[count].append(buffer)
        ops.append(StepOp((), (self._unrecorded,)))
        start, stored = trace.start, set(fixed)
        for count, entry in enumerate(trace.entries, 1):
            repeats = entry.repeatable and stored.isdisjoint(entry.overwrites)
            repeats &= not stored.issuperset(entry.writes)
            stored.update(() if repeats else entry.writes)
            origin = Origin(entry.name, trace.sections[entry.section])
            scratch = self._memory.scratch(start, entry.end) if self._memory.is_exact else entry.nbytes
            in_place = len(entry.overwrites) == len(entry.writes) == 1
            self.positions.append(len(ops))
            ops.append(StepOp(entry.reads, entry.writes, entry.seconds, repeats, scratch, in_place, origin))
            if count in held_until:
                ops.append(StepOp(tuple(held_until[count]), (), origin=origin))
            start = entry.end
        ops.append(StepOp((self._unrecorded,), ()))

    def _add_backward(self) -> None:
        """Each autograd node is two operators: what is there when it starts, and its own work.

        Its time only decides what a copy can hide behind. It is taken to be no more than forward's.
        """
        self._ops.append(StepOp((), (), origin=_OUTSIDE))
        elapsed = [0.0, *itertools.accumulate(entry.seconds for entry in self.trace.entries)]
        reached = len(self.trace.entries)
        for requests in self._nodes:
            level, position = self._new_buffer(_GRADIENTS), min(reached, *(r.position for r in requests))
            saved = {request.buffer for request in requests if request.buffer is not None}
            work = StepOp((level, *saved), (), elapsed[reached] - elapsed[position], origin=_TEMPORARIES)
            self._ops += [StepOp((), (level,)), work]
            reached = position
        outlasting = self.trace.outlasting - self.overwritten  # such as a cache that the caller holds
        self._ops[-1] = self._ops[-1]._replace(reads=tuple(outlasting.union(self._ops[-1].reads)))

    def first_unpacked(self, op: int) -> SaveKey | None:
        """The saved tensor whose unpacking starts the autograd node that `op` belongs to."""
        return self._nodes[(op - self.boundary - 1) // 2][0].key if op > self.boundary else None

    def _modelled_memory(self) -> dict[int, int]:
        """By operator, the bytes that the model's buffers took in the profiling step."""
        graph = self.model(1).graph({})
        lives = replayed(graph, self.tape.profiled)
        memory = lives.memory
        for buffer, span in idle_spans(graph, lives).items() if self.trace.offloaded else ():
            if buffer in self.trace.offloaded:  # it came back when the node that needed it had begun
                memory[span.start : span.stop] -= graph.sizes[buffer]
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
        self._buffers[self._unrecorded] = Buffer(max([0, *beyond]), _UNRECORDED)
        starts = [*(requests[0].start for requests in self._nodes), math.inf]
        outside = memory.highest(self._end_of_forward, starts[0]) - known[boundary]
        ops[boundary] = ops[boundary]._replace(workspace=max(0, outside))
        floor = memory.level(math.inf)
        for number in reversed(range(len(self._nodes))):
            index = boundary + 2 + 2 * number
            level = max(0, memory.level(starts[number]) - known[index - 1])
            highest = memory.highest(self._nodes[number][-1].end, starts[number + 1]) - known[index]
            # Nothing is kept past the last node, so an allowance there could only pass for a floor.
            allowance = 1 if memory.is_exact or number == len(self._nodes) - 1 else UNSEEN_SCRATCH
            ops[index] = ops[index]._replace(workspace=max(0, highest - level) * allowance)
            (buffer,) = ops[index - 1].writes
            self._buffers[buffer] = Buffer(level, _GRADIENTS)
            self._steady[buffer] = floor = max(0, min(floor, level))  # what stays to the end is gradients

    def model(self, scale: float) -> StepModel:
        """The step on `scale` times as much data. Scratch may not depend on that, so it only grows."""
        buffers, ops, steady = list(self._buffers), list(self._ops), self._steady
        if scale != 1:
            buffers = [
                Buffer(math.ceil(steady.get(number, 0) * (1 - scale) + size * scale), origin)
                for number, (size, origin) in enumerate(buffers)
            ]
            ops = [
                op._replace(cost=(op.cost or 0) * scale, workspace=int(op.workspace * max(scale, 1)))
                for op in ops
            ]
        return StepModel(
            ops, buffers, self.boundary, frozenset(), frozenset(), (), self._device, tape=self.tape
        )

    def memory(self, dropped: Set[int], absences: Mapping[int, range]) -> tuple[np.ndarray, np.ndarray]:
        """At each step of a schedule: the bytes that stay as they are, and those that scale with the data."""
        found = []
        for graph in (self.model(0).graph({}), self.model(1).graph({})):
            found.append(replayed(graph, dropped).memory)
            for buffer, steps in absences.items():
                found[-1][steps.start : steps.stop] -= graph.sizes[buffer]
        return found[0], np.maximum(found[1] - found[0], 1)

    def growth_of(self, buffers: Sequence[int], scale: float) -> float:
        """How many times larger these buffers are in a step on `scale` times as much data."""
        sizes, constant = self.trace.sizes, self.trace.constant
        if scale == 1 or constant.issuperset(buffers):
            return 1
        steady = sum(sizes[buffer] for buffer in buffers if buffer in constant)
        return scale + (1 - scale) * steady / max(1, sum(sizes[buffer] for buffer in buffers))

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

    def untiled_bytes(self) -> int:
        """What the loops that are run twice would add to the profiled peak if each were one tile."""
        loops = ((loop, ops) for loop, ops in self._loops() if loop.recomputes)
        return max(
            ((loop.tiles - 1) * self._ops[op].workspace for loop, ops in loops for op in ops), default=0
        )

    def tile_options(self, model: StepModel, copies: int) -> dict[int, TileOption]:
        """By how many times larger the tiles are.

        All of a loop's memory is taken to grow with them, and what it adds counts `copies` times.
        """
        loops, options = self._loops(), dict[int, TileOption]()
        for growth in TILE_GROWTHS if loops else ():
            ops, tiles = {}, 0
            for loop, indices in loops:
                count = max(loop.fewest_tiles, -(-loop.tiles // growth))
                tiles += count
                for index in indices:
                    op = model.ops[index]
                    results = sum(model.buffers[buffer].size for buffer in op.writes)
                    seconds = op.cost + (count * loop.tile_seconds if index == indices[0] else 0)
                    added = (op.workspace + results) * (loop.tiles - count) // count
                    ops[index] = op.workspace + copies * added, seconds
            if all(option.tiles != tiles for option in options.values()):
                options[growth] = TileOption(tiles, ops)
        return options
