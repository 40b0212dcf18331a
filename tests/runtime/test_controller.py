"""The controller, on made-up profiles and results."""

import dataclasses
import math

import pytest

from fxstruct._runtime.controller import (
    _HEADROOM_STEPS,
    MAX_PROFILES,
    CachedPlan,
    Controller,
    Finished,
    OutOfMemory,
    OverBudget,
    PlanMiss,
    StepSignature,
)

BUDGET = 1000


@dataclasses.dataclass(eq=False)
class MadeUpProfile:
    """A step that takes 100 bytes for each unit of its size, and a tenth of that at least."""

    size: int
    searches: list
    wants_other_tiling: bool = False
    planning_steps = 1
    is_linear = False

    @property
    def baseline_peak(self):
        return 100 * self.size

    def scale_of(self, size):
        return size / self.size

    def is_linear_from(self, smaller):
        return self.is_linear and smaller.size < self.size

    def plain_plan(self, size, budget):
        return None

    def plan(self, scale, budget):
        self.searches.append((self.size * scale, budget))
        if self.wants_other_tiling:
            return None
        plain = math.ceil(self.baseline_peak * scale)
        peak = max(min(plain, budget or 0), plain // 10)
        return CachedPlan(
            profile=self, scale=scale, budget=budget, peak=peak, needs=peak, is_free=peak == plain
        )


class Training:
    def __init__(self):
        self.controller, self.searches = Controller(), []

    def step(self, size=50, result=None, budget=BUDGET, kind="train", **profile):
        signature = StepSignature(kind, size)
        plan = self.controller.begin(signature, self.controller.budget_bytes(signature, budget))
        made = None if plan else MadeUpProfile(size, self.searches, **profile)
        self.controller.end(signature, plan, result or Finished(plan.peak if plan else 1, made))
        return plan


@pytest.fixture
def training():
    return Training()


def test_a_new_kind_is_profiled_once_and_then_keeps_its_plan(training):
    first, second, third = (training.step() for _ in range(3))
    assert first is None and second is third and second.peak == BUDGET
    assert training.step(kind="accumulate") is None and training.step() is second


def test_no_plan_is_trusted_beyond_the_sizes_that_were_measured(training):
    training.step(50)
    assert training.step(52).scale >= 52 / 50
    assert training.step(60) is None


@pytest.mark.parametrize(("size", "is_planned"), [(80, True), (140, True), (160, False)])
def test_two_profiles_that_grow_linearly_serve_larger_sizes(training, monkeypatch, size, is_planned):
    monkeypatch.setattr(MadeUpProfile, "is_linear", True)
    training.step(30, budget=2000), training.step(50, budget=2000)
    plan = training.step(size, budget=2000)
    assert (plan is not None and plan.growth(size) <= 1) == is_planned


def test_a_thousand_sizes_make_few_plans_and_each_step_is_covered(training):
    training.step(100)
    for step in range(1000):
        size = 11 + step * 37 % 89
        assert training.step(size).growth(size) <= 1
    assert 1 < len(training.searches) <= 6


def test_a_common_size_gets_a_plan_of_its_own(training):
    training.step(90)
    plans = [training.step(70) for _ in range(5)]
    assert plans[0].growth(70) < 0.8 and plans[-1].growth(70) == 1


@pytest.mark.parametrize("budget", [600, 2000])
def test_another_budget_gets_another_plan(training, budget):
    training.step(), training.step()
    assert [training.step(budget=budget) for _ in range(3)][-1].peak == budget


def test_a_share_is_of_the_profiled_peak_and_min_is_the_lowest(training):
    assert [training.step(budget=0.5) for _ in range(2)][-1].peak == 2500
    lowest = [training.step(budget="min", kind="other") for _ in range(2)][-1]
    assert lowest.peak == 500 and lowest.is_lowest


def test_an_overrun_leaves_headroom_until_no_step_needs_it(training):
    training.step()
    training.step(result=OverBudget(1200, BUDGET))
    peaks = [training.step().peak for _ in range(_HEADROOM_STEPS + 1)]
    assert max(peaks[:-1]) <= 800 and peaks[-1] == BUDGET


def test_headroom_that_steps_use_is_kept(training):
    training.step()
    training.step(result=OverBudget(1200, BUDGET))
    assert max(training.step(result=Finished(990)).peak for _ in range(3 * _HEADROOM_STEPS)) <= 800


def test_running_out_of_memory_makes_each_next_plan_smaller(training):
    training.step()
    peaks = [training.step(result=OutOfMemory(BUDGET)).peak for _ in range(3)]
    assert peaks[0] > peaks[1] > peaks[2]


def test_steps_that_keep_missing_their_plans_are_profiled_ever_more_rarely(training):
    profiled = 0
    for _ in range(100):
        if training.step() is None:
            profiled += 1
        else:
            training.step(result=PlanMiss())
    assert 3 < profiled <= 9


def test_a_profile_that_asks_for_other_tiling_is_replaced(training):
    training.step(wants_other_tiling=True)
    assert training.step() is None
    assert not training.step().profile.wants_other_tiling


def test_the_cache_is_bounded_and_keeps_its_largest_profile(training):
    training.step(90)
    for size in range(20, 20 + 2 * MAX_PROFILES):
        training.controller.end(StepSignature("train", size), None, Finished(1, MadeUpProfile(size, [])))
    assert training.controller.nearest_profile(StepSignature("train", 85)).size == 90
    assert training.controller.nearest_profile(StepSignature("train", 20)).size > 30
