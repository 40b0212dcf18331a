"""From a goal and a joint graph to a plan, and to the two graphs that carry it out."""

import contextlib
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxstruct._budget import Parsed
from fxstruct._model.sizes import Dims
from fxstruct._model.step import StepModel
from fxstruct._model.timeline import Timeline
from fxstruct._report.plan import Plan, Work
from fxstruct._search import solver
from fxstruct._search.problem import Lifetimes, Problem, RestOfStep, Schedule
from fxstruct.passes._partition import partition

# Room for what no graph shows: scalars, generator states, and a GPU allocator's unsplit blocks.
CPU_MARGIN, GPU_MARGIN = 0.002, 0.03

ReadJoint = Callable[[fx.GraphModule, int, Sequence[int], Dims], tuple[StepModel, Dims]]


class Goal(NamedTuple):
    """What one variant is planned for."""

    budget: Parsed | None
    dims: Dims
    rest_of_step: RestOfStep = RestOfStep()
    holds_outputs: bool | None = None  # None: assume that the caller does, if the budget allows
    lean: bool = False  # the rest of the step is unknown, so also hold little between the phases

    @staticmethod
    def leanest(dims: Dims) -> "Goal":
        return Goal("min", dims, holds_outputs=False, lean=True)


def margin(model: StepModel, budget: int) -> int:
    return int(budget * (CPU_MARGIN if model.device.type == "cpu" else GPU_MARGIN))


def lowest_budget(model: StepModel, peak: int) -> int:
    """A budget that a plan with this peak fits, with its margin."""
    return peak + 2 * margin(model, peak)


def posed(model: StepModel, dims: Dims, rest_of_step: RestOfStep, holds_outputs: bool) -> Problem:
    pinned = model.output_numbers() if holds_outputs else frozenset()
    return dataclasses.replace(model.problem(dims), rest_of_step=rest_of_step, pinned=pinned)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The search makes many short-lived lists, and each full collection would walk every traced node."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Attempt:
    """Plans the joint graph that one compile hands over."""

    def __init__(self, read_joint: ReadJoint, goal: Goal, shave: int) -> None:
        self.read_joint, self.goal, self.shave = read_joint, goal, shave
        self.dims = goal.dims
        self.holds_outputs = bool(goal.holds_outputs)
        self.limit: int | None = None
        self.modelled_peak = 0
        self.is_lowest = False
        self.outcome: tuple[Plan, Timeline] | None = None

    @_without_collection()
    def partition(
        self,
        module: fx.GraphModule,
        inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Any = None,
        **_: Any,
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        start = time.perf_counter()
        model, self.dims = self.read_joint(
            module, num_fwd_outputs, static_lifetime_input_indices or (), self.dims
        )
        problem = model.problem(self.dims)
        baseline = model.timeline(problem, list(range(len(problem.ops))))
        budget = self.goal.budget
        if isinstance(budget, float):
            budget = int(budget * baseline.footprint(self.dims).peak)
        schedule = self._search(model, budget)
        timeline = model.timeline(problem, schedule)
        work = Work.of(model, problem, schedule)
        plan = Plan(timeline, baseline, self.dims, work, budget if isinstance(budget, int) else None)
        plan.planning_seconds = time.perf_counter() - start
        self.outcome = plan, timeline
        return partition(model, schedule)

    def _search(self, model: StepModel, budget: int | str | None) -> Schedule:
        goal = self.goal
        if budget is None:
            return solver.regions_only(model.problem(self.dims))
        if not isinstance(budget, int):
            problem = posed(model, self.dims, goal.rest_of_step, self.holds_outputs)
            schedule = solver.lowest(problem)
            if goal.lean:
                waiting = RestOfStep(boundary=Lifetimes(problem, schedule).peak)
                schedule = solver.lowest(dataclasses.replace(problem, rest_of_step=waiting))
            return schedule
        self.limit = budget - margin(model, budget)
        self.shave = (
            self.shave or budget // 1000 * model.joint.fuses
        )  # a near miss would cost a second compile
        for holds_outputs in (True, False) if goal.holds_outputs is None else (goal.holds_outputs,):
            self.holds_outputs = holds_outputs
            problem = posed(model, self.dims, goal.rest_of_step, self.holds_outputs)
            schedule = solver.cheapest(problem, self.limit - self.shave)
            self.modelled_peak = Lifetimes(problem, schedule).peak
            self.is_lowest = self.modelled_peak > self.limit - self.shave
            if not self.is_lowest:
                break
        return schedule
