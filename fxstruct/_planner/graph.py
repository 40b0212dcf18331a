"""The planning graph, free of torch: operators, buffers, bytes and costs.

A *schedule* lists operators by index. It holds each one once in its original order, and may repeat
forward operators anywhere in backward. Every read sees the latest copy of a buffer, and a copy is
freed after its last read, so a schedule alone settles what is kept and what is recomputed.
"""

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Schedule = list[int]
Labels = Sequence[Hashable]  # for each forward operator, the segment it is in, or None


class Op(NamedTuple):
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cost: float = 0.0
    recomputable: bool = False
    workspace: int = 0
    in_place: bool = False  # may write over an input of the same size that dies here


class RestOfStep(NamedTuple):
    """Bytes that the rest of the step holds during each phase of this graph."""

    forward: int = 0
    boundary: int = 0
    backward: int = 0


class TileOption(NamedTuple):
    """One number of tiles for a scope, with the workspace and the cost that it gives each operator."""

    tiles: int
    ops: Mapping[int, tuple[int, float]]

    @property
    def workspace(self) -> int:
        return max(workspace for workspace, _ in self.ops.values())


class Tape(NamedTuple):
    """What limits the plans of an eager step, whose tape replays a dropped buffer when backward reads it."""

    segment_starts: Sequence[int]  # operators; buffers that pass between segments are checkpoints
    block_boundaries: Sequence[frozenset[int]]  # the buffers that are alive at the end of each block
    overwrites: Mapping[int, Collection[int]]  # by operator, the buffers that it writes over
    fixed: frozenset[int]  # buffers that always stay on the device
    lasting: frozenset[int]  # buffers that autograd never lets go of, if they are kept
    profiled: frozenset[int]  # the buffers that the profiling step dropped


@dataclasses.dataclass(frozen=True)
class StepGraph:
    """One step. Backward may be empty, and `boundary` is then the last operator."""

    ops: Sequence[Op]
    sizes: Sequence[int]
    boundary: int  # the operator between forward and backward; it reads the forward's outputs
    pinned: frozenset[int] = frozenset()  # buffers that the caller holds, so dropping them frees nothing
    must_recompute: frozenset[int] = frozenset()  # buffers in regions: none may cross the boundary
    segmentations: Sequence[Labels] = ()  # ways to cut the forward into blocks; the first is the regions
    rest_of_step: RestOfStep = RestOfStep()  # noqa: RUF009
    rest_is_unknown: bool = False  # so the lowest peak also holds little between forward and backward
    scopes: Mapping[str, Sequence[TileOption]] = dataclasses.field(default_factory=dict)  # most tiles first
    tape: Tape | None = None  # None for a compiled graph, which can run any schedule

    def with_tiles(self, tiles: Mapping[str, int]) -> "StepGraph":
        """The graph with this number of tiles in each scope."""
        ops = list(self.ops)
        for key, count in tiles.items():
            option = next(option for option in self.scopes[key] if option.tiles == count)
            for index, (workspace, cost) in option.ops.items():
                ops[index] = ops[index]._replace(workspace=workspace, cost=cost)
        return dataclasses.replace(self, ops=ops)

    def producers(self) -> list[int]:
        found = [0] * len(self.sizes)
        for index, op in enumerate(self.ops):
            for buffer in op.writes:
                found[buffer] = index
        return found

    def extra_cost(self, schedule: Schedule) -> float:
        return sum(self.ops[index].cost for index in schedule) - sum(op.cost for op in self.ops)


class Lifetimes:
    """The copies of buffers that a schedule makes, and the bytes in use at each of its steps."""

    def __init__(self, graph: StepGraph, schedule: Schedule) -> None:
        self.schedule = schedule
        self.buffer: list[int] = []  # these three are indexed by copy
        self.birth: list[int] = []
        self.uses: list[list[int]] = []
        self.copies: list[list[int]] = [[] for _ in graph.sizes]  # by buffer
        self.reads: list[list[int]] = []  # by step
        self.writes: list[range] = []
        for step, index in enumerate(schedule):
            op = graph.ops[index]
            reads = [self.copies[buffer][-1] for buffer in op.reads]
            for copy in reads:
                self.uses[copy].append(step)
            self.reads.append(reads)
            self.writes.append(range(len(self.buffer), len(self.buffer) + len(op.writes)))
            for buffer in op.writes:
                self.copies[buffer].append(len(self.buffer))
                self.buffer.append(buffer)
                self.birth.append(step)
                self.uses.append([])
        self.death = [uses[-1] if uses else birth for birth, uses in zip(self.birth, self.uses, strict=True)]
        for buffer in graph.pinned:
            self.death[self.copies[buffer][0]] = len(schedule) - 1
        self.size = [graph.sizes[buffer] for buffer in self.buffer]
        self.overwritten = self._overwritten(graph)
        self.memory = self._memory(graph)
        self.peak = int(self.memory.max())

    def _overwritten(self, graph: StepGraph) -> dict[int, int]:
        """For each step that works in place, the copy whose memory it takes."""
        found = {}
        for step, index in enumerate(self.schedule):
            if graph.ops[index].in_place:
                size = self.size[self.writes[step][0]]
                for copy in self.reads[step]:
                    # What forward saved, and the gradients that come in next, belong to autograd.
                    own = step < graph.boundary or self.birth[copy] > graph.boundary + 1
                    if own and self.death[copy] == step and self.size[copy] == size:
                        found[step] = copy
        return found

    def _memory(self, graph: StepGraph) -> np.ndarray:
        change = np.zeros(len(self.schedule) + 1, np.int64)
        sizes = np.array(self.size, np.int64)
        np.add.at(change, np.array(self.birth, int), sizes)
        np.subtract.at(change, np.array(self.death, int) + 1, sizes)
        memory: np.ndarray = change.cumsum()[:-1] + [graph.ops[index].workspace for index in self.schedule]
        for step, copy in self.overwritten.items():
            memory[step] -= self.size[copy]
        memory[: graph.boundary] += graph.rest_of_step.forward
        memory[graph.boundary] += graph.rest_of_step.boundary
        memory[graph.boundary + 1 :] += graph.rest_of_step.backward
        return memory


def without_dead_steps(graph: StepGraph, schedule: Schedule) -> Schedule:
    """`schedule` without the repeats whose results nothing reads."""
    needed: set[int] = set()
    kept = []
    for index in reversed(schedule[graph.boundary :]):
        op = graph.ops[index]
        if index >= graph.boundary or not needed.isdisjoint(op.writes):
            needed.difference_update(op.writes)
            needed.update(op.reads)
            kept.append(index)
    return schedule[: graph.boundary] + kept[::-1]
