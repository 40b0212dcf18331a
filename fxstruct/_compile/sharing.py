"""Sharing one budget between all the graph calls of a step, and the eager code between them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from fxstruct._budget import Parsed
from fxstruct._compile.graph import Graph
from fxstruct._compile.planning import Goal, margin, posed
from fxstruct._model.sizes import Dims
from fxstruct._model.timeline import Footprint
from fxstruct._search import solver
from fxstruct._search.problem import Lifetimes, RestOfStep
from fxstruct._step.gaps import Gap

SHARES = 6  # halvings in the search for how much the earlier graphs may hold


@dataclasses.dataclass
class Call:
    """One call of a graph within a step."""

    graph: Graph
    dims: Dims
    gradients: int  # of the parameters that no earlier call has used
    holds_outputs: bool = False

    @property
    def key(self) -> tuple[Graph, frozenset[Any]]:
        return self.graph, frozenset(self.dims.items())


def surroundings(calls: Sequence[Call], held: Sequence[int], gaps: Sequence[Gap]) -> list[RestOfStep]:
    """What the rest of the step holds during each call. `gaps` has one more entry than `calls`."""
    found = []
    before, after = 0, sum(call.gradients for call in calls) + sum(gap.gradients for gap in gaps)
    for call, own, gap, next_gap in zip(calls, held, gaps, gaps[1:], strict=False):
        before += gap.held
        after -= call.gradients + gap.gradients
        found.append(RestOfStep(before, before + after + next_gap.peak, before + after))
        before += own
    return found


def step_peak(calls: Sequence[Call], footprints: Sequence[Footprint], gaps: Sequence[Gap]) -> int:
    rest_of_step = surroundings(calls, [footprint.boundary for footprint in footprints], gaps)
    first = gaps[0].peak + sum(call.gradients for call in calls) + sum(gap.gradients for gap in gaps)
    return max(
        first,
        *(a + b for pair in zip(footprints, rest_of_step, strict=True) for a, b in zip(*pair, strict=True)),
    )


def baseline_footprint(call: Call) -> Footprint:
    model = call.graph.model
    problem = model.problem(call.dims)
    return (
        model.timeline(problem, list(range(len(problem.ops))))
        .holding_outputs(call.holds_outputs)
        .footprint(call.dims)
    )


def budget_of(budget: Parsed | None, calls: Sequence[Call], gaps: Sequence[Gap]) -> int:
    """The budget in bytes. A share is of the whole step's peak with nothing recomputed."""
    if isinstance(budget, float):
        return int(budget * step_peak(calls, [baseline_footprint(call) for call in calls], gaps))
    assert isinstance(budget, int)
    return budget


def share(
    calls: Sequence[Call], gaps: Sequence[Gap], lean: Sequence[Footprint], budget: int
) -> dict[Any, Goal] | None:
    """A goal for each distinct call, so that the step fits `budget`. None if only the leanest plans may.

    Every graph but the last may hold the same share of what it would hold with no recomputation.
    A larger share saves their time and leaves the last less room, so several are tried.
    """
    baseline = functools.cache(
        lambda key: baseline_footprint(next(c for c in calls if c.key == key)).boundary
    )
    best, low, high = None, 0.0, 1.0
    for attempt in range(SHARES if len(calls) > 1 else 1):
        fraction = (low + high) / 2 if attempt else 1.0
        held = [
            int(least.boundary + fraction * max(0, baseline(c.key) - least.boundary))
            for c, least in zip(calls, lean, strict=True)
        ]
        goals = _goals(calls, gaps, held, budget)
        # The compiler has shown what the leanest plans take, and the model may promise less.
        room = zip(lean, surroundings(calls, held, gaps), strict=True)
        possible = all(own.backward + rest_of_step.backward <= budget for own, rest_of_step in room)
        cost = _cost(calls, goals, budget) if possible else math.inf
        if cost < (best[0] if best else math.inf):
            best, low = (cost, goals), fraction
        else:
            high = fraction
        if cost == 0:
            break
    return best[1] if best else None


def _goals(calls: Sequence[Call], gaps: Sequence[Gap], held: Sequence[int], budget: int) -> dict[Any, Goal]:
    goals: dict[Any, Goal] = {}
    for index, (call, rest_of_step) in enumerate(zip(calls, surroundings(calls, held, gaps), strict=True)):
        if index < len(calls) - 1:  # later calls count on it holding no more than its share
            room = budget - 2 * margin(call.graph.model, budget)
            rest_of_step = rest_of_step._replace(boundary=max(rest_of_step.boundary, room - held[index]))
        earlier = goals.get(call.key, Goal(budget, call.dims, rest_of_step, False))
        strictest = RestOfStep(*map(max, rest_of_step, earlier.rest_of_step))
        goals[call.key] = Goal(budget, call.dims, strictest, earlier.holds_outputs or call.holds_outputs)
    return goals


def _cost(calls: Sequence[Call], goals: dict[Any, Goal], budget: int) -> float:
    total = 0.0
    for key, goal in goals.items():
        model = key[0].model
        problem, limit = (
            posed(model, goal.dims, goal.rest_of_step, bool(goal.holds_outputs)),
            budget - margin(model, budget),
        )
        schedule = solver.cheapest(problem, limit)
        if Lifetimes(problem, schedule).peak > limit:
            return math.inf
        total += problem.extra_cost(schedule) * sum(call.key == key for call in calls)
    return total
