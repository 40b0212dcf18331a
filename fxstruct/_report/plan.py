"""The report of one plan: what the step will peak at, why, and at what size."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from fxstruct._budget import format_bytes, parse_bytes
from fxstruct._errors import BudgetError, OptionError, near_matches
from fxstruct._model.origin import module_path
from fxstruct._model.sizes import Dims, evaluator
from fxstruct._model.step import StepModel
from fxstruct._model.timeline import Allocation, Timeline, Use, nested
from fxstruct._report.plot import draw
from fxstruct._search.problem import Problem, Schedule

ROWS = 8
LARGEST_DIM = 2**31
FLOOR_SHARE = 0.5


class Work(NamedTuple):
    """Modelled seconds of a step without recomputation, and what the plan adds to it."""

    base: float
    extra: float
    recomputed: Mapping[str, int]  # bytes, by module

    @staticmethod
    def of(model: StepModel, problem: Problem, schedule: Schedule) -> "Work":
        recomputed: Counter[str] = Counter()
        for index in dict.fromkeys(schedule[problem.boundary :]):
            if index < problem.boundary and (kernel := model.kernels[index]):
                recomputed[module_path(kernel.root)] += sum(
                    problem.sizes[b] for b in problem.ops[index].writes
                )
        return Work(sum(op.cost for op in problem.ops), problem.extra_cost(schedule), recomputed)


class Plan:
    """What fxstruct will keep and recompute in one forward and backward. Print it for a summary.

    Sizes count activations, temporaries and new gradients, and not parameters or optimizer state.
    """

    def __init__(
        self, timeline: Timeline, baseline: Timeline, dims: Dims, work: Work, budget: int | None
    ) -> None:
        self._timeline, self._baseline, self._dims, self._work = timeline, baseline, dims, work
        self._holds_outputs = False
        self.budget_bytes = budget
        self.planning_seconds = 0.0

    @property
    def _after(self) -> Timeline:
        return self._timeline.holding_outputs(self._holds_outputs)

    @property
    def _before(self) -> Timeline:
        return self._baseline.holding_outputs(self._holds_outputs)

    @property
    def peak_bytes(self) -> int:
        """The most bytes live at once under this plan."""
        return self._after.footprint(self._dims).peak

    @property
    def baseline_peak_bytes(self) -> int:
        """The same with nothing recomputed."""
        return self._before.footprint(self._dims).peak

    @property
    def peak_formula(self) -> sympy.Expr:
        """`peak_bytes` in terms of the dynamic dimensions, for this plan at any size."""
        timeline = self._after
        # The step at which memory peaks moves as sizes change, so several sizes each offer one.
        scales = itertools.product((0, 1, 4, 32, 4096), repeat=min(len(self._dims), 3))
        probes = [
            {symbol: max(1, size * scale[min(i, 2)]) for i, (symbol, size) in enumerate(self._dims.items())}
            for scale in scales
        ]
        peaks = [(dims, timeline.footprint(dims).peak) for dims in (self._dims, *probes)]
        terms: list[sympy.Expr] = []
        for dims, peak in peaks:
            if all(evaluator(dims)(term) < 0.99 * peak for term in terms):
                terms.append(timeline.formula_at_peak(dims))
        named = [sympy.expand(_in_plain_sympy(term)) for term in terms]
        return sympy.Max(*named, evaluate=False) if len(named) > 1 else named[0]

    def largest(self, dim: str, *, within: int | str) -> int:
        """The largest size of `dim` at which this plan peaks within `within`, or 0 if none does.

        Other dynamic dimensions stay at the sizes of the example.
        """
        limit, formula = parse_bytes(within), self.peak_formula
        sizes = dict(self._dims)
        symbol = next((symbol for symbol in sizes if symbol.name == dim), None)
        if symbol is None or symbol not in formula.free_symbols:
            known = sorted(symbol.name for symbol in formula.free_symbols)
            hint = (
                near_matches(str(dim), known)
                if known
                else "Name it in dynamic_shapes= with torch.export.Dim."
            )
            raise OptionError(f"The peak does not depend on a dimension {dim!r}. {hint}")
        low, high = 0, LARGEST_DIM
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if evaluator(sizes | {symbol: middle})(formula) <= limit else (low, middle - 1)
            )
        return low

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw memory over the step, before and after, against the budget. Needs matplotlib."""
        before, after = [(line.memory(self._dims), line.boundary) for line in (self._before, self._after)]
        draw(path, before, after, self.budget_bytes)

    def __repr__(self) -> str:
        return (
            f"Plan(peak={format_bytes(self.peak_bytes)}, baseline={format_bytes(self.baseline_peak_bytes)})"
        )

    def __str__(self) -> str:
        peak, before = self.peak_bytes, self.baseline_peak_bytes
        budget = "" if self.budget_bytes is None else f", budget {format_bytes(self.budget_bytes)}"
        lines = [
            f"Peak memory  {format_bytes(before)} before, {format_bytes(peak)} after{budget}",
            f"Extra time   about {self._work.extra / max(self._work.base, 1e-12):.0%}",
            "",
            *_table([("module", "kept", "recomputed"), *self._by_module()], "<>>"),
            "",
            *self._peak_lines(),
        ]
        return "\n".join(lines)

    def _by_module(self) -> list[tuple[str, ...]]:
        evaluate, timeline = evaluator(self._dims), self._after
        kept: Counter[str] = Counter()
        recomputed: Counter[str] = Counter()
        for allocation in timeline.allocations:
            if allocation.start <= timeline.boundary <= allocation.end:
                kept[_group(allocation.origin.module)] += evaluate(allocation.size)
        for module, size in self._work.recomputed.items():
            recomputed[_group(module)] += size
        names = [name for name, _ in (kept + recomputed).most_common()]
        groups = [(name or "(top level)", [name]) for name in names[:ROWS]]
        groups += [("(others)", names[ROWS:])] if names[ROWS:] else []
        return [
            (label, *(format_bytes(sum(sizes[name] for name in members)) for sizes in (kept, recomputed)))
            for label, members in groups
        ]

    def _peak_lines(self) -> list[str]:
        evaluate, live = evaluator(self._dims), self._after.at_peak(self._dims)
        alike = Counter(
            (evaluate(a.size), a.use, a.origin._replace(module=_group(a.origin.module)))
            for a in live
            if a.use is not Use.GRADIENT
        )
        rows = [
            (
                size * count,
                f"{count} x {format_bytes(size)}",
                f"{use.value}: {origin.what}",
                origin.module,
                origin.source,
            )
            for (size, use, origin), count in alike.items()
        ]
        if gradients := sum(evaluate(a.size) for a in live if a.use is Use.GRADIENT):
            rows.append((gradients, format_bytes(gradients), "gradients", "", ""))
        largest = [row[1:] for row in sorted(rows, reverse=True)[:ROWS]]
        return [
            *_table([("at the peak", "tensor", "module", "source"), *largest], "><<<"),
            *self._floor(live),
        ]

    def _floor(self, live: list[Allocation]) -> list[str]:
        """Say so if one tensor and its gradients make up most of the peak."""
        evaluate = evaluator(self._dims)
        size = max((evaluate(a.size) for a in live if a.use is not Use.GRADIENT), default=0)
        forward = [
            a for a in self._after.allocations if a.start <= self._after.boundary and evaluate(a.size) == size
        ]
        copies = sum(evaluate(a.size) == size for a in live if a.use is not Use.GRADIENT)
        if (
            not 0 < len({a.origin.module for a in forward}) <= 2
            or copies > 5
            or copies * size < FLOOR_SHARE * self.peak_bytes
        ):
            return []
        origin = min(forward, key=lambda allocation: allocation.start).origin
        return [
            "",
            f"One tensor sets the floor: the {format_bytes(size)} result of {origin.module or origin.what} "
            f"({origin.source}), with its gradient, is {copies * size / self.peak_bytes:.0%} of the peak. "
            "No recomputation can shrink it. Compute it in chunks, or use a smaller batch.",
        ]

    # For the rest of fxstruct

    def _adopt(self, timeline: Timeline) -> None:
        self._timeline = timeline

    def _lowest_peak(self) -> int:
        """The peak for a caller that holds nothing but the loss."""
        return self._timeline.footprint(self._dims).peak

    def _at(self, dims: Dims) -> "Plan":
        return Plan(self._timeline, self._baseline, dims, self._work, self.budget_bytes)

    def _note_caller(self, holds_outputs: bool) -> None:
        self._holds_outputs = holds_outputs


def combined(
    parts: Sequence[tuple[Plan, Dims, Mapping[sympy.Symbol, sympy.Expr]]], budget: int | None
) -> Plan:
    """The plan of a step from those of its graph calls, each with its sizes and the user's names for them."""
    dims: dict[sympy.Symbol, int] = {}
    renamings = []
    for _, sizes, names in parts:
        renamings.append({symbol: names.get(symbol, sympy.Integer(size)) for symbol, size in sizes.items()})
        for symbol, name in names.items():
            (root,) = name.free_symbols if len(name.free_symbols) == 1 else (None,)
            if root is not None and root not in dims:
                dims[root] = int(max(sympy.solve(name - sizes[symbol], root)))
    plans = [plan for plan, _, _ in parts]
    after = nested([plan._timeline.renamed(names) for plan, names in zip(plans, renamings, strict=True)])
    before = nested([plan._baseline.renamed(names) for plan, names in zip(plans, renamings, strict=True)])
    recomputed = sum((Counter(plan._work.recomputed) for plan in plans), Counter[str]())
    work = Work(sum(plan._work.base for plan in plans), sum(plan._work.extra for plan in plans), recomputed)
    whole = Plan(after, before, dims, work, budget)
    whole._note_caller(plans[-1]._holds_outputs)
    whole.planning_seconds = sum(plan.planning_seconds for plan in set(plans))
    return whole


def infeasible(plan: Plan, budget: int, lowest: int) -> BudgetError:
    lines = [
        f"A budget of {format_bytes(budget)} cannot be met. The lowest peak found is {format_bytes(lowest)} "
        f'({lowest} bytes). Raise the budget, use budget="min", or use a smaller batch.',
        *plan._peak_lines(),
    ]
    return BudgetError("\n".join(lines), budget, lowest)


def _group(module: str) -> str:
    """Like blocks share a row."""
    return re.sub(r"\b\d+\b", "*", module)


def _table(rows: list[tuple[str, ...]], alignment: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def _in_plain_sympy(expression: Any) -> Any:
    """Replace torch's own sympy functions, so that the formula can be solved and lambdified."""
    if not expression.args:
        return expression
    args = [_in_plain_sympy(arg) for arg in expression.args]
    name = type(expression).__name__
    if name in ("FloorDiv", "CleanDiv"):
        return sympy.floor(args[0] / args[1])
    known = {"Max": sympy.Max, "Min": sympy.Min, "Mod": sympy.Mod, "PythonMod": sympy.Mod}
    return known.get(name, expression.func)(*args)
