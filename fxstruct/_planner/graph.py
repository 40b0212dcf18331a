"""The model of a step, free of torch: operators, buffers, bytes and costs.

A *schedule* lists operators by index. It holds each one once in its original order, and may repeat
forward operators in backward. Every read sees the latest copy of a buffer, and a copy is freed after its
last read, so a schedule alone settles what is kept and what is recomputed.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

Schedule = list[int]


class Origin(NamedTuple):
    """Where a result came from: its operator, the module that ran it, and the user's line."""

    what: str
    module: str = ""
    source: str = ""


class Op(NamedTuple):
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cost: float = 0.0  # seconds
    recomputable: bool = False
    workspace: int = 0
    in_place: bool = False  # may write over an input of the same size that dies here
    origin: Origin = Origin("")
    reuses: bool = False  # in a replay, likewise over an input that the same replay has made


class Tape(NamedTuple):
    """What limits the plans of a step, whose tape replays a dropped buffer when backward reads it."""

    segment_starts: Sequence[int]  # operators; buffers that pass between segments are checkpoints
    block_boundaries: Sequence[frozenset[int]]  # the buffers that are alive at the end of each block
    overwrites: Mapping[int, Collection[int]]  # by operator, the buffers that it writes over
    fixed: frozenset[int]  # buffers that always stay on the device
    lasting: frozenset[int]  # buffers that autograd never lets go of, if they are kept
    profiled: frozenset[int]  # the buffers that the profiling step dropped
    never_dropped: frozenset[int] = frozenset()  # buffers that stay on the device or are offloaded
    always_dropped: frozenset[int] = frozenset()  # the buffers inside marked regions

    @property
    def stored(self) -> frozenset[int]:
        return self.fixed | self.never_dropped


@dataclasses.dataclass(frozen=True)
class StepGraph:
    """One step. Backward may be empty, and `boundary` is then the last operator."""

    ops: Sequence[Op]
    sizes: Sequence[int]  # by buffer
    boundary: int  # the operator between forward and backward
    tape: Tape

    def producers(self) -> list[int]:
        found = [0] * len(self.sizes)
        for index, op in enumerate(self.ops):
            for buffer in op.writes:
                found[buffer] = index
        return found

    @property
    def seconds(self) -> float:
        """Of the step with nothing recomputed."""
        return sum(op.cost for op in self.ops)

    def extra_cost(self, schedule: Schedule) -> float:
        return sum(self.ops[index].cost for index in schedule) - self.seconds


class Lifetimes:
    """The copies of buffers that a schedule makes, and the bytes in use at each of its steps.

    The first copy of each `lasting` buffer stays to the end.
    """

    def __init__(self, graph: StepGraph, schedule: Schedule, lasting: Set[int]) -> None:
        self.schedule = schedule
        self.buffer: list[int] = []  # these three are indexed by copy
        self.birth: list[int] = []
        self.death: list[int] = []
        buffers, birth, death, latest = self.buffer, self.birth, self.death, [0] * len(graph.sizes)
        in_place, replay_start = [], 0
        for step, index in enumerate(schedule):
            op = graph.ops[index]
            for buffer in op.reads:
                death[latest[buffer]] = step
            if index >= graph.boundary:
                replay_start = len(buffers)
            if op.in_place or (op.reuses and step > graph.boundary):
                reads = [latest[b] for b in op.reads if op.in_place or latest[b] >= replay_start]
                in_place.append((step, len(buffers), reads))
            for buffer in op.writes:
                latest[buffer] = len(buffers)
                buffers.append(buffer)
                birth.append(step)
                death.append(step)
        for buffer in lasting:
            death[self.first_copy[buffer]] = len(schedule) - 1
        self.size = [graph.sizes[buffer] for buffer in buffers]
        self.overwritten = {  # for each step that works in place, the copy whose memory it takes
            step: copy
            for step, result, reads in in_place
            for copy in reads
            if step < graph.boundary or birth[copy] > graph.boundary  # what forward saved is autograd's
            if death[copy] == step and self.size[copy] == self.size[result]
        }
        self.memory = self._memory(graph)
        self.peak = int(self.memory.max())

    @functools.cached_property
    def first_copy(self) -> dict[int, int]:
        """By buffer."""
        return dict(zip(reversed(self.buffer), reversed(range(len(self.buffer))), strict=True))

    def _memory(self, graph: StepGraph) -> np.ndarray:
        change = np.zeros(len(self.schedule) + 1, np.int64)
        sizes = np.array(self.size, np.int64)
        np.add.at(change, np.array(self.birth, int), sizes)
        np.subtract.at(change, np.array(self.death, int) + 1, sizes)
        memory: np.ndarray = change.cumsum()[:-1] + [graph.ops[index].workspace for index in self.schedule]
        for step, copy in self.overwritten.items():
            memory[step] -= self.size[copy]
        return memory
