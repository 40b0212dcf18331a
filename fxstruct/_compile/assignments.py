"""The few sets of variants that serve a compiled model's steps at all their sizes."""

import dataclasses
import math
from collections.abc import Hashable, Sequence

from fxstruct._budget import Parsed
from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import GraphCall, budget_of, plan_step, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._eager.patience import ROOM_WORTH_A_PLAN, RUNG, Patience
from fxstruct._sizes import Dims

MAX_CANDIDATES = 64


@dataclasses.dataclass(eq=False)
class Assignment:
    """A variant for each call of a measured step. It serves smaller steps, and larger if it has room."""

    calls: Sequence[GraphCall]
    variants: Sequence[Variant]
    budget: int
    is_share: bool = False
    measured_peak: int | None = None
    excess: int = 0  # bytes by which its steps have gone over the prediction

    def __post_init__(self) -> None:
        pairs = zip(self.calls, self.variants, strict=True)
        self._footprints = [variant.footprint(call.dims, call.holds_outputs) for call, variant in pairs]
        self.peak = step_peak(self.calls, self._footprints)
        self.is_lowest = self.peak + self.excess > self.budget
        self.recomputes = any(variant.decision.extra_seconds for variant in self.variants)

    def growth(self, position: int, variants: Variants, dims: Dims) -> float:
        """How many times larger a call is than the one planned for at this position."""
        if position >= len(self.calls):
            return math.inf
        call, variant = self.calls[position], self.variants[position]
        if call.variants is not variants or not variant.accepts(dims):
            return math.inf
        pairs = zip(variant.footprint(dims, call.holds_outputs), self._footprints[position], strict=True)
        return max(size / max(planned, 1) for size, planned in pairs)

    def serves(self, position: int, variants: Variants, dims: Dims, budget: Parsed) -> bool:
        growth = self.growth(position, variants, dims)
        limit = budget if isinstance(budget, int) else self.budget
        if self.recomputes and limit > ROOM_WORTH_A_PLAN * self.budget:
            return False
        if self.is_lowest or self.is_share:
            return growth <= 1 and (self.is_lowest or growth > 0.97)
        # No graph shows how the code around it grows, so that is taken to be as fast as the square.
        is_alone = len(self.calls) == 1 and not any(self.calls[0].surroundings or ())
        return (self.peak + self.excess) * max(growth, 1) ** (1 if is_alone else 2) <= limit


class Assignments:
    def __init__(self) -> None:
        self._made: list[Assignment] = []
        self._candidates: dict[Hashable, Sequence[GraphCall]] = {}  # measured steps, by their first call
        self._excess: dict[Variants, int] = {}
        self._patience = Patience()
        self._graphs: set[Variants] = set()

    def __bool__(self) -> bool:
        return bool(self._graphs)

    def add(self, assignment: Assignment) -> None:
        self._made.append(assignment)

    def has_measured(self, call: GraphCall) -> bool:
        return call.key in self._candidates

    def note(self, calls: Sequence[GraphCall]) -> None:
        self._candidates.pop(calls[0].key, None)
        self._candidates = dict([*self._candidates.items(), (calls[0].key, calls)][-MAX_CANDIDATES:])

    def withdraw(self, assignment: Assignment, peak: int, is_explained: bool) -> None:
        """It went over. Unless a new measurement explains why, later plans leave that much more room."""
        first = assignment.calls[0].variants
        if assignment in self._made:
            self._made.remove(assignment)
        if not is_explained:
            missed = max(peak - assignment.peak, assignment.excess + assignment.budget // 100)
            self._excess[first] = max(self._excess.get(first, 0), missed)

    def choose(self, call: GraphCall, budget: Parsed) -> Assignment | None:
        """For the step that `call` begins. None asks for cautious plans."""
        self._patience.note(call.key)
        self._graphs.add(call.variants)
        serving = [made for made in self._made if made.serves(0, call.variants, call.dims, budget)]

        def fill(made: Assignment) -> float:
            return made.growth(0, call.variants, call.dims) if made.recomputes else math.inf

        best = max(serving, key=lambda made: (len(made.calls), fill(made)), default=None)
        if (calls := self._candidate_for(call)) is None:
            return best
        if self._patience.is_usual(call.key):
            plans = sum(
                made.calls[0].variants is call.variants and made.calls[0].key == call.key for made in serving
            )
        else:  # Dynamo's graphs for other sizes count too
            plans = sum(len(graph.compiled) for graph in self._graphs)
        if self._patience.calls_for_a_plan(call.key, fill(best) if best else 0, plans):
            best = self._plan(calls, budget)
        return best

    def _candidate_for(self, call: GraphCall) -> Sequence[GraphCall] | None:
        """The measured step to plan for: this very one if it is usual, or else the largest that is near."""
        if self._patience.is_usual(call.key):
            return self._candidates.get(call.key)
        size = call.variants.compiled[0].plan.baseline

        def scale(other: GraphCall) -> int:
            return size.footprint(call.variants.compiled[0].model.all_dims(other.dims)).peak

        own = scale(call)
        alike = {scale(c[0]): c for c in self._candidates.values() if c[0].variants is call.variants}
        larger = sorted(other for other in alike if other >= own)
        return (
            alike[max([larger[0], *(other for other in larger if other * RUNG <= own)])] if larger else None
        )

    def _plan(self, calls: Sequence[GraphCall], budget: Parsed) -> Assignment:
        limit, excess = budget_of(budget, calls), self._excess.get(calls[0].variants, 0)
        chosen = plan_step(calls, max(limit - excess, 1))
        variants = [chosen[call.key] for call in calls]
        self.add(Assignment(calls, variants, limit, isinstance(budget, float), excess=excess))
        return self._made[-1]
