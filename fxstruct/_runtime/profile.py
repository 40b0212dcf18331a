"""A step's profile and plans, as the controller sees them."""

import dataclasses
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from fxstruct._budget import format_bytes
from fxstruct._config import SIZE_HEADROOM, WIDE_COPIES
from fxstruct._context import context
from fxstruct._errors import logger
from fxstruct._planner import search
from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.model.cost import Rates, assumed_rates, machine_of
from fxstruct._planner.model.operator_trace import OperatorTrace
from fxstruct._planner.model.playbook import Playbook, playbook_of
from fxstruct._planner.model.thresholds import Outlook, Thresholds
from fxstruct._planner.model.traced_step import TracedStep
from fxstruct._planner.report.plan import Plan, plan_for
from fxstruct._planner.report.progress import progress
from fxstruct._runtime import cache
from fxstruct._runtime.call import Shapes, growth
from fxstruct._runtime.controller import CachedPlan
from fxstruct._runtime.device_memory import fragmented_bytes
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.rates import LinkWatch, describe, measured_rates
from fxstruct._tape.pinned import SLAB

# Share of a plan's peak or largest allocation, under which the model's error cannot explain it.
_LIGHTER = 0.8
# A plan that adds this share to a step is slower than recomputing all of forward, and is sought again with
# these shares of the reserve for gaps. Chosen on the null CUDA runtime.
_SLOW, _SMALLER_RESERVES = 0.5, (2 / 3, 1 / 3)
# Two profiles show linear growth if their sizes are this far apart, and their bytes for each item this close.
_LINEAR_SPAN, _LINEAR_TOLERANCE = 0.8, 1.05

# A plan, after the budget that it takes and its step's seconds.
_Ranked = tuple[tuple[int, float], MemoryPlan]


@dataclasses.dataclass(eq=False)
class StepProfile:
    """A profiling step: what it did, what it took, and the shapes of each of its calls."""

    trace: OperatorTrace
    measured: Measurement
    calls: Sequence[Shapes]
    device: torch.device
    thresholds: Thresholds
    host_bytes: int
    fills_device: bool
    is_dry: bool = False  # it ran on fakes
    watch: LinkWatch | None = None

    def __post_init__(self) -> None:
        self._revised = self.thresholds  # for the next profiling step
        self._plain: dict[bool, StepPlan] = {}  # by whether it defers
        self._given_rates = context.rates

    @functools.cached_property
    def _measured_rates(self) -> Rates | None:
        rates = measured_rates(self.trace, self.device)
        if self.watch:  # forward's copies have ended by now
            self.watch.read()
        return rates

    @functools.cached_property
    def traced(self) -> TracedStep:
        assert self.measured.trace is not None
        rates = self._given_rates or self._measured_rates or assumed_rates(self.device)
        return TracedStep(self.trace, self.measured.trace, rates, self.measured.retains_graph, self.is_dry)

    @property
    def size(self) -> Shapes:
        return self.calls[0]

    def scale_of(self, size: Shapes, call: int = 0) -> float:
        return growth(size, self.calls[call], self.trace.is_quadratic) if call < len(self.calls) else math.inf

    def is_linear_from(self, smaller: "StepProfile") -> bool:
        scale = self.scale_of(smaller.size)
        return scale <= _LINEAR_SPAN and scale * self._peak <= _LINEAR_TOLERANCE * smaller._peak

    @functools.cached_property
    def _plain_memory(self) -> tuple[np.ndarray, np.ndarray]:
        return self.traced.memory(set(), {})

    @property
    def deferred_bytes(self) -> int:
        """An estimate of what tiling saved: each wide result is saved, with one like it made from it."""
        blocks = self.trace.tiled.saved_bytes
        return 2 * sum(self.trace.deferred) + max(self.trace.deferred, default=0) + blocks

    @property
    def baseline_peak(self) -> int:
        return int(np.add(*self._plain_memory).max()) + self.deferred_bytes

    def plain_plan(self, size: Shapes, budget: int) -> "StepPlan | None":
        steady, scaling = self._plain_memory
        scale, marked = self.scale_of(size), self.traced.tape.always_dropped
        limit = machine_of(self.device).limit_of(budget - self._gaps(scale, False))
        whole = self.deferred_bytes + (WIDE_COPIES - 1) * max(self.trace.deferred, default=0)
        for defers in (False,) if self.trace.repeated_seconds else (False, True):
            scaled = scaling if defers else scaling + whole
            largest = float(((limit - steady) / scaled).min())
            if largest >= 1:  # beyond what was measured, any part may grow as fast as the square
                largest = math.sqrt(max(limit, 0) / (steady + scaled).max())
            if scale <= largest:
                known = self._plain.get(defers)
                if known is None or not scale <= known.scale <= largest:
                    known = self.dropping(marked, max(scale, min(largest, 1)), budget)
                    known = dataclasses.replace(known, defers=defers, needs_recording=False)
                    self._plain[defers] = known
                return known
        return None

    def plan(self, scale: float, budget: int | None) -> "StepPlan | None":
        start, machine = time.perf_counter(), self.machine
        rank, found = self._fastest(scale, budget, machine)
        price = found.seconds / max(1, self.baseline_peak * scale - self.deferred_bytes * scale - found.peak)
        # Small tiles are slow and free little, so they do not shrink for a reserve that can yield.
        is_over = rank[0] - (1 - _SMALLER_RESERVES[-1]) * self._gaps(scale, False) > (budget or 0)
        outlook = Outlook(
            int((budget or found.peak) / scale),
            rank[0] == budget,
            is_over and self.traced.peaks_in_loop(found.dropped),
            self._peak,
            price,
            self.traced.untiled_bytes(),
        )
        self._revised = self.thresholds.revised(self.trace, outlook)
        if self._revised != self.thresholds:
            return None
        for reserve in _SMALLER_RESERVES if budget and self._gaps(scale, False) else ():
            if rank[0] != budget or found.seconds > _SLOW * (rank[1] - found.seconds):
                rank, found = self._fastest(scale, budget, machine, reserve)
        # A common size has a profile of its own, and repays its pinning. Another may not come again.
        frugal = self._frugal_plan(scale, budget, rank, found.host_bytes) if scale != 1 else None
        plan = frugal or self._cached(found, scale, budget)
        plan.needs = min(plan.needs, rank[0])
        plan.machine, plan.planning_seconds = machine, time.perf_counter() - start
        if logger.isEnabledFor(logging.INFO):
            logger.info("planned a step in %.1f s:\n%s", plan.planning_seconds, plan.report)
        return plan

    def _frugal_plan(
        self, scale: float, budget: int | None, best: tuple[int, float], wanted: int
    ) -> "StepPlan | None":
        """A plan that fits as the best does and pins less, unless the `wanted` bytes are worth pinning."""
        if self.watch is None or self.watch.is_worth_pinning(wanted):
            return None
        host_bytes = max(self.watch.link.pool.size, SLAB)
        while host_bytes < wanted:
            machine = self.machine._replace(host_bytes=host_bytes)
            (needs, seconds), found = self._fastest(scale, budget, machine)
            if needs <= best[0]:
                plan = self._cached(found, scale, budget)
                plan.forgone_bytes, plan.lost_seconds = wanted, max(0, seconds - best[1])
                return plan
            host_bytes *= 2
        return None

    def _fastest(self, scale: float, budget: int | None, machine: Machine, reserve: float = 1) -> _Ranked:
        """Offloading must beat leaving it off."""
        with progress("planning a step"):
            best = self._search(scale, budget, machine, reserve)
            if not (machine.host_bytes and budget and best[1].seconds):
                return best
            without = self._search(scale, budget, machine._replace(host_bytes=0), reserve)
        return without if without[0] <= best[0] else best

    def _search(self, scale: float, budget: int | None, machine: Machine, reserve: float = 1) -> _Ranked:
        """The best plan that leaves this share of the `reserve` for gaps."""
        model, gaps = self.traced.model(scale), int(reserve * self._gaps(scale, machine.host_bytes > 0))
        found = cache.planned(model, budget and max(1, budget - gaps), machine)
        needs = machine.budget_for(found.peak) + gaps
        return (max(needs, budget or 0), model.seconds + found.seconds), found

    @property
    def machine(self) -> Machine:
        """As it is now."""
        link, host_bytes = self.traced.rates.link, self.host_bytes
        if self.watch:
            link, host_bytes = self.watch.rate or link, self.watch.link.pool.cap
        return machine_of(self.device)._replace(link=link, host_bytes=host_bytes)

    @property
    def rates_text(self) -> str | None:
        source = "as measured" if self._measured_rates else "as assumed, for want of a timing to trust"
        rates = self.traced.rates._replace(link=self.machine.link)
        return None if self.device.type == "cpu" else describe(rates, self.host_bytes > 0, source)

    @property
    def _peak(self) -> int:
        return self.measured.trace.peak if self.measured.trace else 0

    def _gaps(self, scale: float, offloads: bool) -> int:
        if not (self.fills_device and self.measured.trace and self.measured.trace.largest_allocation):
            return 0
        measured = self.measured.trace.largest_allocation * min(scale, SIZE_HEADROOM)  # a tile does not grow
        largest = int(max(measured, scale * max(self.trace.sizes, default=0)))
        return largest and fragmented_bytes(largest, self.trace.renewed_bytes, offloads)

    def thresholds_for(self, size: Shapes, budget: int | None) -> Thresholds:
        """For a profiling step of `size`. One that may not fit also defers whatever a first step would."""
        scale = growth(size, self.size)
        found = self._revised.at(scale)
        if budget and scale > 1 and self._peak * scale**2 + self._gaps(scale, True) > budget:
            return found.tightened(Thresholds.first(budget))
        return found

    def as_profiled(self) -> "StepPlan":
        """What the profiling step itself did, as a plan."""
        return self.dropping(self.traced.tape.profiled, 1, None, bool(self.trace.offloaded))

    def dropping(
        self, dropped: frozenset[int], scale: float, budget: int | None, offloads: bool = False
    ) -> "StepPlan":
        machine = self.machine if offloads else machine_of(self.device)
        return self._cached(search.evaluate(self.traced.model(scale), dropped, 0, machine), scale, budget)

    def _cached(self, found: MemoryPlan, scale: float, budget: int | None) -> "StepPlan":
        return StepPlan(
            profile=self,
            scale=scale,
            budget=budget,
            peak=found.peak,
            needs=machine_of(self.device).budget_for(found.peak) + self._gaps(scale, found.host_bytes > 0),
            host_bytes=found.host_bytes,
            is_free=not (found.seconds or self.deferred_bytes),
            memory_plan=found,
            needs_recording=bool(found.dropped or found.transfers),
            defers=bool(self.deferred_bytes or self.trace.tiled.inputs),
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class StepPlan(CachedPlan):
    profile: StepProfile
    memory_plan: MemoryPlan
    needs_recording: bool  # if not, marked regions record themselves
    defers: bool
    planning_seconds: float = 0.0
    machine: Machine | None = None  # that it was searched for
    forgone_bytes: int = 0  # that a faster plan would have to pin

    @property
    def is_outdated(self) -> bool:
        watch = self.profile.watch
        has_faster = self.forgone_bytes and watch and watch.is_worth_pinning(self.forgone_bytes)
        return bool(has_faster) or self.machine not in (None, self.profile.machine)

    def overrates(self, step: Measurement) -> bool:
        """Whether it pays for what only a first step takes, as cuDNN's search and autotuning do."""
        first, now = self.profile.measured.trace, step.trace
        is_finer = first and now and now.largest_allocation < _LIGHTER * first.largest_allocation
        is_lighter = bool(is_finer) or (step.peak or math.inf) < _LIGHTER * self.peak
        return is_lighter and not self.is_free and self.profile.device.type != "cpu"

    def slack(self, growth: float, budget: int) -> float:
        """The bytes of `budget` that a step leaves free. If it cannot fit, there is nothing to watch over."""
        free = budget - self.peak - self.playbook.peak_change(growth)
        return math.inf if self.is_lowest and free < 0 else max(free, 0)

    @functools.cached_property
    def playbook(self) -> Playbook:
        return playbook_of(self.profile.traced, self.memory_plan, self.scale)

    @functools.cached_property
    def report(self) -> Plan:
        profile = self.profile
        plan = plan_for(profile.traced.model(self.scale), self.memory_plan, profile.device)
        whole = int(profile.deferred_bytes * self.scale)
        baseline = plan.baseline.holding(whole, plan.baseline.boundary, "wide results, as estimated")
        plan = dataclasses.replace(
            plan, baseline=baseline, planning_seconds=self.planning_seconds, rates=profile.rates_text
        )
        trace, whole_chain = profile.trace, profile.trace.widest_made_whole
        if not self.defers:
            obstacles = tuple(trace.tiled.obstacles) if self.needs_recording else ()
            return dataclasses.replace(plan, timeline=baseline if whole else plan.timeline, tiled=obstacles)
        loops = [(e.loop.widest_bytes, f" in {e.loop.tiles} tiles") for e in trace.entries if e.loop]
        inputs = [(size, "") for size in trace.tiled.inputs]
        blocks = self._counted(inputs, "{} whole blocks, on inputs of {}")
        return dataclasses.replace(
            plan,
            work=plan.work._replace(extra=plan.work.extra + self.scale * trace.repeated_seconds),
            tiled=(*(blocks or self._counted(loops)), *trace.tiled.obstacles),
            deferred=self._counted([(size, "") for size in trace.deferred]),
            obstacle=whole_chain and f"{whole_chain}.",
        )

    def _counted(self, sizes: Sequence[tuple[int, str]], line: str = "{} x {}") -> tuple[str, ...]:
        """A line for each distinct size and remark."""
        alike = Counter(sizes).most_common()
        return tuple(line.format(n, format_bytes(size * self.scale)) + remark for (size, remark), n in alike)
