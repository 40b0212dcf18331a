"""The compiled executor: for each call of a graph, a variant that keeps the whole step within the budget.

A step that has not been seen before runs on minimum-memory variants, unless a single graph evidently is
all of it. Its profile then shows what the step consists of, and later steps share the budget out.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._budget import Parsed
from fxstruct._compat import torch_callers, torch_dynamo, torch_engine, torch_modes
from fxstruct._compile import overruns
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Run, Variant
from fxstruct._compile.profile import CompiledPlan, CompiledProfile, Ran
from fxstruct._compile.sharing import GraphCall, first_goal
from fxstruct._compile.variants import Variants
from fxstruct._ir.planning import Goal
from fxstruct._regions import policy
from fxstruct._report.plan import Plan, combined
from fxstruct._runtime.budget import StepBudget
from fxstruct._runtime.controller import Finished, PlanMiss, Result, StepSignature
from fxstruct._runtime.live import activations_behind
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.step import Runtime, Step, limited_step, note_use
from fxstruct._runtime.trace import now
from fxstruct._tape import recording


class CompiledExecutor:
    """The graph calls of one step."""

    def __init__(self, first: GraphCall | None, step: Step) -> None:
        self._step, self._first = step, first
        self._plan = step.cached_plan if isinstance(step.cached_plan, CompiledPlan) else None
        self._shares_budget = first is not None and step.budget not in (None, "min")
        self._leaves: set[int] = set()  # the parameters that earlier calls have used
        self._has_missed = False
        self.ran: list[Ran] = []

    @property
    def needs_trace(self) -> bool:
        return self._shares_budget and self._plan is None

    @property
    def known_peak(self) -> int | None:
        if self._plan:
            return self._plan.measured_peak
        latest = self._first and self._first.variants.latest.get(self._first.size)
        return latest.plan.measured_peak_bytes if latest and not self._shares_budget else None

    def run(self, call: GraphCall, args: Sequence[object]) -> Any:
        step = self._step
        leaves = {id(a): a for a in args if isinstance(a, Tensor) and a.requires_grad and a.is_leaf}
        call.gradients = sum(leaves[key].nbytes for key in leaves.keys() - self._leaves)
        self._leaves.update(leaves)
        with step.calling():
            with step.runtime.lock:
                variant = call.variants.latest[call.size] = self._variant_for(call, args)
            self._check(call, variant)
            start = now()
            with _left_to_the_graph(step):
                outputs = variant.run(*args)
            if (node := torch_engine.compiled_node(outputs)) is not None:
                accumulates = any(leaf.grad is not None for leaf in leaves.values())
                self.ran.append(entry := Ran(call, variant, weakref.ref(node), accumulates, start, now()))
                results = [weakref.ref(t) for t in outputs if isinstance(t, Tensor) and t.dim()]
                node.register_prehook(step.monitor.link())
                node.register_prehook(functools.partial(_before_backward, step, entry, results))
                node.register_hook(functools.partial(_after_backward, step, entry))
        return outputs

    def _variant_for(self, call: GraphCall, args: Sequence[object]) -> Variant:
        step, plan, variants, position = self._step, self._plan, call.variants, len(self.ran)
        if step.budget is None:
            return variants.for_goal(Goal(None, variants.compiled[0].goal.dims))
        if step.budget == "min":
            variant = variants.for_goal(goal_of_unknown_call(step.runtime, variants.graph, args))
        elif plan and plan.serves(plan.growth_of_call(position, variants, call.dims), step.budget_bytes):
            variant = plan.variants[position]
        else:
            self._has_missed = plan is not None
            variant = self._unplanned_variant(call)
        return variant if variant.accepts(call.dims) else variants.compiled[0]  # Dynamo's guards vouch for it

    def _unplanned_variant(self, call: GraphCall) -> Variant:
        variants, budget = call.variants, self._step.budget
        first, known = variants.compiled[0], self._step.runtime.controller.nearest_profile
        if (
            not self.ran
            and not known(StepSignature(variants, call.size))
            and first.goal[:2] == (budget, call.dims)
        ):
            return first  # it has just been compiled for this very call
        variant = variants.for_goal(Goal.fallback(call.dims))
        if isinstance(budget, int) and variant.footprint(call.dims, False).peak > budget and not self.ran:
            return variants.for_goal(first_goal(budget, call.dims, True))  # one for its own size may yet fit
        return variant

    def _check(self, call: GraphCall, variant: Variant) -> None:
        if isinstance(budget := self._step.budget, int):
            call.variants.revise(variant, budget_bytes=budget)
            overruns.check_call(call.variants, variant, call.dims, budget)
        elif not self.ran and not variant.goal.rest_is_unknown and variant.plan.budget_bytes:
            overruns.check_call(call.variants, variant, call.dims, variant.plan.budget_bytes)

    def report(self) -> Plan | None:
        if len(self.ran) == 1:
            variant, dims = self.ran[0].variant, self.ran[0].call.dims
            return dataclasses.replace(variant.plan, dims=variant.model.all_dims(dims))
        return combined([(e.variant.plan, e.call.dims, {}) for e in self.ran], None) if self.ran else None

    def result(self, measurement: Measurement) -> Result:
        step, ran, trace = self._step, self.ran, measurement.trace
        for entry in ran:
            entry.call.variants.revise(entry.variant, measured_peak_bytes=step.measured_peak)
        if self._plan and not self._has_missed:
            return step.overrun(measurement) or Finished(measurement.peak)
        if not ran or not self._shares_budget or trace is None:
            return PlanMiss() if self._has_missed else Finished(measurement.peak)
        budget = step.budget_bytes or ran[0].variant.plan.budget_bytes
        profile = CompiledProfile.measured(ran, trace, budget or trace.peak)
        if self._has_missed:
            return PlanMiss(profile)
        if not budget or trace.peak > budget or any(entry.variant.goal.rest_is_unknown for entry in ran):
            return Finished(measurement.peak, profile)
        plan = profile.plan_with([entry.variant for entry in ran], budget)
        plan.needs, plan.measured_peak = min(plan.needs, budget), step.measured_peak
        return Finished(measurement.peak, profile, plan)

    def explain_peak(self, moment: float) -> str | None:
        spans = [span for e in self.ran for span in ((e.start, e.end), (e.backward_start, e.backward_end))]
        if not spans or any(start <= moment <= end for start, end in spans):
            return None
        return "The peak was outside the compiled graphs, where only fxstruct.limit can recompute"

    def refuse_if_infeasible(self, measurement: Measurement) -> None:
        budget = self._step.budget_bytes
        if self.ran and budget and (measurement.peak or budget + 1) > budget:
            overruns.check_step([entry.call for entry in self.ran], [e.variant for e in self.ran], budget)


def run_graph(runtime: Runtime, variants: Variants, args: Sequence[object]) -> Any:
    """Run one call of a graph as part of the current step, or begin a step with it."""
    call = GraphCall(variants, variants.graph.dims_of(args), 0)
    if not _is_training():  # a second run has to save what the first did
        return variants.latest.get(call.size, variants.compiled[0]).run(*args)
    step = limited_step() or runtime.open_step() or runtime.new_step(_device_of(args), _budget(runtime, args))
    is_new = not step.executors
    executor = step.executor(CompiledExecutor) or step.join(
        StepSignature(variants, call.size), functools.partial(CompiledExecutor, call)
    )
    if is_new:
        if step.budget_bytes is None or not step.resident.between_steps or step.device.type == "cpu":
            step.monitor.adopt(activations_behind(step.device, (a for a in args if isinstance(a, Tensor))))
        parameter = next((arg for arg in args if isinstance(arg, nn.Parameter)), None)
        note_use(
            step, *(owner for owner in (torch_callers.outermost_caller(), parameter) if owner is not None)
        )
    return executor.run(call, args)


def run_without_backward(runtime: Runtime, run: Run, args: Sequence[object]) -> Any:
    """A frozen part has nothing to plan. But one that begins a step may be over the budget by itself."""
    if runtime.budget.is_unlimited or not _is_training() or limited_step() or runtime.open_step():
        return run(*args)
    step = Step(runtime, _device_of(args), _budget(runtime, args))
    step.join(StepSignature(None, None), functools.partial(CompiledExecutor, None))
    with step.calling():
        outputs = run(*args)
        measurement = step.monitor.measurement()
    step.check(measurement)
    return outputs


def pending_calls(runtime: Runtime) -> list[Ran]:
    """This thread's graph calls that wait for their backward."""
    step = limited_step() or runtime.open_step()
    executor = step and step.executor(CompiledExecutor)
    return [entry for entry in executor.ran if entry.node() is not None] if executor else []


def budget_now(runtime: Runtime, args: Sequence[object]) -> Parsed | None:
    step = limited_step() or runtime.open_step()
    return step.budget if step else _budget(runtime, args).budget


def _budget(runtime: Runtime, args: Sequence[object]) -> StepBudget:
    left = runtime.budget.for_step if torch.is_grad_enabled() else runtime.budget.for_call
    return left(_device_of(args), lambda: _weights(args))


def goal_of_unknown_call(runtime: Runtime, graph: DynamoGraph, args: Sequence[object]) -> Goal:
    """The goal for a call that no profile accounts for."""
    budget = budget_now(runtime, args)
    upstream = any(isinstance(arg, Tensor) and not arg.is_leaf for arg in args)
    is_whole_step = graph.returns_loss and not (graph.ends_in_break or upstream or pending_calls(runtime))
    if graph.sources and runtime.controller.has_profiles and budget != "min":
        is_whole_step = False  # sizes vary, and the fallback serves them all until one is common
    return first_goal(budget, graph.dims_of(args), is_whole_step)


def _is_training() -> bool:
    """False when DDP tries a piece on fake tensors, and when stock checkpointing runs a block again."""
    traces = torch_dynamo.TracingContext.try_get() is not None or torch_modes.is_tracing()
    return torch.is_grad_enabled() and not traces and not torch_engine.in_backward()


def _device_of(args: Sequence[object]) -> torch.device:
    devices = (arg.device for arg in args if isinstance(arg, Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _weights(args: Sequence[object]) -> list[Tensor]:
    owner = torch_callers.outermost_caller()
    whole = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
    return [*whole, *(arg for arg in args if isinstance(arg, nn.Parameter))]


@contextlib.contextmanager
def _left_to_the_graph(step: Step) -> Iterator[None]:
    """Its plan accounts for its memory, so a limit's recording drops none, and no log counts it."""
    tape = recording.current() if limited_step() else None
    step.monitor.log.is_paused = True
    try:
        with tape.keeping(policy.save_everything) if tape else contextlib.nullcontext():
            yield
    finally:
        step.monitor.log.is_paused = False


def _before_backward(step: Step, entry: Ran, results: "list[weakref.ref[Tensor]]", _: object) -> None:
    entry.call.holds_outputs = any(result() is not None for result in results)
    entry.call.variants.revise(entry.variant, holds_outputs=entry.call.holds_outputs)
    entry.backward_start, step.monitor.log.is_paused = now(), True


def _after_backward(step: Step, entry: Ran, *gradients: object) -> None:
    entry.backward_end, step.monitor.log.is_paused = now(), False
