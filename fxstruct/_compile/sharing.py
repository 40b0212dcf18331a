"""Sharing one budget between all the graph calls of a step, and the eager code between them.

The backend and `explain` both plan through `first_goal` and `plan_step`.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import sympy

from fxstruct._budget import Parsed
from fxstruct._compile.lowering import Variant
from fxstruct._compile.variants import Variants
from fxstruct._config import SHARING_ROUNDS
from fxstruct._ir.cost import machine_of
from fxstruct._ir.planning import Goal
from fxstruct._ir.timeline import Footprint
from fxstruct._planner.graph import RestOfStep
from fxstruct._sizes import Dims

CallSize = frozenset[tuple[sympy.Symbol, int]]
CallKey = tuple[Variants, CallSize]  # calls with one key run one variant


@dataclasses.dataclass
class GraphCall:
    """One call of a graph within a step."""

    variants: Variants
    dims: Dims
    gradients: int  # of the parameters that no earlier call has used
    holds_outputs: bool = False
    # As measured: what was in use beside this graph, less what the earlier graphs held.
    surroundings: RestOfStep | None = None

    @property
    def size(self) -> CallSize:
        return frozenset(self.dims.items())

    @property
    def key(self) -> CallKey:
        return self.variants, self.size


def first_goal(budget: Parsed | None, dims: Dims, is_whole_step: bool) -> Goal:
    """The goal for a call in a step that has not been seen to its end."""
    if budget is not None and not is_whole_step:
        return Goal.fallback(dims)
    return Goal(budget, dims, holds_outputs=False if budget == "min" else None)


def plan_step(calls: Sequence[GraphCall], budget: int) -> dict[CallKey, Variant]:
    """A variant for each distinct call, so that the step fits `budget`, or else peaks as low as it can."""

    def peak_with(chosen: Mapping[CallKey, Variant]) -> int:
        footprints = [chosen[call.key].footprint(call.dims, call.holds_outputs) for call in calls]
        return step_peak(calls, footprints)

    chosen = {call.key: call.variants.for_goal(Goal.fallback(call.dims)) for call in calls}
    lowest = [chosen[call.key].footprint(call.dims, False) for call in calls]
    for key, goal in _share(calls, lowest, budget).items():
        shared = chosen | {key: key[0].for_goal(goal)}
        if peak_with(shared) <= max(budget, peak_with(chosen)):
            chosen = shared
    if len(calls) == 1 and peak_with(chosen) > budget:
        chosen = min(({calls[0].key: variant} for variant in calls[0].variants.compiled), key=peak_with)
    return chosen


def step_peak(calls: Sequence[GraphCall], footprints: Sequence[Footprint]) -> int:
    rests = _rests_of_step(calls, [footprint.boundary for footprint in footprints])
    phases = (
        own + rest for pair in zip(footprints, rests, strict=True) for own, rest in zip(*pair, strict=True)
    )
    return max(phases)


def baseline_peak(calls: Sequence[GraphCall]) -> int:
    """The step's peak with nothing recomputed."""
    return step_peak(calls, [_baseline_footprint(call) for call in calls])


def _rests_of_step(calls: Sequence[GraphCall], held: Sequence[int]) -> list[RestOfStep]:
    """What the rest of the step holds during each call."""
    found = []
    before, later_gradients = 0, sum(call.gradients for call in calls)
    for call, own in zip(calls, held, strict=True):
        later_gradients -= call.gradients
        around = call.surroundings or RestOfStep(0, later_gradients, later_gradients)
        found.append(RestOfStep(*(before + size for size in around)))
        before += own
    return found


def _baseline_footprint(call: GraphCall) -> Footprint:
    model = call.variants.model
    dims = model.all_dims(call.dims)
    return model.baseline(dims).holding_outputs(call.holds_outputs).footprint(dims)


def _share(calls: Sequence[GraphCall], lowest: Sequence[Footprint], budget: int) -> dict[CallKey, Goal]:
    """A goal for each distinct call, so that the step fits `budget`. Empty if only the fallbacks may.

    Every graph but the last may hold the same share of what it would hold with no recomputation.
    A larger share saves their time and leaves the last less room, so several are tried.
    """
    distinct = {call.key: call for call in reversed(calls)}
    most = {key: _baseline_footprint(call).boundary for key, call in distinct.items()}
    best: dict[CallKey, Goal] = {}
    best_cost, low, high = math.inf, 0.0, 1.0
    for attempt in range(SHARING_ROUNDS if len(calls) > 1 else 1):
        fraction = (low + high) / 2 if attempt else 1.0
        held = [
            int(least.boundary + fraction * max(0, most[call.key] - least.boundary))
            for call, least in zip(calls, lowest, strict=True)
        ]
        goals = _goals(calls, held, budget)
        # The compiler has shown what the fallbacks take, and the model may promise less.
        room = zip(lowest, _rests_of_step(calls, held), strict=True)
        possible = all(own.backward + rest.backward <= budget for own, rest in room)
        cost = _cost(calls, goals) if possible else math.inf
        if cost < best_cost:
            best, best_cost, low = goals, cost, fraction
        else:
            high = fraction
        if cost == 0:
            break
    return best


def _goals(calls: Sequence[GraphCall], held: Sequence[int], budget: int) -> dict[CallKey, Goal]:
    goals: dict[CallKey, Goal] = {}
    for index, (call, rest) in enumerate(zip(calls, _rests_of_step(calls, held), strict=True)):
        if index < len(calls) - 1:  # later calls count on it holding no more than its share
            room = machine_of(call.variants.model.device).limit_of(budget)
            rest = rest._replace(boundary=max(rest.boundary, room - held[index]))
        earlier = goals.get(call.key, Goal(budget, call.dims, rest, False))
        strictest = RestOfStep(*map(max, rest, earlier.rest_of_step))
        goals[call.key] = Goal(budget, call.dims, strictest, earlier.holds_outputs or call.holds_outputs)
    return goals


def _cost(calls: Sequence[GraphCall], goals: Mapping[CallKey, Goal]) -> float:
    total = 0.0
    for key, goal in goals.items():
        decision = key[0].decision_for(goal)
        if not decision.fits:
            return math.inf
        total += decision.plan.seconds * sum(call.key == key for call in calls)
    return total
