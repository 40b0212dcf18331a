"""The executor: it runs a step's calls under a recording, and tells the controller how that went."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Iterator

from torch import nn

from fxstruct._compat import sharding, torch_autograd, torch_checkpoint, torch_modes
from fxstruct._config import SMALL_CALL_SHARE
from fxstruct._errors import BudgetError, warn_once
from fxstruct._planner.model.memory_trace import Trace
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._planner.report.plan import Plan, infeasible
from fxstruct._regions.label import Region, RegionCall
from fxstruct._runtime.budget import guessed_budget
from fxstruct._runtime.call import Call, Shapes, growth
from fxstruct._runtime.controller import Finished, OutOfMemory, PlanMiss, Result, StepSignature
from fxstruct._runtime.device_memory import cache_flushes, release_cached_segments
from fxstruct._runtime.dry.sizing import Sizing, Trial
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.profile import StepPlan, StepProfile
from fxstruct._runtime.profiler import Profiler
from fxstruct._runtime.runner import Runner
from fxstruct._runtime.step import Step
from fxstruct._runtime.tiling import tiling
from fxstruct._structure import tensors_in
from fxstruct._tape import modes, offload, recording
from fxstruct._tape.executor import Surviving

_PLAN_MISS_SHARE = 0.1  # of the budget: a step has missed its plan once unplanned operators save this


class TrainingExecutor:
    """One step with a backward: by a plan, or else as a profiling step."""

    def __init__(self, first: Call, signature: StepSignature, host: bool | int, step: Step) -> None:
        self._step, self._region = step, Region("limit", warned=step.runtime.budget.warned)
        self._plan = plan = step.cached_plan if isinstance(step.cached_plan, StepPlan) else None
        self._calls: list[Shapes] = []
        self._has_missed = self._records = False
        self._sized_calls = 0
        self._is_partitioned = sharding.any_partitioned(first.weights)
        self._measured = Measurement(None, Trace([]), False, math.inf)
        self._host_bytes = self._usable_host_bytes(host)
        if plan is None:
            trial = self._trial(first, signature)
        else:
            thresholds = plan.profile.thresholds.at(growth(signature.size, plan.profile.size))
            trial = Trial(thresholds, step.aim or math.inf)
        self._thresholds = trial.thresholds
        self._profiler = Profiler(step.device, trial.budget, trial.host_bytes, trial.is_plain)
        self.tiled = self._profiler.trace.tiled
        self._runner = Runner(step, plan, plan.growth(signature.size) if plan else 1, self._profiler)
        is_roomy = plan and not plan.needs_recording and self._runner.has_room_to_spare
        if step.runtime.budget.fills_device and step.runtime.controller.has_changed_size and not is_roomy:
            release_cached_segments()

    def _usable_host_bytes(self, host: bool | int) -> int:
        step = self._step
        if host and offload.link_to(step.device) is None:
            message = f"offloading changes nothing on {step.device.type}, whose memory is the host's."
            warn_once(step.runtime.budget.warned, "offload", message)
            return 0
        return step.use_host(offload.usable_host_bytes(host))

    def _trial(self, first: Call, signature: StepSignature) -> Trial:
        """How to run a profiling step: as an earlier one or one on fakes shows, or else by the budget."""
        step, nearest = self._step, self._step.runtime.controller.nearest_profile(signature)
        thresholds = Thresholds.first(step.aim or guessed_budget(first.weights))
        trial = Trial(thresholds, step.aim or math.inf, self._host_bytes, is_plain=step.budget is None)
        if sizing := self._size(first):
            trial, step.budget_bytes = sizing.trial, step.budget_bytes or sizing.budget_bytes
        if isinstance(nearest, StepProfile) and not (sizing and nearest.scale_of(signature.size) > 1):
            return trial._replace(thresholds=nearest.thresholds_for(signature.size, step.aim))
        return trial

    def _size(self, call: Call) -> Sizing | None:
        step = self._step
        if call.size is None or (budget := step.aim or step.budget) is None:
            return None
        try:
            return call.size(budget, self._host_bytes)
        except BudgetError:
            if step.aim == step.budget_bytes:
                raise
        return call.size("min", self._host_bytes)  # headroom that cannot be left is no reason to refuse

    @property
    def needs_trace(self) -> bool:
        return self._plan is None

    @contextlib.contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Around one call of the model."""
        plan, runner = self._plan, self._runner
        if plan and self._calls:
            first = plan.profile.scale_of(self._calls[0])
            if (scale := plan.profile.scale_of(call.shapes, len(self._calls))) > first:
                runner.room = 0
            if scale > max(plan.scale, first):
                self._has_missed = True
                runner.abandon_plan()
        elif self._calls:
            self._size(call)  # it may refuse the budget, or have the graph defer its outputs
        self._calls.append(call.shapes)
        self._sized_calls += call.size is not None
        self._records = self._needs_recording(call)
        with contextlib.ExitStack() as stack:
            if self._records:
                recorded = recording.recorded(RegionCall(self._region), runner, tensors_in(call.arguments))
                stack.enter_context(runner.running(stack.enter_context(recorded)))
            if not call.is_traced:  # Dynamo would trace the hooks, and compile again when they change
                stack.enter_context(self.following(call))
                stack.enter_context(torch_checkpoint.taking_over())
            yield
        if self._host_bytes and (link := offload.link_to(self._step.device)):
            link.release_unused(self._host_bytes)

    def around_backward(self, is_part_of_forward: bool) -> contextlib.AbstractContextManager[None]:
        """A `grad()` that builds a graph saves tensors, and so is one more call.

        Any other can give its prefetches back. That takes a mode, so it is only for a device that is full.
        """
        if is_part_of_forward and recording.can_record() and torch_autograd.hooks_are_allowed():
            return self.calling(Call(nn.Module(), "", ((), {}), {}, shapes=self._calls[0], is_traced=True))
        runtime = self._step.runtime
        if self._plan and self._plan.host_bytes:
            before, runtime.flushes = runtime.flushes, cache_flushes(self._step.device)
            if runtime.flushes > before:
                runner = weakref.proxy(self._runner)  # the device's thread lets go of its modes later
                return modes.stacked([Surviving(runner), *torch_modes.dispatch_modes()])
        return contextlib.nullcontext()

    def _needs_recording(self, call: Call) -> bool:
        """Even a plan that keeps everything needs one, to make room for a block that its profile skipped."""
        plan = self._plan
        if plan is None or self._has_missed or plan.needs_recording:
            return True
        if self._is_partitioned:  # or autograd would hold views of the gathered weights
            return True
        is_tight = plan.needs > SMALL_CALL_SHARE * (self._step.aim or 0) and self._step.budget is not None
        return is_tight and not call.is_traced and not call.blocks.keys() <= set(plan.profile.trace.sections)

    @contextlib.contextmanager
    def following(self, call: Call) -> Iterator[None]:
        plan = None if self._has_missed else self._plan
        if plan and not plan.defers:
            call = dataclasses.replace(call, tiles=False)
        self._profiler.expect_blocks(len(call.blocks), keeps_all=self._plan is not None)
        begin = self._runner.begin_section if self._records else None
        tiles_blocks = plan is None or bool(plan.profile.trace.tiled.inputs)
        with tiling(call, self._thresholds, self._profiler.trace, begin, tiles_blocks) as policy:
            yield
        if policy:
            policy.follow = self._step.monitor.follow  # its backward may meet no other node of the step

    def _profile(self) -> StepProfile:
        trace, device = self._profiler.trace, self._step.device
        settings = self._thresholds, self._host_bytes, self._step.runtime.budget.fills_device
        return StepProfile(trace, self._measured, self._calls, device, *settings, watch=self._step.watch)

    def report(self) -> Plan:
        if self._plan is not None:
            return self._plan.report
        report = self._profile().as_profiled().report
        return dataclasses.replace(report, is_profiling=self._step.budget is not None)

    def result(self, measurement: Measurement) -> Result:
        self._profiler.tracer.end_step()
        if self._runner.has_run_out and self._step.budget_bytes:
            return OutOfMemory(self._step.budget_bytes)
        if self._plan is None:
            self._measured = measurement if measurement.trace else self._measured
            profile = self._profile() if measurement.trace else None
            if profile and self._sized_calls > 1:
                self._refuse_if_infeasible(profile)
            return Finished(measurement.peak, profile)
        allowed = _PLAN_MISS_SHARE * (self._step.aim or self._plan.peak)
        if self._has_missed or self._runner.unplanned_bytes > allowed:
            return PlanMiss()
        is_lighter = self._plan.overrates(measurement)
        return self._step.overrun(measurement) or Finished(measurement.peak, None, is_lighter)

    def _refuse_if_infeasible(self, profile: StepProfile) -> None:
        """Raise if graphs that each fit cannot fit together, even with no other code between them."""
        budget, peak = self._step.budget, profile.measured.peak or 0
        plan = profile.plan(1, budget) if isinstance(budget, int) and peak > budget else None
        if plan and plan.budget and plan.needs - profile.traced.outside_bytes > plan.budget:
            raise infeasible(plan.report, plan.budget, max(plan.needs, peak))

    def explain_peak(self) -> str | None:
        chain = self._profiler.trace.widest_made_whole or max(self._thresholds.wasted.values(), default=None)
        return chain and str(chain)
