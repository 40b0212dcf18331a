"""The report of one plan: what the step will peak at, why, and at what size."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch

from fxstruct._budget import format_bytes, parse_bytes
from fxstruct._errors import BudgetError, OptionError, near_matches
from fxstruct._planner.actions import MemoryPlan
from fxstruct._planner.graph import StepGraph
from fxstruct._planner.model.cost import machine_of
from fxstruct._planner.report import views
from fxstruct._planner.report.resident import Resident
from fxstruct._planner.report.timeline import Timeline, formula_of, largest_size, timeline_of
from fxstruct._sizes import Dims, Size, evaluator

_FORMULA_MARGIN = 0.06  # for what fakes do not show: 3% on the null CUDA runtime, and 5% on a CPU


class Work(NamedTuple):
    """Modelled seconds of a step without recomputation, and what the plan adds to it."""

    base: float
    extra: float
    recomputed: Mapping[str, int]  # bytes, by module


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What fxstruct will keep and recompute in one forward and backward. Print it for a summary.

    A peak counts activations, temporaries and new gradients, and not parameters or optimizer state.
    """

    timeline: Timeline
    baseline: Timeline  # the same with nothing recomputed
    dims: Dims
    work: Work
    budget_bytes: int | None = None
    planning_seconds: float = 0.0
    measured_peak_bytes: int | None = None
    tiled: tuple[str, ...] = ()  # a line for each chain that runs in tiles
    deferred: tuple[str, ...] = ()  # a line for each size of result that is computed only if it is read
    obstacle: str | None = None  # why the widest tensor is not tiled
    resident: Resident = Resident()  # noqa: RUF009
    input_bytes: Size = 0  # the batch, where `resident` does not count it
    device_type: str = "cpu"
    lowest: "Plan | None" = None  # the same step at the lowest peak that a first step has, for `largest`
    is_profiling: bool = False  # its step had no plan yet
    host_bytes: int = 0  # the host memory that offloaded activations take
    rates: str | None = None  # a GPU's rates that it was made for, and where they came from

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.pop("holds_outputs", False):  # up to format 3, a timeline let go of its outputs all the same
            state |= {name: state[name].holding_outputs() for name in ("timeline", "baseline")}
        vars(self).update(state)

    @property
    def peak_bytes(self) -> int:
        """The most bytes live at once under this plan."""
        return self.timeline.peak(self.dims)

    @property
    def baseline_peak_bytes(self) -> int:
        """The same with nothing recomputed."""
        return self.baseline.peak(self.dims)

    @property
    def total_bytes(self) -> int:
        """`peak_bytes` with the weights, the batch, accumulated gradients and the optimizer's state."""
        return self.resident.total_with(self.peak_bytes) + evaluator(self.dims)(self.input_bytes)

    @property
    def peak_formula(self) -> sympy.Expr:
        """`peak_bytes` in terms of the dynamic dimensions, for this plan at any size."""
        return formula_of(self.timeline, self.dims)

    def largest(self, dim: str, *, within: int | str | None = None, total: int | str | None = None) -> int:
        """The largest size of `dim` that fits, or 0 if none does. Other sizes stay as in the example.

            plan.largest("length", total="24GiB")

        Args:
            dim: The name of a `Dim` that was given to `explain`.
            within: A bound on what a step adds.
            total: A bound on every tensor on the device, in place of `within`. A larger size is planned
                again, so `lowest` answers where it is known, as it does for a plan with no budget.
        """
        if (within is None) == (total is None):
            raise OptionError('largest takes either within=, a budget, or total=, as in total="24GiB".')
        limit = parse_bytes(within) if total is None else self._room_in(parse_bytes(total))
        formula = self.peak_formula
        if self.lowest and (total is not None or self.budget_bytes is None):
            formula = self.lowest.peak_formula / (1 - _FORMULA_MARGIN)
        formula += 0 if total is None else self.input_bytes
        symbol = next((symbol for symbol in self.dims if symbol.name == dim), None)
        if symbol is None or symbol not in formula.free_symbols:
            known = sorted(symbol.name for symbol in formula.free_symbols)
            naming = "Name it in dynamic_shapes= with torch.export.Dim."
            hint = near_matches(str(dim), known) if known else naming
            raise OptionError(f"The peak does not depend on a dimension {dim!r}. {hint}")
        return largest_size(lambda size: evaluator({**self.dims, symbol: size})(formula) <= limit)

    def _room_in(self, total: int) -> int:
        if not self.resident.between_steps:
            raise OptionError("This plan does not know the model's weights. Ask fxstruct.explain for one.")
        return machine_of(torch.device(self.device_type)).limit_of(self.resident.left_of(total))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory over the step, before and after, against the budget. Needs matplotlib."""
        before, after = [(line.memory(self.dims), line.boundary) for line in (self.baseline, self.timeline)]
        views.draw(path, before, after, self.budget_bytes, self._bands())

    def _bands(self) -> dict[str, int]:
        weights, gradients, optimizer, _ = self.resident
        bands = {"weights": weights, "gradients": gradients, "optimizer state": optimizer}
        bands["batch"] = evaluator(self.dims)(self.input_bytes)
        return {name: size for name, size in bands.items() if size}

    def __repr__(self) -> str:
        peak, before = format_bytes(self.peak_bytes), format_bytes(self.baseline_peak_bytes)
        return f"Plan(peak={peak}, baseline={before})"

    def __str__(self) -> str:
        peak, before = format_bytes(self.peak_bytes), format_bytes(self.baseline_peak_bytes)
        figures = {"measured": self.measured_peak_bytes, "budget": self.budget_bytes}
        known = [f", {name} {format_bytes(size)}" for name, size in figures.items() if size is not None]
        profiling = ["This step kept as little as it could. Later ones use the budget, and are faster."]
        pinned = [f"{format_bytes(self.host_bytes)} of pinned host memory"]
        lines = [
            *views.labelled("Profiling", profiling if self.is_profiling else []),
            f"Peak memory  {before} before, {peak} after{''.join(known)}",
            f"Extra time   about {self.work.extra / max(self.work.base, 1e-12):.0%}",
            *views.labelled("Offloaded", pinned if self.host_bytes else []),
            *views.labelled("Rates", [self.rates] if self.rates else []),
            *views.labelled("Tiled", self.tiled),
            *views.labelled("Deferred", self.deferred),
            *views.total_lines(self._bands(), self.peak_bytes, self.resident.update),
            "",
            *views.module_lines(self.timeline, self.dims, self.work.recomputed),
            "",
            *views.peak_lines(self.timeline, self.dims),
        ]
        return "\n".join(lines)


def plan_for(graph: StepGraph, found: MemoryPlan, device: torch.device) -> Plan:
    recomputed: Counter[str] = Counter()
    for index in dict.fromkeys(found.schedule[graph.boundary :]):
        if index < graph.boundary:
            op = graph.ops[index]
            recomputed[op.origin.module] += sum(graph.sizes[buffer] for buffer in op.writes)
    return Plan(
        timeline_of(graph, found),
        timeline_of(graph, MemoryPlan(list(range(len(graph.ops))), 0, 0)),
        {},
        Work(graph.seconds, found.seconds, recomputed),
        device_type=device.type,
        host_bytes=found.host_bytes,
    )


def infeasible(plan: Plan, budget: int, lowest: int) -> BudgetError:
    """The error for a budget below `lowest`, which is one that would do."""
    lines = [
        f"A budget of {format_bytes(budget)} cannot be met. The lowest peak found is {format_bytes(lowest)} "
        f'({lowest} bytes). Raise the budget, use budget="min", or use a smaller batch.',
        *filter(None, [plan.obstacle]),
        *views.peak_lines(plan.timeline, plan.dims),
    ]
    return BudgetError("\n".join(lines), budget, lowest)
