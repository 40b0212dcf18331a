"""The search for a plan. The set of dropped buffers settles the schedule.

Each kind of segment is solved once, for its trades of bytes against time. Moving one segment to its next
trade is an upgrade. With all upgrades sorted by the time that they save per byte, a plan is a prefix of
that list, and a few dozen prefixes are evaluated. So planning time grows with the number of operators.
"""

import bisect
import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from typing import NamedTuple

import numpy as np

from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.checkpoints import fewest_boundaries, kept_boundaries, on_demand
from fxstruct._planner.graph import Lifetimes, StepGraph
from fxstruct._planner.min_cut import SegmentBuffer, SegmentGraph, SegmentOp, trades
from fxstruct._planner.transfers import offloaded

# Plans evaluated on the coarse grid of an eager search, and in filling the room left.
_SCAN_POINTS, _FILL_ATTEMPTS = 6, 3
_PICOSECONDS = 1e12


def plan(graph: StepGraph, budget: int | None, machine: Machine) -> MemoryPlan:
    """Return the fastest plan found that fits `budget`, or else the one with the lowest peak.

    Effort is counted in steps of the search and not in seconds, so every run gets the same answer.
    """
    return TapeSearch(graph, machine.limit_of(budget or 0), machine).best()


class Upgrade(NamedTuple):
    worth: float  # time saved for each byte
    segment: int
    level: int  # the trade that it starts from
    added_bytes: int


def replayed(graph: StepGraph, dropped: Set[int]) -> Lifetimes:
    """The lifetimes in a step that drops these buffers."""
    schedule = on_demand(graph, dropped, frozenset().union(*graph.tape.block_boundaries))
    return Lifetimes(graph, schedule, graph.tape.lasting - dropped)


def evaluate(graph: StepGraph, dropped: frozenset[int], limit: int, machine: Machine) -> MemoryPlan:
    return dataclasses.replace(offloaded(graph, replayed(graph, dropped), limit, machine), dropped=dropped)


class TapeSearch:
    def __init__(self, graph: StepGraph, limit: int, machine: Machine) -> None:
        self._graph, self._tape, self._limit = graph, graph.tape, limit
        marked = graph.tape.always_dropped
        self._evaluate = functools.cache(lambda dropped: evaluate(graph, dropped | marked, limit, machine))
        starts = sorted({0, *self._tape.segment_starts, graph.boundary})
        self._segments = list(itertools.starmap(range, itertools.pairwise(starts)))
        self._checkpoints = self._tape.stored.union(*map(self._read_from_outside, self._segments))
        self._saved = self._tape.lasting.union(*(op.reads for op in graph.ops[graph.boundary :]))
        self._dropped: list[list[frozenset[int]]] = []  # by segment, for each of its trades
        self._upgrades: list[Upgrade] = []

    def best(self) -> MemoryPlan:
        """The fastest plan found that fits the limit. If none does, the one with the lowest peak."""
        plain, limit = self._evaluate(frozenset()), self._limit
        if plain.peak <= limit and not (plain.transfers and plain.seconds):
            return plain
        self._find_upgrades()
        count = self._scan(self._with_upgrades, len(self._upgrades))
        found = [self._filled(count), plain]
        if found[0].peak > limit and (blocks := len(self._tape.block_boundaries)):
            fewest = fewest_boundaries(blocks)
            extra = self._scan(lambda extra: self._in_groups(fewest + extra), blocks - fewest)
            found.append(self._in_groups(fewest + extra))
        profiled = self._evaluate(self._tape.profiled)
        best = min(*found, profiled, key=lambda plan: plan.rank(limit))
        # A floor over the limit may be an estimate, and filling the rest of the step up to it would be real.
        return profiled if 0 < limit < best.peak and profiled.peak <= best.peak else best

    def _read_from_outside(self, segment: range) -> set[int]:
        ops = self._graph.ops[segment.start : segment.stop]
        return {buffer for op in ops for buffer in op.reads}.difference(*(op.writes for op in ops))

    def _results(self, ops: Iterable[int]) -> frozenset[int]:
        return frozenset(buffer for index in ops for buffer in self._graph.ops[index].writes)

    def _segment_graph(self, segment: range) -> SegmentGraph:
        graph, ops, buffers = self._graph, [], list[SegmentBuffer]()
        numbers: dict[int, int] = {}
        for position, index in enumerate(segment):
            op, overwrites = graph.ops[index], self._tape.overwrites.get(index, ())
            repeats = op.recomputable and all(buffer in numbers for buffer in overwrites)
            ops.append(
                SegmentOp(
                    round(op.cost * _PICOSECONDS) if repeats else None,
                    tuple(sorted(numbers[buffer] for buffer in op.reads if buffer in numbers)),
                    tuple(buffers[numbers[buffer]].producer for buffer in overwrites if repeats),
                )
            )
            for buffer in op.writes:
                if buffer not in self._checkpoints:
                    numbers[buffer] = len(buffers)
                    buffers.append(SegmentBuffer(graph.sizes[buffer], position, buffer in self._saved))
        return SegmentGraph(tuple(ops), tuple(buffers))

    def _find_upgrades(self) -> None:
        trades_of = functools.cache(trades)
        for number, segment in enumerate(self._segments):
            options = trades_of(self._segment_graph(segment))
            results = (self._results(segment[op] for op in option.recomputed) for option in options)
            self._dropped.append([buffers - self._checkpoints for buffers in results])
            for level, (lean, fast) in enumerate(itertools.pairwise(options)):
                added = fast.stored_bytes - lean.stored_bytes
                self._upgrades.append(Upgrade((lean.cost - fast.cost) / added, number, level, added))
        # Among equals, later segments come first: backward frees theirs before it has made many gradients.
        self._upgrades.sort(key=lambda upgrade: (-upgrade.worth, -upgrade.segment, upgrade.level))

    def _with_upgrades(self, count: int, others: Sequence[Upgrade] = ()) -> MemoryPlan:
        levels = Counter(upgrade.segment for upgrade in (*self._upgrades[:count], *others))
        chosen = (options[levels[number]] for number, options in enumerate(self._dropped))
        return self._evaluate(frozenset().union(*chosen))

    def _scan(self, plan_at: Callable[[int], MemoryPlan], last: int) -> int:
        """The best number up to `last`, from a coarse grid that is then refined around its best point.

        Bisection would not do, since storing more shortens replays and may so lower the peak.
        """

        def rank(number: int) -> tuple[int, float]:
            return plan_at(number).rank(self._limit)

        stride = max(1, -(-last // _SCAN_POINTS))
        best = min((*range(0, last, stride), last), key=rank)
        while stride > 1:
            stride = -(-stride // 2)
            nearby = (number for number in (best + stride, best - stride) if 0 <= number <= last)
            best = next((number for number in nearby if rank(number) < rank(best)), best)
        return best

    def _filled(self, count: int) -> MemoryPlan:
        """The plan with `count` upgrades, and any later ones that fit where it leaves room."""
        best = self._with_upgrades(count)
        limit, others = max(self._limit, best.peak), []
        memory = replayed(self._graph, best.dropped).memory
        for buffer, steps in best.absences().items():
            memory[steps.start : steps.stop] -= self._graph.sizes[buffer]
        waits = self._waits(best)
        levels = Counter(upgrade.segment for upgrade in self._upgrades[:count])
        for upgrade in self._upgrades[count:]:
            during = memory[waits[upgrade.segment]]
            if upgrade.level == levels[upgrade.segment] and np.all(during + upgrade.added_bytes <= limit):
                during += upgrade.added_bytes
                levels[upgrade.segment] += 1
                others.append(upgrade)
        # That ignores each segment's own forward and backward, so the result is checked.
        for attempt in range(_FILL_ATTEMPTS):
            trial = self._with_upgrades(count, others[: len(others) >> attempt])
            if trial.rank(self._limit) <= best.rank(self._limit):
                return trial
        return best

    def _waits(self, plan: MemoryPlan) -> list[slice]:
        """For each segment, the steps from its end to its first replay."""
        starts, stops = [segment.start for segment in self._segments], {}
        for step in reversed(range(self._graph.boundary + 1, len(plan.schedule))):
            if plan.schedule[step] < self._graph.boundary:
                stops[bisect.bisect(starts, plan.schedule[step]) - 1] = step
        return [slice(segment.stop, stops.get(number)) for number, segment in enumerate(self._segments)]

    def _in_groups(self, alive: int) -> MemoryPlan:
        """The plan that recomputes all it can, with at most `alive` block boundaries in memory at once."""
        graph, boundaries = self._graph, self._tape.block_boundaries
        kept = (boundaries[number - 1] for number in kept_boundaries(len(boundaries), alive) - {0})
        checkpoints = self._checkpoints.difference(*boundaries).union(self._tape.stored, *kept)
        dropped: set[int] = set()
        for index, op in enumerate(graph.ops[: graph.boundary]):
            if op.recomputable and dropped.issuperset(self._tape.overwrites.get(index, ())):
                dropped.update(buffer for buffer in op.writes if buffer not in checkpoints)
        return self._evaluate(frozenset(dropped))
