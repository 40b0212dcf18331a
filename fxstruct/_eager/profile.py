"""An eager step's profile and plans, as the controller sees them."""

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
from fxstruct._config import BLOCK_COPIES, SIZE_HEADROOM, STRANDED_BLOCKS, WIDE_COPIES
from fxstruct._eager.operator_trace import OperatorTrace
from fxstruct._eager.orders import Orders, orders_of
from fxstruct._eager.shapes import Shapes, growth
from fxstruct._eager.step_model import TracedStep
from fxstruct._eager.thresholds import Outlook, Thresholds
from fxstruct._errors import logger
from fxstruct._ir.cost import machine_of
from fxstruct._ir.origin import Origin
from fxstruct._ir.planning import Decision, Goal, decide
from fxstruct._ir.timeline import Allocation, Use
from fxstruct._planner import tape_search
from fxstruct._planner.actions import MemoryPlan
from fxstruct._report.plan import Plan, plan_for
from fxstruct._report.progress import progress
from fxstruct._runtime.controller import CachedPlan
from fxstruct._runtime.device_memory import stranded_bytes
from fxstruct._runtime.monitor import Measurement


@dataclasses.dataclass(eq=False)
class EagerProfile:
    """A profiling step: what it did, what it took, and the shapes of each of its calls."""

    trace: OperatorTrace
    measured: Measurement
    calls: Sequence[Shapes]
    device: torch.device
    thresholds: Thresholds
    host_bytes: int
    fills_device: bool
    planning_steps = 1

    def __post_init__(self) -> None:
        self._revised = self.thresholds  # for the next profiling step
        self._plain: dict[bool, EagerPlan] = {}  # by whether it defers

    @functools.cached_property
    def traced(self) -> TracedStep:
        assert self.measured.trace is not None
        return TracedStep(self.trace, self.measured.trace, self.device, self.measured.retains_graph)

    @property
    def size(self) -> Shapes:
        return self.calls[0]

    def scale_of(self, size: Shapes, call: int = 0) -> float:
        return growth(size, self.calls[call], self.trace.is_quadratic) if call < len(self.calls) else math.inf

    @functools.cached_property
    def _plain_memory(self) -> tuple[np.ndarray, np.ndarray]:
        return self.traced.memory(set(), {})

    @property
    def deferred_bytes(self) -> int:
        """An estimate of what tiling saved: each wide result is saved, with one like it made from it."""
        blocks = BLOCK_COPIES * sum(self.trace.tiled.inputs)
        return 2 * sum(self.trace.deferred) + max(self.trace.deferred, default=0) + blocks

    @property
    def baseline_peak(self) -> int:
        return int(np.add(*self._plain_memory).max()) + self.deferred_bytes

    def plain_plan(self, size: Shapes, budget: int) -> "EagerPlan | None":
        steady, scaling = self._plain_memory
        scale = self.scale_of(size)
        limit = machine_of(self.device).limit_of(budget - self._gaps(scale))
        whole = self.deferred_bytes + (WIDE_COPIES - 1) * max(self.trace.deferred, default=0)
        loops_cost_time = any(entry.loop and entry.loop.recomputes for entry in self.trace.entries)
        for defers in (False,) if loops_cost_time else (False, True):
            scaled = scaling if defers else scaling + whole
            largest = float(((limit - steady) / scaled).min())
            if largest >= 1:  # beyond what was measured, any part may grow as fast as the square
                largest = math.sqrt(max(limit, 0) / (steady + scaled).max())
            if scale <= largest:
                known = self._plain.get(defers)
                if known is None or not scale <= known.scale <= largest:
                    known = self._dropping(frozenset(), max(scale, min(largest, 1)), budget)
                    known = self._plain[defers] = dataclasses.replace(known, defers=defers)
                return known
        return None

    def plan(self, scale: float, budget: int | None) -> "EagerPlan | None":
        start, model, gaps = time.perf_counter(), self.traced.model(scale), self._gaps(scale)
        options = self.traced.tile_options(model, 1 + STRANDED_BLOCKS if gaps else 1)
        goal = Goal(budget or "min", {}, holds_outputs=False, host_bytes=self.host_bytes)
        with progress("planning a step"):
            decision = decide(model, goal, gaps, {"loops": list(options.values())} if options else None)
        found = decision.plan
        price = found.seconds / max(1, self.baseline_peak * scale - self.deferred_bytes * scale - found.peak)
        outlook = Outlook(
            int((budget or found.peak) / scale),
            decision.fits and bool(budget),
            self._peak,
            price,
            self.traced.untiled_bytes(),
        )
        self._revised = self.thresholds.revised(self.trace, outlook)
        if self._revised != self.thresholds:
            return None
        times = next((n for n, option in options.items() if option.tiles == found.tiles["loops"]), 1)
        plan = self._cached(found, scale, budget)
        plan = dataclasses.replace(plan, tile_growth=times, planning_seconds=time.perf_counter() - start)
        if logger.isEnabledFor(logging.INFO):
            logger.info("planned a step in %.1f s:\n%s", plan.planning_seconds, plan.report)
        return plan

    @property
    def _peak(self) -> int:
        return self.measured.trace.peak if self.measured.trace else 0

    def _gaps(self, scale: float) -> int:
        largest = self.measured.trace.largest_allocation if self.measured.trace and self.fills_device else 0
        return stranded_bytes(int(largest * min(scale, SIZE_HEADROOM)), self.host_bytes > 0)

    def thresholds_for(self, size: Shapes, budget: int | None) -> Thresholds:
        """For a profiling step of `size`. A larger step also defers whatever a first step would."""
        scale = growth(size, self.size)
        found = self._revised.at(scale)
        return found.tightened(Thresholds.first(budget)) if budget and scale > 1 else found

    def as_profiled(self) -> "EagerPlan":
        """What the profiling step itself did, as a plan."""
        return self._dropping(self.traced.tape.profiled, 1, None)

    def _dropping(self, dropped: frozenset[int], scale: float, budget: int | None) -> "EagerPlan":
        machine = machine_of(self.device)._replace(host_bytes=self.host_bytes if dropped else 0)
        return self._cached(
            tape_search.evaluate(self.traced.model(scale).graph({}), dropped, 0, machine), scale, budget
        )

    def _cached(self, found: MemoryPlan, scale: float, budget: int | None) -> "EagerPlan":
        return EagerPlan(
            profile=self,
            scale=scale,
            budget=budget,
            peak=found.peak,
            needs=machine_of(self.device).budget_for(found.peak) + self._gaps(scale),
            is_free=not (found.seconds or self.deferred_bytes),
            memory_plan=found,
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class EagerPlan(CachedPlan):
    profile: EagerProfile
    memory_plan: MemoryPlan
    defers: bool = True
    tile_growth: int = 1  # times the profile's tiles
    planning_seconds: float = 0.0

    @property
    def needs_recording(self) -> bool:
        return bool(self.memory_plan.dropped or self.memory_plan.transfers)

    def slack(self, growth: float, budget: int) -> float:
        """The bytes of `budget` that a step leaves free. If it cannot fit, there is nothing to watch over."""
        free = budget - self.peak - self.orders.peak_change(growth)
        return math.inf if self.is_lowest and free < 0 else max(free, 0)

    @functools.cached_property
    def orders(self) -> Orders:
        return orders_of(self.profile.traced, self.memory_plan, self.scale)

    @functools.cached_property
    def report(self) -> Plan:
        profile = self.profile
        model = profile.traced.model(self.scale)
        if self.tile_growth > 1:
            larger, ops = profile.traced.tile_options(model, 1)[self.tile_growth].ops, list(model.ops)
            for index, (workspace, _) in larger.items():
                ops[index] = ops[index]._replace(workspace=workspace)
            model = dataclasses.replace(model, ops=ops)
        plan = plan_for(model, Decision(self.memory_plan, {}, False, None, True))
        deferred = Counter(profile.trace.deferred if self.defers else ())
        lines = tuple(
            f"{count} x {format_bytes(size * self.scale)}" for size, count in deferred.most_common()
        )
        blocks = Counter(profile.trace.tiled.inputs if self.defers else ()).most_common()
        tiled = [
            f"{count} whole blocks, on inputs of {format_bytes(size * self.scale)}" for size, count in blocks
        ]
        plan = dataclasses.replace(plan, tiled=(*tiled, *profile.trace.tiled.obstacles))
        baseline = plan.baseline
        if whole := int(profile.deferred_bytes * self.scale):
            origin = Origin("wide results, as estimated")
            estimate = Allocation(whole, baseline.boundary, baseline.steps - 1, Use.ACTIVATION, origin)
            baseline = dataclasses.replace(baseline, allocations=[*baseline.allocations, estimate])
        timeline = plan.timeline if self.defers else baseline
        return dataclasses.replace(
            plan, timeline=timeline, baseline=baseline, planning_seconds=self.planning_seconds, deferred=lines
        )
