"""Choosing the form of a graph for a goal. It is tiled only as far as the peak needs."""

import functools
import time
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from fxstruct._compile.cache import decided
from fxstruct._compile.candidates import Tiling, TilingCandidate, TilingCandidates
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Compiler, study
from fxstruct._config import COSTLY_RECOMPUTATION, TILE_COUNTS, TILING_GAIN
from fxstruct._ir.loops import retiled, tile_scopes
from fxstruct._ir.planning import Decision, Goal
from fxstruct._ir.step import StepModel
from fxstruct._sizes import Dims


class Choice(NamedTuple):
    form: TilingCandidate | None  # None: as it was written
    tiles: Mapping[str, int]
    model: StepModel
    decision: Decision
    seconds: float = 0.0

    @property
    def step_seconds(self) -> float:
        return sum(op.cost for op in self.model.graph(self.decision.dims).ops) + self.decision.plan.seconds


class Chooser:
    def __init__(self, graph: DynamoGraph, compiler: Compiler, tiling: Tiling) -> None:
        self._graph, self._compiler, self._tiling = graph, compiler, tiling
        self._forms = TilingCandidates(graph)
        self._models: dict[tuple[TilingCandidate | None, Hashable], StepModel | None] = {}

    def choose(self, goal: Goal, headroom: int = 0) -> Choice | None:
        """None if there is nothing to choose: no budget, no chain, or no backward."""
        tiling = self._tiling
        if goal.budget is None or not tiling.tile or not self._graph.may_need_backward:
            return None
        if (
            not self._levels(tiling.defer is not False, goal)
            or (plain := self.model_of(None, goal.dims)) is None
        ):
            return None
        start = time.perf_counter()
        if isinstance(goal.budget, float):  # a share of the untiled peak
            dims = plain.all_dims(goal.dims)
            goal = goal._replace(budget=int(goal.budget * plain.baseline(dims).footprint(dims).peak))
        search = functools.partial(self._lowest if goal.budget == "min" else self._cheapest, goal, headroom)
        choice = search(bool(tiling.defer))
        budget = goal.budget if isinstance(goal.budget, int) else tiling.budget
        is_refused = (
            isinstance(budget, int) and choice.decision.plan.peak > budget and not _fits(choice, goal)
        )
        if tiling.defer is None and is_refused and self._levels(True, goal) != self._levels(False, goal):
            choice = min(choice, search(True), key=lambda found: found.decision.plan.peak)
        return choice._replace(seconds=time.perf_counter() - start)

    def obstacle(self, goal: Goal) -> str | None:
        with self._graph.tracing():
            return (
                self._forms.obstacle(self._tiling.defer is not False, goal.dims)
                if self._tiling.tile
                else None
            )

    def _levels(self, defer: bool, goal: Goal) -> list[TilingCandidate]:
        with self._graph.tracing():
            return self._forms.levels(defer, goal.dims)

    def model_of(self, form: TilingCandidate | None, dims: Dims) -> StepModel | None:
        key = (form, frozenset(dims.items()))
        if key not in self._models:
            module = self._graph.module
            if form is not None:
                self._forms.prepare(form)
                module = form.build(
                    dict.fromkeys(form.loops, TILE_COUNTS[-1]), self._compiler.fuses, None
                ).module
            found = study(self._graph, module, self._compiler, Goal(None, dims))
            self._models[key] = found and found.model
        return self._models[key]

    def _plan(
        self, form: TilingCandidate | None, goal: Goal, headroom: int, under: int | None
    ) -> Choice | None:
        """None if some operator alone takes more than `under`, which saves a search."""
        if (model := self.model_of(form, goal.dims)) is None:
            return None
        most = dict.fromkeys(form.loops if form else (), TILE_COUNTS[-1])
        if under is not None and _largest_operator(retiled(model, most), goal.dims) > under:
            return None
        if form is None:
            return Choice(None, {}, model, decided(model, goal, headroom))
        decision = decided(model, goal, headroom, tile_scopes(model, goal.dims))
        return Choice(form, {**most, **decision.plan.tiles}, retiled(model, decision.plan.tiles), decision)

    def _cheapest(self, goal: Goal, headroom: int, defer: bool) -> Choice:
        assert isinstance(goal.budget, int)
        forms = [None, *self._levels(defer, goal)]
        best: Choice | None = None
        for form in forms:
            if best and best.decision.fits and not _may_gain(best, form):
                break
            found = self._plan(form, goal, headroom, None if form is forms[-1] else goal.budget)
            best = found if found and (best is None or _is_better(found, best)) else best
        return best or self._plain(goal, headroom)

    def _lowest(self, goal: Goal, headroom: int, defer: bool) -> Choice:
        best: Choice | None = None
        for form in reversed([None, *self._levels(defer, goal)]):
            bar = int(best.decision.plan.peak * (1 + TILING_GAIN)) if best else None
            found = self._plan(form, goal, headroom, bar)
            if bar is not None and (found is None or found.decision.plan.peak > bar):
                break
            best = found
        return best or self._plain(goal, headroom)

    def _plain(self, goal: Goal, headroom: int) -> Choice:
        found = self._plan(None, goal, headroom, None)
        assert found is not None
        return found


def _fits(choice: Choice, goal: Goal) -> bool:
    return isinstance(goal.budget, int) and choice.decision.fits


def _largest_operator(model: StepModel, dims: Dims) -> int:
    """No schedule peaks below this."""
    graph = model.graph(dims)
    own = ((op.reads if op.in_place else op.reads + op.writes, op.workspace) for op in graph.ops)
    return max(sum(graph.sizes[buffer] for buffer in buffers) + workspace for buffers, workspace in own)


def _may_gain(best: Choice, form: TilingCandidate | None) -> bool:
    extra = best.decision.plan.seconds
    return extra > (0 if form and form.costs_nothing else COSTLY_RECOMPUTATION * (best.step_seconds - extra))


def _is_better(found: Choice, best: Choice) -> bool:
    if found.decision.fits and best.decision.fits:
        return found.step_seconds < (1 - TILING_GAIN) * best.step_seconds
    return found.decision.fits or (
        not best.decision.fits and found.decision.plan.peak < best.decision.plan.peak
    )
