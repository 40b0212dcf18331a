"""Asking the planner about the model of a step. `limit` and the backend both plan through `decide`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxstruct._budget import Parsed
from fxstruct._ir.cost import machine_of
from fxstruct._ir.step import StepModel
from fxstruct._planner import planner
from fxstruct._planner.actions import MemoryPlan
from fxstruct._planner.graph import RestOfStep, TileOption
from fxstruct._sizes import Dims

TileScopes = Mapping[str, Sequence[TileOption]]


class Goal(NamedTuple):
    """What one plan is made for."""

    budget: Parsed | None  # None recomputes the regions and nothing else
    dims: Dims
    rest_of_step: RestOfStep = RestOfStep()
    holds_outputs: bool | None = None  # None: assume that the caller does, if the budget allows
    rest_is_unknown: bool = False  # so also hold little between forward and backward
    host_bytes: int = 0  # the most that may be offloaded

    @staticmethod
    def fallback(dims: Dims) -> "Goal":
        """The minimum-memory goal, for a part of a step whose other parts have not been seen."""
        return Goal("min", dims, holds_outputs=False, rest_is_unknown=True)


class Decision(NamedTuple):
    """A plan, and what it assumes."""

    plan: MemoryPlan
    dims: Dims  # the goal's, with the model's hidden ones
    holds_outputs: bool
    budget: int | None  # in bytes
    fits: bool  # if not, the plan has the lowest peak found


def decide(model: StepModel, goal: Goal, headroom: int = 0, scopes: TileScopes | None = None) -> Decision:
    """The fastest plan found that leaves `headroom` bytes of the goal's budget free. It is pure."""
    dims, budget = model.all_dims(goal.dims), goal.budget
    if isinstance(budget, float):
        budget = int(budget * model.baseline(dims).footprint(dims).peak)
    machine = machine_of(model.device)._replace(host_bytes=goal.host_bytes)
    aim = max(1, budget - headroom) if isinstance(budget, int) else budget
    may_hold = goal.holds_outputs is None and isinstance(aim, int)
    for holds_outputs in (True, False) if may_hold else (bool(goal.holds_outputs),):
        graph = dataclasses.replace(
            model.graph(dims),
            rest_of_step=goal.rest_of_step,
            rest_is_unknown=goal.rest_is_unknown,
            pinned=model.outputs if holds_outputs else frozenset(),
            scopes=scopes or {},
        )
        plan = planner.plan(graph, aim, machine)
        if fits := not isinstance(aim, int) or plan.peak <= machine.limit_of(aim):
            break
    return Decision(plan, dims, holds_outputs, budget if isinstance(budget, int) else None, fits)
