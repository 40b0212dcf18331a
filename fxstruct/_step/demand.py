"""The schedules that a recording can carry out, and the solver's choice among them.

A recording keeps some results, and replays what backward asks for when it asks.
So a set of dropped buffers settles a schedule, and the solver's schedules are rounded to such sets.
"""

import dataclasses
from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

from fxstruct._search import solver
from fxstruct._search.problem import Lifetimes, Problem, Schedule

ATTEMPTS = 4


class Outcome(NamedTuple):
    dropped: frozenset[int]
    schedule: Schedule
    peak: int
    extra_seconds: float


def on_demand(problem: Problem, dropped: Set[int]) -> Schedule:
    """Bring each `dropped` buffer back when it is read, and hold those met on the way that backward reads."""
    ops, producers, boundary = problem.ops, problem.producers(), problem.boundary
    last_read = {buffer: index for index in range(boundary + 1, len(ops)) for buffer in ops[index].reads}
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
        restored.update(buffer for producer in chain for buffer in ops[producer].writes)
        schedule += [*sorted(chain), index]
    return schedule


@dataclasses.dataclass(frozen=True)
class Choices:
    problem: Problem
    overwritten: Mapping[int, Collection[int]]  # for a buffer, those that it is written over
    inseparable: frozenset[int]  # operators whose results are all dropped, or none
    fixed: frozenset[int]  # buffers that are always kept, even where their operator can be repeated
    lasting: frozenset[int]  # buffers that autograd does not let go of, if they are kept
    careful: frozenset[int]  # the buffers that a careful step drops

    def outcome(self, dropped: Set[int]) -> Outcome:
        problem = self.problem
        schedule = on_demand(problem, dropped)
        peak = Lifetimes(dataclasses.replace(problem, pinned=self.lasting - dropped), schedule).peak
        return Outcome(frozenset(dropped), schedule, peak, problem.extra_cost(schedule))

    def cheapest(self, limit: int) -> Outcome:
        """The cheapest outcome found that fits `limit`. If none does, the one with the lowest peak."""
        found = [self.outcome(frozenset())]
        if found[0].peak <= limit:
            return found[0]
        found.append(careful := self.outcome(self.careful))
        aim = limit
        for _ in range(ATTEMPTS if limit > 0 else 1):
            schedule = solver.cheapest(self.problem, aim) if aim > 0 else solver.lowest(self.problem)
            found.append(self.outcome(self._rounded(schedule)))
            if found[-1].peak <= limit or Lifetimes(self.problem, schedule).peak > aim:
                break
            aim -= found[-1].peak - limit + limit // 100
        best = min(found, key=lambda outcome: (max(outcome.peak, limit), outcome.extra_seconds))
        # A floor over the limit may be an estimate. Filling the rest of the step up to it would be real.
        return careful if 0 < limit < best.peak and careful.peak <= best.peak else best

    def _rounded(self, schedule: Schedule) -> set[int]:
        """The results of the operators that `schedule` repeats, less those that it also keeps."""
        problem, lives = self.problem, Lifetimes(self.problem, schedule)
        dropped: set[int] = set()
        for index in {index for index in schedule[problem.boundary :] if index < problem.boundary}:
            gone = [
                lives.buffer[copy] for copy in lives.writes[index] if lives.death[copy] <= problem.boundary
            ]
            dropped.update(problem.ops[index].writes if gone and index in self.inseparable else gone)
        for buffer in sorted(self.overwritten, reverse=True):
            if buffer in dropped:  # a write in place can be repeated only from the start
                dropped.update(self.overwritten[buffer])
        return dropped - self.fixed
