"""The eager executor: it runs a step's calls under a recording, and tells the controller how that went."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from fxstruct._compat import sharding
from fxstruct._config import PLAN_MISS_SHARE, SMALL_CALL_SHARE
from fxstruct._deferred import deferring
from fxstruct._deferred.policy import Start, WholeChain
from fxstruct._eager.blocks import Callee
from fxstruct._eager.compiled_blocks import DynamoBackend, following_blocks
from fxstruct._eager.profile import EagerPlan, EagerProfile
from fxstruct._eager.runner import ActionRunner
from fxstruct._eager.shapes import Shapes, growth
from fxstruct._eager.thresholds import Thresholds
from fxstruct._eager.tiled_blocks import BlockTiling
from fxstruct._errors import warn_once
from fxstruct._ir.cost import ample_tile
from fxstruct._regions.label import Region, RegionCall
from fxstruct._report.plan import Plan
from fxstruct._runtime.budget import guessed_budget
from fxstruct._runtime.controller import Finished, OutOfMemory, PlanMiss, Result, StepSignature
from fxstruct._runtime.device_memory import release_cached_segments
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.step import Step
from fxstruct._runtime.trace import Trace
from fxstruct._structure import tensors_in
from fxstruct._tape import offload, recording
from fxstruct._tiling.compiled import CompilingLauncher
from fxstruct._tiling.function import EagerLauncher


class EagerOptions(NamedTuple):
    """What `limit` was asked for."""

    region: Region
    blocks: Sequence[str]
    offload: bool | int
    defers: bool
    backend: DynamoBackend | None  # compiles each block, or the model if it has none


class EagerExecutor:
    """One step of a limited model: by a plan, or else as a profiling step."""

    def __init__(
        self, options: EagerOptions, signature: StepSignature, weights: Sequence[Tensor], step: Step
    ) -> None:
        self.options, self._step, self._budget = options, step, step.aim
        self._plan = plan = step.cached_plan if isinstance(step.cached_plan, EagerPlan) else None
        self._calls: list[Shapes] = []
        self._made_whole: list[dict[Start, WholeChain]] = []  # for each call, also after it has returned
        self._has_missed = False
        self._is_partitioned = sharding.any_partitioned(weights)
        self._measured = Measurement(None, Trace([]), False, math.inf)
        self._host_bytes = self._usable_host_bytes()
        if plan is not None:
            self._thresholds = plan.profile.thresholds.at(growth(signature.size, plan.profile.size))
        elif isinstance(nearest := step.runtime.controller.nearest_profile(signature), EagerProfile):
            self._thresholds = nearest.thresholds_for(signature.size, self._budget)
        else:
            self._thresholds = Thresholds.first(self._budget or guessed_budget(weights))
        times = plan.growth(signature.size) if plan else 1
        self._runner = ActionRunner(step, plan, times, len(options.blocks), self._host_bytes)
        is_roomy = plan and not plan.needs_recording and self._runner.has_room_to_spare
        if step.runtime.budget.fills_device and step.runtime.controller.has_changed_size and not is_roomy:
            release_cached_segments()

    def _usable_host_bytes(self) -> int:
        step = self._step
        if self.options.offload and offload.link_to(step.device) is None:
            message = f"offloading changes nothing on {step.device.type}, whose memory is the host's."
            warn_once(step.runtime.budget.warned, "offload", message)
            return 0
        return offload.usable_host_bytes(self.options.offload)

    @property
    def needs_trace(self) -> bool:
        return self._plan is None

    @property
    def known_peak(self) -> int | None:
        return self._plan.measured_peak if self._plan else None

    @contextlib.contextmanager
    def calling(self, callee: Callee, arguments: object, shapes: Shapes, is_compiled: bool) -> Iterator[None]:
        """Around one call of the model."""
        plan, runner = self._plan, self._runner
        if plan and self._calls:
            first = plan.profile.scale_of(self._calls[0])
            if (scale := plan.profile.scale_of(shapes, len(self._calls))) > first:
                runner.keep_no_spares()
            if scale > max(plan.scale, first):
                self._has_missed = True
                runner.abandon_plan()
        self._calls.append(shapes)
        followed = None if self._has_missed else plan
        blocks = callee.blocks(self.options.blocks)
        with contextlib.ExitStack() as stack:
            if records := followed is None or self._needs_recording(followed, () if is_compiled else blocks):
                guided = recording.guided(RegionCall(self.options.region), runner, tensors_in(arguments))
                stack.enter_context(runner.running(stack.enter_context(guided)))
            if not is_compiled:  # Dynamo would trace the hooks, and compile again when they change
                stack.enter_context(self._following_blocks(callee, blocks, records, followed))
            elif self._host_bytes:
                message = (
                    "a model that is compiled whole offloads nothing inside its graphs. Compile its blocks, "
                    "or use limit(compile=True)."
                )
                warn_once(self._step.runtime.budget.warned, "offload", message)
            if self.options.defers and not is_compiled and (followed is None or followed.defers):
                stack.enter_context(self._deferring(followed.tile_growth if followed else 1))
            yield
        if self._host_bytes and (link := offload.link_to(self._step.device)):
            link.release_unused(self._host_bytes)

    def _needs_recording(self, plan: EagerPlan, blocks: Iterable[str]) -> bool:
        """Even a plan that keeps everything needs one, to make room for a block that its profile skipped."""
        if self._is_partitioned:  # or autograd would hold views of the gathered weights
            return True
        is_tight = plan.needs > SMALL_CALL_SHARE * (self._budget or 0)
        return plan.needs_recording or (is_tight and not set(plan.profile.trace.sections).issuperset(blocks))

    @contextlib.contextmanager
    def _deferring(self, tile_growth: int) -> Iterator[None]:
        skipped, trace = frozenset(self._thresholds.wasted), self._runner.trace
        with deferring(self._thresholds.wide, self._launcher(tile_growth), skipped) as policy:
            self._made_whole.append(policy.made_whole)
            self._runner.on_shortage = functools.partial(setattr, policy, "launcher", self._launcher())
            yield
        policy.launcher = self._launcher()  # no plan models a loop outside the model
        policy.follow = self._step.monitor.follow  # its backward may meet no other node of the step
        trace.deferred += policy.widths
        trace.declined |= policy.declined
        trace.wasted |= policy.wasted()

    def _launcher(self, growth: int = 1) -> EagerLauncher:
        launcher = CompilingLauncher if self.options.backend else EagerLauncher
        return launcher(2, self._thresholds.tile * growth, ample_tile(self._step.device))

    def _following_blocks(
        self, callee: Callee, blocks: dict[str, nn.Module], records: bool, plan: EagerPlan | None
    ) -> contextlib.AbstractContextManager[None]:
        begin, backend = self._runner.begin_section if records else None, self.options.backend
        if not self.options.defers or (plan and not (plan.defers and plan.profile.trace.tiled.inputs)):
            return following_blocks(blocks, begin, backend)
        growth, done = plan.tile_growth if plan else 1, self._runner.trace.tiled
        tiling = BlockTiling(self._thresholds.hidden, self._launcher(), growth, done)
        return tiling.following(callee, blocks, begin, backend)

    def _profile(self) -> EagerProfile:
        trace, device, is_full = self._runner.trace, self._step.device, self._step.runtime.budget.fills_device
        return EagerProfile(
            trace, self._measured, self._calls, device, self._thresholds, self._host_bytes, is_full
        )

    def report(self) -> Plan:
        if self._plan is not None:
            return self._plan.report
        return dataclasses.replace(self._profile().as_profiled().report, is_profiling=True)

    def result(self, measurement: Measurement) -> Result:
        self._runner.end_step()
        if self._runner.has_run_out and self._step.budget_bytes:
            return OutOfMemory(self._step.budget_bytes)
        if self._plan is None:
            self._measured = measurement if measurement.trace else self._measured
            return Finished(measurement.peak, self._profile() if measurement.trace else None)
        allowed = PLAN_MISS_SHARE * (self._budget or self._plan.peak)
        if self._has_missed or self._runner.unplanned_bytes > allowed:
            return PlanMiss()
        return self._step.overrun(measurement) or Finished(measurement.peak)

    def explain_peak(self, moment: float) -> str | None:
        chains = [chain for found in (self._thresholds.wasted, *self._made_whole) for chain in found.values()]
        return str(max(chains)) if chains else None

    def refuse_if_infeasible(self, measurement: Measurement) -> None:
        """An eager step that goes over has run all the same, so it only warns."""
