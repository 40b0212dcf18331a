"""The planning graph, free of torch: operators, buffers, bytes and costs.

A *schedule* lists operators by index. It holds each one once in its original order, and may repeat
forward operators anywhere in backward. Every read sees the latest copy of a buffer, and a copy is
freed after its last read, so a schedule alone settles what is kept and what is recomputed.
"""

import dataclasses
import functools
import itertools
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
    never_dropped: frozenset[int] = frozenset()  # buffers that stay on the device or are offloaded

    @property
    def stored(self) -> frozenset[int]:
        return self.fixed | self.never_dropped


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
        self.schedule, self._graph = schedule, graph
        self.buffer: list[int] = []  # these three are indexed by copy
        self.birth: list[int] = []
        self.death: list[int] = []
        buffers, birth, death, latest = self.buffer, self.birth, self.death, [0] * len(graph.sizes)
        in_place = []
        for step, index in enumerate(schedule):
            op = graph.ops[index]
            for buffer in op.reads:
                death[latest[buffer]] = step
            if op.in_place:
                in_place.append((step, len(buffers), [latest[buffer] for buffer in op.reads]))
            for buffer in op.writes:
                latest[buffer] = len(buffers)
                buffers.append(buffer)
                birth.append(step)
                death.append(step)
        for buffer in graph.pinned:
            death[self.first_copy[buffer]] = len(schedule) - 1
        self.size = [graph.sizes[buffer] for buffer in buffers]
        # For each step that works in place, the copy whose memory it takes. What forward saved, and the
        # gradients that come in next, belong to autograd.
        self.overwritten = {
            step: copy
            for step, result, reads in in_place
            for copy in reads
            if (step < graph.boundary or birth[copy] > graph.boundary + 1)
            and death[copy] == step
            and self.size[copy] == self.size[result]
        }
        self.memory = self._memory(graph)
        self.peak = int(self.memory.max())

    # The rest is worked out only if asked for, since most schedules are judged by their peak alone.

    @functools.cached_property
    def first_copy(self) -> dict[int, int]:
        """By buffer."""
        return dict(zip(reversed(self.buffer), reversed(range(len(self.buffer))), strict=True))

    @functools.cached_property
    def copies(self) -> list[list[int]]:
        """By buffer."""
        found: list[list[int]] = [[] for _ in self._graph.sizes]
        for copy, buffer in enumerate(self.buffer):
            found[buffer].append(copy)
        return found

    @functools.cached_property
    def writes(self) -> list[range]:
        """The copies that each step makes."""
        ends = itertools.accumulate(
            (len(self._graph.ops[index].writes) for index in self.schedule), initial=0
        )
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    @functools.cached_property
    def reads(self) -> list[list[int]]:
        """The copies that each step reads."""
        latest, found = dict[int, int](), []
        for index, copies in zip(self.schedule, self.writes, strict=True):
            op = self._graph.ops[index]
            found.append([latest[buffer] for buffer in op.reads])
            latest.update(zip(op.writes, copies, strict=True))
        return found

    @functools.cached_property
    def uses(self) -> list[list[int]]:
        """The steps that read each copy."""
        found: list[list[int]] = [[] for _ in self.buffer]
        for step, copies in enumerate(self.reads):
            for copy in copies:
                found[copy].append(step)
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
