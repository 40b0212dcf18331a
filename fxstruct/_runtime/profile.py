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
from fxstruct._config import BLOCK_COPIES, SIZE_HEADROOM, WIDE_COPIES
from fxstruct._errors import logger
from fxstruct._planner import search
from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.graph import Origin
from fxstruct._planner.model.cost import machine_of
from fxstruct._planner.model.operator_trace import OperatorTrace
from fxstruct._planner.model.playbook import Playbook, playbook_of
from fxstruct._planner.model.thresholds import Outlook, Thresholds
from fxstruct._planner.model.traced_step import TracedStep
from fxstruct._planner.report.plan import Plan, plan_for
from fxstruct._planner.report.progress import progress
from fxstruct._planner.report.timeline import Allocation, Use
from fxstruct._runtime import cache
from fxstruct._runtime.call import Shapes, growth
from fxstruct._runtime.controller import CachedPlan
from fxstruct._runtime.device_memory import FRAGMENTS, fragmented_bytes
from fxstruct._runtime.monitor import Measurement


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

    def __post_init__(self) -> None:
        self._revised = self.thresholds  # for the next profiling step
        self._plain: dict[bool, StepPlan] = {}  # by whether it defers

    @functools.cached_property
    def traced(self) -> TracedStep:
        assert self.measured.trace is not None
        return TracedStep(self.trace, self.measured.trace, self.measured.retains_graph, self.is_dry)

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

    def plain_plan(self, size: Shapes, budget: int) -> "StepPlan | None":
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
                    known = self.dropping(
                        self.traced.tape.always_dropped, max(scale, min(largest, 1)), budget
                    )
                    known = dataclasses.replace(known, defers=defers, needs_recording=False)
                    self._plain[defers] = known
                return known
        return None

    def plan(self, scale: float, budget: int | None) -> "StepPlan | None":
        start, model, gaps = time.perf_counter(), self.traced.model(scale), self._gaps(scale)
        options = self.traced.tile_options(model, 1 + FRAGMENTS if gaps else 1)
        aim, machine = budget and max(1, budget - gaps), self._machine
        with progress("planning a step"):
            found = cache.planned(model, aim, machine, options)
        price = found.seconds / max(1, self.baseline_peak * scale - self.deferred_bytes * scale - found.peak)
        outlook = Outlook(
            int((budget or found.peak) / scale),
            found.peak <= machine.limit_of(aim or 0),
            self.traced.peaks_in_loop(found.dropped),
            self._peak,
            price,
            self.traced.untiled_bytes(),
        )
        self._revised = self.thresholds.revised(self.trace, outlook)
        if self._revised != self.thresholds:
            return None
        plan = self._cached(found, scale, budget)
        plan = dataclasses.replace(plan, planning_seconds=time.perf_counter() - start)
        if logger.isEnabledFor(logging.INFO):
            logger.info("planned a step in %.1f s:\n%s", plan.planning_seconds, plan.report)
        return plan

    @property
    def _machine(self) -> Machine:
        return machine_of(self.device)._replace(host_bytes=self.host_bytes)

    @property
    def _peak(self) -> int:
        return self.measured.trace.peak if self.measured.trace else 0

    def _gaps(self, scale: float) -> int:
        largest = self.measured.trace.largest_allocation if self.measured.trace and self.fills_device else 0
        return fragmented_bytes(int(largest * min(scale, SIZE_HEADROOM)), self.host_bytes > 0)

    def thresholds_for(self, size: Shapes, budget: int | None) -> Thresholds:
        """For a profiling step of `size`. A larger step also defers whatever a first step would."""
        scale = growth(size, self.size)
        found = self._revised.at(scale)
        return found.tightened(Thresholds.first(budget)) if budget and scale > 1 else found

    def as_profiled(self) -> "StepPlan":
        """What the profiling step itself did, as a plan."""
        return self.dropping(self.traced.tape.profiled, 1, None, bool(self.trace.offloaded))

    def dropping(
        self, dropped: frozenset[int], scale: float, budget: int | None, offloads: bool = False
    ) -> "StepPlan":
        machine = self._machine if offloads else machine_of(self.device)
        return self._cached(search.evaluate(self.traced.model(scale), dropped, 0, machine), scale, budget)

    def _cached(self, found: MemoryPlan, scale: float, budget: int | None) -> "StepPlan":
        return StepPlan(
            profile=self,
            scale=scale,
            budget=budget,
            peak=found.peak,
            needs=machine_of(self.device).budget_for(found.peak) + self._gaps(scale),
            is_free=not (found.seconds or self.deferred_bytes),
            memory_plan=found,
            needs_recording=bool(found.dropped or found.transfers),
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class StepPlan(CachedPlan):
    profile: StepProfile
    memory_plan: MemoryPlan
    needs_recording: bool  # if not, marked regions record themselves
    defers: bool = True
    planning_seconds: float = 0.0

    def slack(self, growth: float, budget: int) -> float:
        """The bytes of `budget` that a step leaves free. If it cannot fit, there is nothing to watch over."""
        free = budget - self.peak - self.playbook.peak_change(growth)
        return math.inf if self.is_lowest and free < 0 else max(free, 0)

    @functools.cached_property
    def playbook(self) -> Playbook:
        return playbook_of(self.profile.traced, self.memory_plan, self.scale)

    @functools.cached_property
    def report(self) -> Plan:
        profile, growth = self.profile, self.memory_plan.tile_growth
        model = profile.traced.model(self.scale)
        tiles = [option for option in profile.traced.tile_options(model, 1) if option.growth <= growth][-1]
        plan = plan_for(model.with_tiles(tiles), self.memory_plan, profile.device)
        baseline = plan.baseline
        origin, whole = Origin("wide results, as estimated"), int(profile.deferred_bytes * self.scale)
        estimate = Allocation(whole, baseline.boundary, baseline.steps - 1, Use.ACTIVATION, origin)
        baseline = dataclasses.replace(baseline, allocations=[*baseline.allocations, estimate])
        plan = dataclasses.replace(plan, baseline=baseline, planning_seconds=self.planning_seconds)
        if not self.defers:
            return dataclasses.replace(plan, timeline=baseline if whole else plan.timeline)
        trace, whole_chain = profile.trace, profile.trace.widest_made_whole
        loops = [
            (loop.widest_bytes, f" in {max(loop.fewest_tiles, -(-loop.tiles // growth))} tiles")
            for loop in filter(None, (entry.loop for entry in trace.entries))
        ]
        blocks = self._counted(
            [(size, "") for size in trace.tiled.inputs], "{} whole blocks, on inputs of {}"
        )
        return dataclasses.replace(
            plan,
            tiled=(*(blocks or self._counted(loops)), *trace.tiled.obstacles),
            deferred=self._counted([(size, "") for size in trace.deferred]),
            obstacle=whole_chain and f"{whole_chain}.",
        )

    def _counted(self, sizes: Sequence[tuple[int, str]], line: str = "{} x {}") -> tuple[str, ...]:
        """A line for each distinct size and remark."""
        alike = Counter(sizes).most_common()
        return tuple(line.format(n, format_bytes(size * self.scale)) + remark for (size, remark), n in alike)
