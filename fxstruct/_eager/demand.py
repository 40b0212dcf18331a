"""The schedules that a recording can carry out, and the solver's choice among them.

A recording keeps some results, and replays what backward asks for when it asks.
So a set of dropped buffers settles a schedule, and the solver's schedules are rounded to such sets.
"""

import bisect
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from fxstruct._eager.edges import fewest_alive, kept_edges
from fxstruct._planner import solver
from fxstruct._planner.graph import Lifetimes, Schedule, StepGraph

ATTEMPTS = 4
DOMINANT_EDGES = 0.85  # if skipping edges leaves less of the peak than this, the solver finds nothing better


class Outcome(NamedTuple):
    dropped: frozenset[int]
    schedule: Schedule
    peak: int
    extra_seconds: float


def on_demand(problem: StepGraph, dropped: Set[int], edges: Set[int]) -> Schedule:
    """Bring each `dropped` buffer back when it is read.

    Of those met on the way, hold the `edges`, and after the last edge whatever backward reads.
    """
    ops, producers, boundary = problem.ops, problem.producers(), problem.boundary
    last_read = {buffer: index for index in range(boundary + 1, len(ops)) for buffer in ops[index].reads}
    last_read |= dict.fromkeys(edges, len(ops))
    restored: set[int] = set()
    schedule = list(range(boundary + 1))
    for index in range(boundary + 1, len(ops)):
        chain: set[int] = set()
        pending = list(ops[index].reads)
        while pending:
            buffer = pending.pop()
            at_hand = buffer not in dropped or (buffer in restored and last_read.get(buffer, 0) >= index)
            if not at_hand and producers[buffer] not in chain:
                chain.add(producers[buffer])
                pending += ops[producers[buffer]].reads
        made = [buffer for producer in chain for buffer in ops[producer].writes]
        latest = max((producers[buffer] for buffer in made if buffer in edges), default=-1)
        restored.update(buffer for buffer in made if buffer in edges or producers[buffer] > latest)
        schedule += [*sorted(chain), index]
    return schedule


@dataclasses.dataclass(frozen=True)
class Choices:
    problem: StepGraph
    overwritten: Mapping[int, Collection[int]]  # for a buffer, those that it is written over
    inseparable: frozenset[int]  # operators whose results are all dropped, or none
    fixed: frozenset[int]  # buffers that are always kept, even where their operator can be repeated
    lasting: frozenset[int]  # buffers that autograd does not let go of, if they are kept
    careful: frozenset[int]  # the buffers that a careful step drops
    edges: Sequence[Set[int]]  # the buffers that are alive at the end of each block

    @functools.cached_property
    def _on_edges(self) -> set[int]:
        return {buffer for edge in self.edges for buffer in edge}

    def outcome(self, dropped: Set[int]) -> Outcome:
        problem = self.problem
        schedule = on_demand(problem, dropped, self._on_edges)
        peak = Lifetimes(dataclasses.replace(problem, pinned=self.lasting - dropped), schedule).peak
        return Outcome(frozenset(dropped), schedule, peak, problem.extra_cost(schedule))

    def cheapest(self, limit: int) -> Outcome:
        """The cheapest outcome found that fits `limit`. If none does, the one with the lowest peak."""
        found = [self.outcome(frozenset())]
        if found[0].peak <= limit:
            return found[0]
        found.append(careful := self.outcome(self.careful))
        aim, attempts = limit, ATTEMPTS if limit > 0 else 1
        if self.edges and (whole := self._in_groups(len(self.edges))).peak > limit:
            counts = range(fewest_alive(len(self.edges)), len(self.edges) + 1)
            fitting = bisect.bisect_left(counts, True, key=lambda alive: self._in_groups(alive).peak > limit)
            found.append(self._in_groups(counts[max(0, fitting - 1)]))
            if found[-1].peak < DOMINANT_EDGES * whole.peak:
                attempts = 0
        for _ in range(attempts):
            schedule = solver.cheapest(self.problem, aim) if aim > 0 else solver.lowest(self.problem)
            found.append(self.outcome(self._rounded(schedule)))
            if found[-1].peak <= limit or Lifetimes(self.problem, schedule).peak > aim:
                break
            aim -= found[-1].peak - limit + limit // 100
        best = min(found, key=lambda outcome: (max(outcome.peak, limit), outcome.extra_seconds))
        # A floor over the limit may be an estimate. Filling the rest of the step up to it would be real.
        return careful if 0 < limit < best.peak and careful.peak <= best.peak else best

    def _in_groups(self, alive: int) -> Outcome:
        """A careful step that has at most `alive` edges in memory at once."""
        recomputable = {buffer for op in self.problem.ops if op.recomputable for buffer in op.writes}
        kept = (self.edges[edge - 1] for edge in kept_edges(len(self.edges), alive) - {0})
        dropped = (recomputable & self._on_edges).union(self.careful).difference(*kept)
        return self.outcome(self._repeatable(dropped))

    def _rounded(self, schedule: Schedule) -> set[int]:
        """The results of the operators that `schedule` repeats, less those that it also keeps."""
        problem, lives = self.problem, Lifetimes(self.problem, schedule)
        dropped: set[int] = set()
        for index in {index for index in schedule[problem.boundary :] if index < problem.boundary}:
            gone = [
                lives.buffer[copy] for copy in lives.writes[index] if lives.death[copy] <= problem.boundary
            ]
            dropped.update(problem.ops[index].writes if gone and index in self.inseparable else gone)
        return self._repeatable(dropped)

    def _repeatable(self, dropped: set[int]) -> set[int]:
        for buffer in sorted(self.overwritten, reverse=True):
            if buffer in dropped:  # a write in place can be repeated only from the start
                dropped.update(self.overwritten[buffer])
        return dropped - self.fixed
