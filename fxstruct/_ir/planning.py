"""Planning: a pure function from the model of a step and a goal to a decision."""

import dataclasses
from typing import NamedTuple

from fxstruct._budget import Parsed
from fxstruct._ir.step import StepModel
from fxstruct._planner import solver
from fxstruct._planner.graph import Lifetimes, RestOfStep, Schedule, StepGraph
from fxstruct._sizes import Dims

# Room for what no graph shows: scalars, generator states, and a GPU allocator's unsplit blocks.
CPU_MARGIN, GPU_MARGIN = 0.002, 0.03
# A fusing compiler allocates a little differently, and a near miss would cost a second compile.
FUSED_HEADROOM = 0.001


class Goal(NamedTuple):
    """What one plan is made for."""

    budget: Parsed | None  # None recomputes the regions and nothing else
    dims: Dims
    rest_of_step: RestOfStep = RestOfStep()
    holds_outputs: bool | None = None  # None: assume that the caller does, if the budget allows
    rest_is_unknown: bool = False  # so also hold little between forward and backward

    @staticmethod
    def cautious(dims: Dims) -> "Goal":
        """For a part of a step whose other parts have not been seen."""
        return Goal("min", dims, holds_outputs=False, rest_is_unknown=True)


class Decision(NamedTuple):
    schedule: Schedule
    dims: Dims  # the goal's, with the model's hidden ones
    holds_outputs: bool  # what the schedule assumes of the caller
    peak: int  # as modelled, with the rest of the step
    extra_seconds: float
    budget: int | None = None  # in bytes
    limit: int | None = None  # the budget less its margin
    fits: bool = True  # if not, the schedule has the lowest peak found


def decide(model: StepModel, goal: Goal, headroom: int = 0) -> Decision:
    """The cheapest schedule found that stays `headroom` bytes under the goal's limit."""
    dims, budget = model.all_dims(goal.dims), goal.budget
    if isinstance(budget, float):
        budget = int(budget * model.baseline(dims).footprint(dims).peak)
    if not isinstance(budget, int):
        holds_outputs = bool(goal.holds_outputs)
        graph = posed(model, goal, holds_outputs)
        schedule = solver.regions_only(graph) if budget is None else _lowest(graph, goal)
        return _decision(graph, schedule, dims, holds_outputs)
    limit = budget - margin(model, budget)
    target = limit - (headroom or int(budget * FUSED_HEADROOM * model.fuses))
    for holds_outputs in (True, False) if goal.holds_outputs is None else (goal.holds_outputs,):
        graph = posed(model, goal, holds_outputs)
        decision = _decision(graph, solver.cheapest(graph, target), dims, holds_outputs)
        if decision.peak <= target:
            break
    return decision._replace(budget=budget, limit=limit, fits=decision.peak <= target)


def _lowest(graph: StepGraph, goal: Goal) -> Schedule:
    schedule = solver.lowest(graph)
    if goal.rest_is_unknown:  # suppose that it needs as much again while this part waits
        waiting = RestOfStep(boundary=Lifetimes(graph, schedule).peak)
        schedule = solver.lowest(dataclasses.replace(graph, rest_of_step=waiting))
    return schedule


def _decision(graph: StepGraph, schedule: Schedule, dims: Dims, holds_outputs: bool) -> Decision:
    peak = Lifetimes(graph, schedule).peak
    return Decision(schedule, dims, holds_outputs, peak, graph.extra_cost(schedule))


def posed(model: StepModel, goal: Goal, holds_outputs: bool) -> StepGraph:
    pinned = model.outputs if holds_outputs else frozenset()
    return dataclasses.replace(model.graph(goal.dims), rest_of_step=goal.rest_of_step, pinned=pinned)


def margin(model: StepModel, budget: int) -> int:
    return int(budget * (CPU_MARGIN if model.device.type == "cpu" else GPU_MARGIN))


def lowest_budget(model: StepModel, peak: int) -> int:
    """A budget that a plan with this peak fits, with its margin."""
    return peak + 2 * margin(model, peak)
