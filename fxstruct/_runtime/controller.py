"""The controller: it takes the result of each step in, and gives the plan for the next one out.

It runs nothing and reads no device, so it is tested on made-up results.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

from fxstruct import _config
from fxstruct._budget import Parsed

# Ratio of neighbouring shape buckets. Chosen so that a hundred random shapes make at most six plans.
_SHAPE_BUCKET = 0.6
# Times the largest profile, up to which a step is planned from it.
_MOST_GROWTH = 2.9
# A size is common if it was this share of this many recent steps. It then gets its own plan.
_COMMON_SHARE, _RECENT_STEPS = 0.3, 16
# Share of the size and the budget that a plan was made for, below which a common size is planned again.
_COMMON_FILL = 0.93
# Shares of the budget that later plans leave free: beyond an overrun, and after running out of memory,
# which does not show how much was missing.
_OVERRUN_HEADROOM, _OUT_OF_MEMORY_HEADROOM = 0.01, 0.15
# Steps that do not need that headroom before it is given back. It doubles each time.
_HEADROOM_STEPS = 64
# Entries of the plan cache, which bound its host memory.
MAX_KINDS, MAX_PROFILES = 16, 16


class StepSignature(NamedTuple):
    """What is known of a step as it begins. Steps of one kind differ only in their size."""

    kind: Hashable
    size: Any  # hashable; only the executor's profiles look into it


class Profile(Protocol):
    """A measured step, from which plans can be made."""

    @property
    def size(self) -> Hashable: ...

    @property
    def baseline_peak(self) -> int:
        """Its peak with nothing recomputed."""

    def scale_of(self, size: Any) -> float:
        """A bound on how many times larger a step of `size` is."""

    def is_linear_from(self, smaller: Any) -> bool:
        """Whether that profile is much smaller, and this one took no more memory for each item."""

    def plain_plan(self, size: Any, budget: int) -> "CachedPlan | None":
        """A plan that needs no search, if a step of `size` fits as it is."""

    def plan(self, scale: float, budget: int | None) -> "CachedPlan | None":
        """A plan for a step `scale` times as large. None asks to be profiled again, with other tiling."""


@dataclasses.dataclass(eq=False, kw_only=True)
class CachedPlan:
    """What the controller knows of a plan. The executor's subclass holds the plan itself."""

    profile: Profile
    scale: float = 1.0  # of the step that it was made for
    budget: int | None  # that it was made for; None asked for the lowest peak
    peak: int
    needs: int  # the lowest budget that it fits
    is_free: bool  # it adds no time, so no other plan is faster
    host_bytes: int = 0
    lost_seconds: float = 0.0  # in each step, to a plan that would pin more
    measured_peak: int | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether the machine has changed since it was made."""
        return False

    @property
    def is_lowest(self) -> bool:
        """Whether no plan was found to have a lower peak."""
        return self.budget is None or self.needs > self.budget

    def growth(self, size: Any) -> float:
        """How many times larger a step of `size` is than the one that was planned for."""
        return self.profile.scale_of(size) / self.scale

    def serves(self, growth: float, budget: int | None) -> bool:
        """Beyond what was measured, any part of a step may grow as fast as the square."""
        return (self.is_lowest and growth <= 1) or self.needs * max(growth, 1) ** 2 <= (budget or 0)

    def fill(self, growth: float, budget: int | None) -> float:
        """How well it suits a step: 1 if it was made for that size and budget, and less if it is slower."""
        if self.is_free:
            return math.inf
        return growth * min(1, max(self.budget or 0, self.needs) / budget if budget else 1)


class Finished(NamedTuple):
    """The step stayed within its budget, or had no plan to blame."""

    peak: int | None
    profile: Profile | None = None
    is_lighter: bool = False  # it took far less than its profile, which may hold a search for kernels


class PlanMiss:
    """The step did other things than its plan expected."""


class OverBudget(NamedTuple):
    """The step followed its plan, and still went over."""

    peak: int
    budget: int


class OutOfMemory(NamedTuple):
    budget: int


Result = Finished | PlanMiss | OverBudget | OutOfMemory


class Controller:
    """One for each limited model or backend."""

    def __init__(self) -> None:
        self._caches: dict[Hashable, _PlanCache] = {}  # by kind, least recently used first
        self._recent: deque[Hashable] = deque(maxlen=_RECENT_STEPS)  # sizes

    @property
    def has_profiles(self) -> bool:
        return any(cache.profiles for cache in self._caches.values())

    @property
    def plans(self) -> list[CachedPlan]:
        """Those that took a search."""
        return [plan for cache in self._caches.values() for plan in cache.plans if not plan.is_outdated]

    @property
    def has_changed_size(self) -> bool:
        """Whether the latest step to begin differs in size from the one before."""
        return len(self._recent) > 1 and self._recent[-1] != self._recent[-2]

    def budget_bytes(self, signature: StepSignature, budget: Parsed | None) -> int | None:
        """The budget as a number. A share has none until a step has been profiled."""
        if isinstance(budget, float) and (profile := self.nearest_profile(signature)):
            return int(budget * profile.baseline_peak * profile.scale_of(signature.size))
        return budget if isinstance(budget, int) else None

    def headroom(self, signature: StepSignature) -> int:
        """The bytes that such a step leaves free, because earlier ones went over."""
        return self._cache(signature.kind).headroom.size

    def nearest_profile(self, signature: StepSignature) -> Profile | None:
        scales = {p: p.scale_of(signature.size) for p in reversed(self._cache(signature.kind).profiles)}
        known = (profile for profile, scale in scales.items() if scale < math.inf)
        return min(known, key=lambda profile: abs(1 - scales[profile]), default=None)

    def begin(self, signature: StepSignature, budget: int | None) -> CachedPlan | None:
        """The plan for a step, or None for a profiling step. With no `budget`, the peak is the lowest."""
        self._recent.append(signature.size)
        is_common = self._recent.count(signature.size) >= max(2, _COMMON_SHARE * len(self._recent))
        return self._cache(signature.kind).plan_for(signature.size, is_common, budget)

    def end(self, signature: StepSignature, plan: CachedPlan | None, result: Result) -> None:
        """Learn from a step that was given `plan`."""
        cache = self._cache(signature.kind)
        match result:
            case Finished(peak, profile, is_lighter):
                if profile:
                    cache.add_profile(profile)
                if plan and peak:
                    cache.headroom.note_step(needed=peak > plan.needs)
                if plan and is_lighter and signature.size == plan.profile.size:
                    cache.doubt(plan.profile)
            case PlanMiss():
                cache.note_miss()
            case OverBudget(peak, budget):
                cache.headroom.grow(int(_OVERRUN_HEADROOM * budget), peak - (plan.peak if plan else peak))
            case OutOfMemory(budget):  # so the device has less than the plan needs, whatever the budget
                failed = min(plan.needs if plan else budget, budget - cache.headroom.size)
                cache.headroom.grow(int(_OUT_OF_MEMORY_HEADROOM * failed), budget - failed)

    def _cache(self, kind: Hashable) -> "_PlanCache":
        cache = self._caches[kind] = self._caches.pop(kind) if kind in self._caches else _PlanCache()
        if len(self._caches) > MAX_KINDS:
            del self._caches[next(iter(self._caches))]
        return cache


class _Headroom:
    """Bytes that plans leave free because steps went over. They are given back once no step needs them."""

    def __init__(self) -> None:
        self.size, self._unused_steps, self._wait = 0, 0, _HEADROOM_STEPS

    def grow(self, by: int, at_least: int = 0) -> None:
        self.size, self._unused_steps = max(self.size, at_least) + by, 0

    def note_step(self, needed: bool) -> None:
        self._unused_steps = 0 if needed else self._unused_steps + 1
        if self.size and self._unused_steps >= self._wait:
            self.size, self._wait = 0, 2 * self._wait


class _PlanCache:
    """The profiles and plans of one kind of step. A plan serves its own size and all smaller ones."""

    def __init__(self) -> None:
        self.profiles: list[Profile] = []
        self.plans: deque[CachedPlan] = deque(maxlen=MAX_PROFILES)
        self.headroom = _Headroom()
        self._outdated: Profile | None = None  # to be replaced by the next profile
        self._profiled_again: set[Hashable] = set()  # sizes
        self._poorly_served = self._misses = 0

    def plan_for(self, size: Hashable, is_common: bool, budget: int | None) -> CachedPlan | None:
        if budget is not None:
            budget = max(1, budget - self.headroom.size)
            plain = (profile.plain_plan(size, budget) for profile in reversed(self.profiles))
            if found := next(filter(None, plain), None):
                return found
        if self._outdated and self._outdated.size == size:
            return None
        self.plans = deque((plan for plan in self.plans if not plan.is_outdated), self.plans.maxlen)
        growths = {plan: plan.growth(size) for plan in reversed(self.plans)}
        fills = {plan: plan.fill(g, budget) for plan, g in growths.items() if plan.serves(g, budget)}
        best = max(fills, key=fills.__getitem__, default=None)
        if best and fills[best] >= (_COMMON_FILL if is_common else _SHAPE_BUCKET):
            return best
        if (profile := self._profile_for(size, is_common)) is None:
            return None
        # Each further plan waits twice as long, so n steps make about log2(n) plans.
        if is_common:
            wait = 2 ** sum(plan.profile is profile for plan in fills) if best else 0
        else:
            wait = 2 ** sum(plan.serves(1, budget) for plan in self.plans) if best else 0
        self._poorly_served += 1
        if self._poorly_served < wait:
            return best
        self._poorly_served = 0
        plan = profile.plan(1.0 if is_common else _bucket(profile.scale_of(size)), budget)
        if profile.scale_of(size) > _config.SIZE_HEADROOM and (plan is None or plan.is_lowest):
            return None  # a prediction that does not fit is no reason to give up
        if plan is None:
            self._outdated = profile
            return None
        self.plans.append(plan)
        return plan if plan.serves(plan.growth(size), budget) else best

    def _profile_for(self, size: Hashable, is_common: bool) -> Profile | None:
        """A common size's own profile. For another, the largest in its bucket, or else the next larger.

        With none larger, the largest will do if a second one shows that memory grows no faster than size.
        """
        if is_common:
            return next((profile for profile in self.profiles if profile.size == size), None)
        scales = {profile: profile.scale_of(size) for profile in self.profiles}
        larger = sorted((p for p in scales if scales[p] <= _config.SIZE_HEADROOM), key=scales.__getitem__)
        if larger:
            return next((p for p in larger if scales[p] >= _SHAPE_BUCKET), larger[-1])
        nearest = min(scales, key=scales.__getitem__, default=None)
        is_near = nearest is not None and scales[nearest] <= _MOST_GROWTH
        return nearest if nearest and is_near and any(map(nearest.is_linear_from, scales)) else None

    def add_profile(self, profile: Profile) -> None:
        if self._outdated is not None:
            self._discard(self._outdated)
            self._profiled_again.add(profile.size)
        self.profiles = [*(old for old in self.profiles if old.size != profile.size), profile]
        self._outdated = None
        if len(self.profiles) > MAX_PROFILES:
            largest = min(self.profiles, key=lambda old: old.scale_of(profile.size))
            self.profiles.remove(next(old for old in self.profiles if old is not largest))

    def doubt(self, profile: Profile) -> None:
        if profile.size not in self._profiled_again:
            self._outdated = profile

    def note_miss(self) -> None:
        self._misses += 1
        if self._misses.bit_count() == 1:  # if steps differ all the time, starting afresh gets rarer
            self.profiles.clear()
            self.plans.clear()

    def _discard(self, profile: Profile) -> None:
        self.profiles = [other for other in self.profiles if other is not profile]
        self.plans = deque((plan for plan in self.plans if plan.profile is not profile), self.plans.maxlen)


def _bucket(scale: float) -> float:
    """The scale to plan for, so that a few plans serve all sizes."""
    share = max(scale / _config.SIZE_HEADROOM, 1e-9)
    ratio = _SHAPE_BUCKET if share <= 1 else _SHAPE_BUCKET**0.25  # near the largest, room is short
    return float(_config.SIZE_HEADROOM * ratio ** math.floor(math.log(share, ratio)))
