"""The few plans that serve one kind of eager step at all its sizes.

No plan is trusted at a size beyond those measured: such a step runs with care, and is profiled.
"""

import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fxstruct._budget import Parsed, format_bytes
from fxstruct._eager.demand import Outcome
from fxstruct._eager.executor import Orders
from fxstruct._eager.patience import ROOM_WORTH_A_PLAN, Patience, rung_for
from fxstruct._eager.profile import Profile
from fxstruct._eager.shapes import Shapes, growth
from fxstruct._eager.widths import Widths
from fxstruct._errors import logger
from fxstruct._ir.origin import Origin
from fxstruct._ir.planning import Decision
from fxstruct._ir.timeline import Allocation, Use
from fxstruct._report.plan import Plan, plan_for
from fxstruct._report.progress import progress

MARGINS = {"cpu": 0.01}  # of the budget, for what the model of a step gets wrong
DEVICE_MARGIN = 0.03  # an allocator that caches hands out larger blocks than were asked for
HEADROOM = 1.05  # over the largest size measured
MAX_PROFILES = 8
MAX_CHANGES_OF_WIDTH = 3


@dataclasses.dataclass(eq=False)
class Sample:
    """A profile, with the shapes of each of its calls."""

    profile: Profile
    calls: Sequence[Shapes]
    widths: Widths
    peak: int

    def scale_of(self, shapes: Shapes, call: int = 0) -> float:
        if call >= len(self.calls):
            return math.inf
        return growth(shapes, self.calls[call], self.profile.journal.is_quadratic)

    @functools.cached_property
    def _plain_memory(self) -> tuple[np.ndarray, np.ndarray]:
        """With nothing recomputed: the bytes at each operator that stay as they are, and those that scale."""
        steady, whole = (self.profile.model(scale).baseline({}).memory({}) for scale in (0, 1))
        return steady, np.maximum(whole - steady, 1)

    @property
    def deferred_bytes(self) -> int:
        """An estimate of what deferring spared: each wide result is saved, with one like it made from it."""
        deferred = self.profile.journal.deferred
        return 2 * sum(deferred) + max(deferred, default=0)

    @property
    def plain_peak(self) -> int:
        return int(np.add(*self._plain_memory).max()) + self.deferred_bytes

    def largest_without_recomputing(self, limit: int, defers: bool) -> float:
        steady, scaling = self._plain_memory
        deferred = () if defers else self.profile.journal.deferred
        # Computed whole, a wide result may be cast to twice its size, and has gradients of that size.
        scaling = scaling + 2 * sum(deferred) + 6 * max(deferred, default=0)
        scale = float(((limit - steady) / scaling).min())
        # Beyond what was measured, any part of the step may grow, and as fast as the square.
        return scale if scale < 1 else math.sqrt(limit / (steady + scaling).max())


@dataclasses.dataclass(eq=False)
class Recipe:
    """How to run any step that is at most `capacity` times as large as `sample`."""

    sample: Sample
    capacity: float
    outcome: Outcome
    limit: int = 0  # the bytes that it was made for
    defers: bool = True
    seconds: float = 0.0
    measured_peak: int | None = None

    @functools.cached_property
    def orders(self) -> Orders:
        return self.sample.profile.orders(self.outcome.dropped, self.capacity)

    @functools.cached_property
    def plan(self) -> Plan:
        profile, (_, schedule, peak, extra_seconds) = self.sample.profile, self.outcome
        plan = plan_for(profile.model(self.capacity), Decision(schedule, {}, False, peak, extra_seconds))
        deferred = Counter(profile.journal.deferred if self.defers else ())
        lines = tuple(
            f"{count} x {format_bytes(size * self.capacity)}" for size, count in deferred.most_common()
        )
        baseline = plan.baseline
        if whole := int(self.sample.deferred_bytes * self.capacity):
            at = baseline.boundary
            estimate = Allocation(
                whole, at, baseline.steps - 1, Use.ACTIVATION, Origin("wide results, as estimated")
            )
            baseline = dataclasses.replace(baseline, allocations=[*baseline.allocations, estimate])
        timeline = plan.timeline if self.defers else baseline
        return dataclasses.replace(
            plan, timeline=timeline, baseline=baseline, planning_seconds=self.seconds, deferred=lines
        )

    def suits(self, limit: int) -> bool:
        is_lowest = self.outcome.peak > self.limit
        return (is_lowest or self.outcome.peak <= limit) and limit <= ROOM_WORTH_A_PLAN * self.limit


def careful_recipe(sample: Sample) -> Recipe:
    choices = sample.profile.choices(sample.profile.model(1))
    return Recipe(sample, 1, choices.outcome(choices.careful))


class Repertoire:
    def __init__(self, device_type: str) -> None:
        self.samples: list[Sample] = []
        self.excess = 0  # bytes by which steps have gone over their plans
        self._margin = MARGINS.get(device_type, DEVICE_MARGIN)
        self._recipes: list[Recipe] = []
        self._plain: dict[tuple[Sample, bool], Recipe] = {}
        self._patience = Patience()
        self._starts_afresh = False  # with the next profile
        self._surprises = 0
        self._changes_of_width = 0

    def learn(self, sample: Sample) -> None:
        if self._starts_afresh:
            self._changes_of_width += 1
            self.forget()
        self.samples = [
            *[old for old in self.samples if old.calls != sample.calls][1 - MAX_PROFILES :],
            sample,
        ]
        self._plain.clear()

    def wants(self, shapes: Shapes) -> bool:
        """Whether the profile of a step on `shapes` would tell anything new."""
        if self._starts_afresh:
            return True
        if self._patience.is_usual(shapes):
            return all(sample.calls[0] != shapes for sample in self.samples)
        return all(sample.scale_of(shapes) > HEADROOM for sample in self.samples)

    def forget(self) -> None:
        self.samples, self._recipes, self._plain, self._starts_afresh = [], [], {}, False

    def note_surprise(self) -> None:
        """A step was unlike its plan. If steps differ all the time, starting afresh gets rarer."""
        self._surprises += 1
        if self._surprises.bit_count() == 1:
            self.forget()

    def budget_for(self, shapes: Shapes, budget: Parsed | None) -> int | None:
        if isinstance(budget, float) and self.samples:
            sample = min(self.samples, key=lambda sample: abs(1 - sample.scale_of(shapes)))
            if math.isfinite(scale := sample.scale_of(shapes)):
                return int(budget * sample.plain_peak * scale)
        return budget if isinstance(budget, int) else None

    def widths_for(self, shapes: Shapes, budget: int | None, guess: int) -> Widths:
        """What a careful step defers. `guess` stands for a budget that has no number yet."""
        for sample in reversed(self.samples):
            if math.isfinite(scale := growth(shapes, sample.calls[0])):
                return Widths.for_budget(
                    budget or int(sample.peak * scale), sample.profile.journal, sample.peak, scale
                )
        return Widths.for_budget(budget or guess)

    def _defers_amiss(self, shapes: Shapes, budget: int | None, is_share: bool) -> bool:
        """Whether what is known now of the budget or the model calls for deferring other results."""
        if not self.samples or self._changes_of_width >= MAX_CHANGES_OF_WIDTH:
            return False
        sample = self.samples[-1]
        if is_share and budget:
            budget = int(budget / sample.scale_of(shapes))
        widths = Widths.for_budget(budget or sample.peak, sample.profile.journal, sample.peak)
        is_lower = widths.wide <= sample.widths.wide
        return (budget is not None or is_lower) and widths.would_change(sample.profile.journal, sample.widths)

    def choose(self, shapes: Shapes, budget: int | None, is_share: bool, defers: bool) -> Recipe | None:
        """None asks for a careful step. With no `budget`, the peak is to be the lowest."""
        self._patience.note(shapes)
        limit = max(0, int((budget or 0) * (1 - self._margin)) - self.excess)
        if plain := self._without_recomputing(shapes, limit):
            return plain
        if self.wants(shapes):
            return None
        if defers and self._defers_amiss(shapes, budget, is_share):
            self._starts_afresh = True
            return None
        self._recipes = [recipe for recipe in self._recipes if recipe.suits(limit)]
        fills = {recipe: recipe.sample.scale_of(shapes) / recipe.capacity for recipe in self._recipes}
        best = max((recipe for recipe in fills if fills[recipe] <= 1), key=fills.__getitem__, default=None)
        if self._patience.calls_for_a_plan(shapes, fills[best] if best else 0, len(self._recipes)):
            best = self._solve(shapes, limit)
            self._recipes.append(best)
        return best

    def _without_recomputing(self, shapes: Shapes, limit: int) -> Recipe | None:
        for defers in (False, True):
            for sample in reversed(self.samples):
                scale = sample.scale_of(shapes)
                if scale <= (capacity := sample.largest_without_recomputing(limit, defers)):
                    known = self._plain.get((sample, defers))
                    if known is None or not scale <= known.capacity <= capacity:
                        capacity = max(scale, min(capacity, 1))
                        outcome = sample.profile.choices(sample.profile.model(capacity)).outcome(frozenset())
                        known = self._plain[sample, defers] = Recipe(sample, capacity, outcome, limit, defers)
                    return known
        return None

    def _solve(self, shapes: Shapes, limit: int) -> Recipe:
        start = time.perf_counter()
        if self._patience.is_usual(shapes):
            sample, capacity = next(sample for sample in self.samples if sample.calls[0] == shapes), 1.0
        else:
            sample = min(self.samples, key=lambda sample: sample.scale_of(shapes))
            capacity = HEADROOM * rung_for(sample.scale_of(shapes) / HEADROOM)
        with progress("planning a step"):
            outcome = sample.profile.choices(sample.profile.model(capacity)).cheapest(limit)
        recipe = Recipe(sample, capacity, outcome, limit, seconds=time.perf_counter() - start)
        logger.info("planned a step in %.1f s:\n%s", recipe.seconds, recipe.plan)
        return recipe
