"""The choice of variants: which compiles one Dynamo graph needs, and which of them serves a goal."""

import dataclasses
import functools
from collections.abc import Hashable

import sympy

from fxstruct._compile.cache import decided
from fxstruct._compile.candidates import Tiling
from fxstruct._compile.choosing import Chooser
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Compiler, PlanningResult, Run, Variant, lower
from fxstruct._config import COMPILE_ATTEMPTS, OVERRUN_HEADROOM, UNKNOWN_SIZE
from fxstruct._errors import logger
from fxstruct._ir.cost import machine_of
from fxstruct._ir.planning import Decision, Goal
from fxstruct._ir.step import StepModel
from fxstruct._report.plan import Plan


class Variants:
    """The variants of one graph, oldest first. Their plans are also listed in `plans`, the backend's."""

    def __init__(
        self, graph: DynamoGraph, compiler: Compiler, plans: list[Plan], tiling: Tiling | None = None
    ) -> None:
        self.graph, self.compiler, self._plans = graph, compiler, plans
        self._tiling = tiling or Tiling()
        self._chooser = Chooser(graph, compiler, self._tiling)
        self._plain: StepModel | None = None
        self.compiled: list[Variant] = []
        self.latest: dict[Hashable, Variant] = {}  # that ran, by the sizes of its call
        self.warned: set[Hashable] = set()
        self.baseline_peak = functools.cache(self._baseline_peak)

    def _baseline_peak(self, size: frozenset[tuple[sympy.Symbol, int]]) -> int:
        first = self.compiled[0]
        return max(1, first.plan.baseline.footprint(first.model.all_dims(dict(size))).peak)

    @property
    def model(self) -> StepModel:
        """The model of the graph as it was written, with nothing tiled."""
        return self._plain or self.compiled[-1].model

    def decision_for(self, goal: Goal) -> Decision:
        """What `fit` would decide, without compiling. Its extra seconds include those of tiling."""
        if (choice := self._chooser.choose(goal)) is None:
            return decided(self.model, goal)
        seconds = max(0.0, choice.step_seconds - self._plain_seconds(goal))
        return choice.decision._replace(plan=dataclasses.replace(choice.decision.plan, seconds=seconds))

    def _plain_seconds(self, goal: Goal) -> float:
        plain = self._chooser.model_of(None, goal.dims)
        assert plain is not None
        return sum(op.cost for op in plain.graph(goal.dims).ops)

    def for_goal(self, goal: Goal) -> Variant:
        """The variant for `goal`, compiled if no earlier one will do. The lowest peak serves every size."""
        for variant in self.compiled:
            own = variant.goal
            if own == (goal._replace(dims=own.dims) if goal.budget == "min" else goal):
                return variant
        compiled = self.fit(goal)
        assert isinstance(compiled, Variant)
        return compiled

    def fit(self, goal: Goal) -> Variant | Run:
        """Compile for `goal`. If the compiler allocates more than the model said, aim lower and retry."""
        tried: list[Variant] = []
        headroom = 0
        for _ in range(COMPILE_ATTEMPTS):
            variant = self._lower(goal, headroom)
            if not isinstance(variant, Variant):  # it needs no backward
                return variant
            tried.append(variant)
            decision = variant.decision
            peak = variant.peak(goal.dims, decision.holds_outputs, goal.rest_of_step)
            logger.debug("modelled peak %d, scheduled peak %d", decision.plan.peak, peak)
            if decision.budget is None or peak <= machine_of(variant.model.device).limit_of(decision.budget):
                return self._add(variant)
            if not decision.fits:
                break
            headroom = max(peak - decision.plan.peak, 2 * headroom) + int(OVERRUN_HEADROOM * decision.budget)
        return self._add(min(tried, key=lambda variant: variant.peak(goal.dims, False, goal.rest_of_step)))

    def _lower(self, goal: Goal, headroom: int) -> Variant | Run:
        graph, compiler = self.graph, self.compiler
        if (choice := self._chooser.choose(goal, headroom)) is None:
            return lower(graph, graph.module, compiler, goal, headroom)
        self._plain = plain = self._chooser.model_of(None, goal.dims)
        studied, form = PlanningResult(choice.model, choice.decision, choice.seconds), choice.form
        if form is None or plain is None:
            return lower(graph, graph.module, compiler, goal, headroom, studied)
        budget = choice.decision.budget or self._tiling.budget
        module, wrap = form.build(choice.tiles, compiler.fuses, budget)
        in_bytes = goal._replace(budget=choice.decision.budget or goal.budget)
        variant = lower(graph, module, compiler, in_bytes, headroom, studied)
        assert isinstance(variant, Variant)
        plan, dims = variant.plan, plain.all_dims(variant.plan.dims)
        base = self._plain_seconds(goal)
        variant.run, variant.goal = wrap(variant.run), goal
        variant.plan = dataclasses.replace(
            plan,
            baseline=plain.baseline(dims),
            work=plan.work._replace(base=base, extra=max(0.0, plan.work.base + plan.work.extra - base)),
            tiled=form.tiled_lines(choice.tiles, choice.model, dims),
            deferred=form.deferred_lines(),
        )
        return variant

    def _add(self, variant: Variant) -> Variant:
        if variant.goal.budget == "min" or not variant.decision.fits:
            variant.plan = dataclasses.replace(variant.plan, obstacle=self._chooser.obstacle(variant.goal))
        self.compiled.append(variant)
        self._plans.append(variant.plan)
        logger.info("planned a graph in %.1f s:\n%s", variant.plan.planning_seconds, variant.plan)
        return variant

    def revise(self, variant: Variant, **facts: object) -> None:
        """Replace the variant's plan by one with these fields, here and in the backend's list."""
        old = variant.plan
        if any(getattr(old, name) != value for name, value in facts.items()):
            variant.plan = dataclasses.replace(old, **facts)  # type: ignore[arg-type]
            self._plans[:] = [variant.plan if plan is old else plan for plan in self._plans]

    def doubt(self, variant: Variant) -> str | None:
        """Why the variant's plan cannot be vouched for, if that is so."""
        if variant.model.has_unbounded_sizes:
            return f"a size depends on data and is taken to be {UNKNOWN_SIZE}. Bound it with torch._check."
        if self.compiler.uses_cuda_graphs:
            return "CUDA graphs hold their memory in a pool. Use the default mode."
        return None
