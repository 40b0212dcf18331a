"""The report of one plan: what the step will peak at, why, and at what size."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import sympy
import torch

from fxstruct._budget import format_bytes, parse_bytes
from fxstruct._errors import BudgetError, OptionError, near_matches
from fxstruct._ir.cost import machine_of
from fxstruct._ir.planning import Decision
from fxstruct._ir.resident import Resident
from fxstruct._ir.step import StepModel
from fxstruct._ir.timeline import Timeline, nested
from fxstruct._report import text
from fxstruct._report.formula import formula_of, largest_size
from fxstruct._report.plot import draw
from fxstruct._sizes import Dims, Size, evaluator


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

    timeline: Timeline  # for a caller that keeps only the loss
    baseline: Timeline  # the same with nothing recomputed
    dims: Dims
    work: Work
    budget_bytes: int | None = None
    planning_seconds: float = 0.0
    holds_outputs: bool = False  # the caller keeps every output until backward has ended
    measured_peak_bytes: int | None = None
    tiled: tuple[str, ...] = ()  # a line for each chain that runs in tiles
    deferred: tuple[str, ...] = ()  # a line for each output that is computed only if it is read
    obstacle: str | None = None  # why the widest tensor is not tiled
    resident: Resident = Resident()  # noqa: RUF009
    input_bytes: Size = 0  # the batch, where `resident` does not count it
    device_type: str = "cpu"
    lowest: "Plan | None" = None  # the same step at the lowest peak, for `largest`
    is_profiling: bool = False  # its step had no plan yet
    host_bytes: int = 0  # the host memory that offloaded activations take
    search: Callable[[str, int, bool], int] | None = None  # `largest` for `limit`, by whether that is a total

    @property
    def _after(self) -> Timeline:
        return self.timeline.holding_outputs(self.holds_outputs)

    @property
    def _before(self) -> Timeline:
        return self.baseline.holding_outputs(self.holds_outputs)

    @property
    def peak_bytes(self) -> int:
        """The most bytes live at once under this plan."""
        return self._after.footprint(self.dims).peak

    @property
    def baseline_peak_bytes(self) -> int:
        """The same with nothing recomputed."""
        return self._before.footprint(self.dims).peak

    @property
    def total_bytes(self) -> int:
        """`peak_bytes` with the weights, the batch, accumulated gradients and the optimizer's state."""
        return self.resident.total_with(self.peak_bytes) + evaluator(self.dims)(self.input_bytes)

    @property
    def peak_formula(self) -> sympy.Expr:
        """`peak_bytes` in terms of the dynamic dimensions, for this plan at any size."""
        return formula_of(self._after, self.dims)

    def largest(self, dim: str, *, within: int | str | None = None, total: int | str | None = None) -> int:
        """The largest size of `dim` that fits, or 0 if none does. Other sizes stay as in the example.

        `within` bounds this plan's peak. `total` bounds every tensor on the device, and is answered by the
        plan with the lowest peak where that is known, as the backend plans again for a larger size. After
        `explain(offload=)`, both answer for `limit`, whose first step must fit too.
        """
        if self.search and (within is None) != (total is None):
            return self.search(dim, parse_bytes(total if within is None else within), within is None)
        if within is not None and total is None:
            limit, formula = parse_bytes(within), self.peak_formula
        elif total is not None and within is None:
            limit, formula = self._room_in(parse_bytes(total)), (self.lowest or self).peak_formula
            formula += self.input_bytes
        else:
            raise OptionError('largest takes either within=, a budget, or total=, as in total="24GiB".')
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
        before, after = [(line.memory(self.dims), line.boundary) for line in (self._before, self._after)]
        draw(path, before, after, self.budget_bytes, self._bands())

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
        known = "".join(
            f", {name} {format_bytes(size)}" for name, size in figures.items() if size is not None
        )
        profiling = ["This step kept as little as it could. Later ones use the budget, and are faster."]
        lines = [
            *text.labelled("Profiling", profiling if self.is_profiling else []),
            f"Peak memory  {before} before, {peak} after{known}",
            f"Extra time   about {self.work.extra / max(self.work.base, 1e-12):.0%}",
            *text.labelled(
                "Offloaded",
                [f"{format_bytes(self.host_bytes)} of pinned host memory"] if self.host_bytes else [],
            ),
            *text.labelled("Tiled", self.tiled),
            *text.labelled("Deferred", self.deferred),
            *text.total_lines(self._bands(), self.peak_bytes, self.resident.update),
            "",
            *text.module_lines(self._after, self.dims, self.work.recomputed),
            "",
            *text.peak_lines(self._after, self.dims),
        ]
        return "\n".join(lines)


def plan_for(model: StepModel, decision: Decision) -> Plan:
    schedule, dims = decision.plan.schedule, decision.dims
    graph = model.graph(dims)
    recomputed: Counter[str] = Counter()
    for index in dict.fromkeys(schedule[model.boundary :]):
        if index < model.boundary:
            op = model.ops[index]
            recomputed[op.origin.module] += sum(graph.sizes[buffer] for buffer in op.writes)
    work = Work(sum(op.cost for op in graph.ops), decision.plan.seconds, recomputed)
    return Plan(
        model.timeline(dims, decision.plan),
        model.baseline(dims),
        dims,
        work,
        decision.budget,
        device_type=model.device.type,
        host_bytes=decision.plan.host_bytes,
    )


def combined(
    parts: Sequence[tuple[Plan, Dims, Mapping[sympy.Symbol, sympy.Expr]]], budget: int | None
) -> Plan:
    """The plan of a step from those of its graph calls, each with its sizes and the user's names for them."""
    dims: dict[sympy.Symbol, int] = {}
    renamings = []
    for plan, sizes, names in parts:
        known = {**plan.dims, **sizes}
        renamings.append({symbol: names.get(symbol, sympy.Integer(size)) for symbol, size in known.items()})
        for symbol, name in names.items():
            (root,) = name.free_symbols if len(name.free_symbols) == 1 else (None,)
            if root is not None and root not in dims:
                dims[root] = int(max(sympy.solve(name - sizes[symbol], root)))
    plans = [plan for plan, _, _ in parts]
    recomputed = sum((Counter(plan.work.recomputed) for plan in plans), Counter[str]())
    return Plan(
        nested([plan.timeline.renamed(names) for plan, names in zip(plans, renamings, strict=True)]),
        nested([plan.baseline.renamed(names) for plan, names in zip(plans, renamings, strict=True)]),
        dims,
        Work(sum(plan.work.base for plan in plans), sum(plan.work.extra for plan in plans), recomputed),
        budget,
        planning_seconds=sum(plan.planning_seconds for plan in set(plans)),
        device_type=plans[-1].device_type,
        holds_outputs=plans[-1].holds_outputs,
        tiled=tuple(dict.fromkeys(line for plan in plans for line in plan.tiled)),
        deferred=tuple(dict.fromkeys(line for plan in plans for line in plan.deferred)),
        obstacle=max(plans, key=lambda plan: plan.peak_bytes).obstacle,
    )


def infeasible(plan: Plan, budget: int, peak: int, device: torch.device) -> BudgetError:
    """The error for a budget below `peak`. It names a budget that would do."""
    lowest = machine_of(device).budget_for(peak)
    lines = [
        f"A budget of {format_bytes(budget)} cannot be met. The lowest peak found is {format_bytes(lowest)} "
        f'({lowest} bytes). Raise the budget, use budget="min", or use a smaller batch.',
        *filter(None, [plan.obstacle]),
        *text.peak_lines(plan.timeline.holding_outputs(plan.holds_outputs), plan.dims),
    ]
    return BudgetError("\n".join(lines), budget, lowest)
