"""A compiled step's profile and plans, as the controller sees them."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Sequence

from torch.autograd.graph import Node

from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import CallSize, GraphCall, baseline_peak, plan_step, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._config import COMPILE_STEPS, MEASURING_GRAIN, UNSEEN_SCRATCH
from fxstruct._ir.cost import machine_of
from fxstruct._ir.timeline import Footprint
from fxstruct._planner.graph import RestOfStep
from fxstruct._runtime.controller import CachedPlan
from fxstruct._runtime.trace import Trace
from fxstruct._sizes import Dims


@dataclasses.dataclass(eq=False)
class Ran:
    """One call of a graph, with the times of its forward and backward."""

    call: GraphCall
    variant: Variant
    node: "weakref.ref[Node]"
    accumulates: bool  # its parameters had gradients already
    start: float
    end: float
    backward_start: float = math.inf
    backward_end: float = math.inf

    @property
    def footprint(self) -> Footprint:
        return self.variant.footprint(self.call.dims, self.call.holds_outputs)


@dataclasses.dataclass(eq=False)
class CompiledProfile:
    """The graph calls of a measured step. Its size is that of its first call."""

    calls: Sequence[GraphCall]
    planning_steps = COMPILE_STEPS

    @staticmethod
    def measured(ran: Sequence[Ran], trace: Trace, budget: int) -> "CompiledProfile":
        return CompiledProfile(_with_surroundings(ran, trace, budget))

    @property
    def size(self) -> CallSize:
        return self.calls[0].size

    @functools.cached_property
    def baseline_peak(self) -> int:
        return baseline_peak(self.calls)

    def scale_of(self, size: CallSize) -> float:
        variants = self.calls[0].variants
        return 1.0 if size == self.size else variants.baseline_peak(size) / variants.baseline_peak(self.size)

    def plain_plan(self, size: CallSize, budget: int) -> None:
        """Even a plan that recomputes nothing has to be compiled."""

    def plan(self, scale: float, budget: int | None) -> "CompiledPlan":
        """A graph is compiled for the sizes that were measured, whatever the `scale`."""
        assert budget is not None
        chosen = plan_step(self.calls, budget)
        return self.plan_with([chosen[call.key] for call in self.calls], budget)

    def plan_with(self, variants: Sequence[Variant], budget: int) -> "CompiledPlan":
        footprints = [v.footprint(c.dims, c.holds_outputs) for c, v in zip(self.calls, variants, strict=True)]
        peak = step_peak(self.calls, footprints)
        return CompiledPlan(
            profile=self,
            budget=budget,
            peak=peak,
            needs=machine_of(variants[0].model.device).budget_for(peak),
            is_free=not any(variant.decision.plan.seconds for variant in variants),
            variants=variants,
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class CompiledPlan(CachedPlan):
    profile: CompiledProfile
    variants: Sequence[Variant]  # one for each call

    def growth(self, size: CallSize) -> float:
        return self.growth_of_call(0, self.profile.calls[0].variants, dict(size))

    def growth_of_call(self, position: int, variants: Variants, dims: Dims) -> float:
        """How many times larger a call is than the one that was planned for at this position."""
        if position >= len(self.variants):
            return math.inf
        call, variant = self.profile.calls[position], self.variants[position]
        if call.variants is not variants or not variant.accepts(dims):
            return math.inf
        now, planned = (variant.footprint(sizes, call.holds_outputs) for sizes in (dims, call.dims))
        return max(size / max(other, 1) for size, other in zip(now, planned, strict=True))

    def needs_at(self, growth: float) -> float:
        """A graph's own growth is exact, but no graph shows how the code around it grows."""
        first, *others = self.profile.calls
        is_alone = not others and not any(first.surroundings or ())
        return self.needs * max(growth, 1) if is_alone else super().needs_at(growth)


def _with_surroundings(ran: Sequence[Ran], trace: Trace, budget: int) -> list[GraphCall]:
    """The calls, each with all that the trace holds beyond the graphs' own plans."""
    grain, calls = max(int(MEASURING_GRAIN * budget), 1), []
    before, later_gradients = 0, sum(entry.call.gradients for entry in ran)
    for entry, following in zip(ran, [*ran[1:], None], strict=True):
        later_gradients -= entry.call.gradients
        own = entry.footprint if trace.is_exact else Footprint(0, 0, 0)
        waits = (
            [(entry.end, following.start), (following.backward_end, entry.backward_start)]
            if following
            else [(entry.end, entry.backward_start)]
        )
        forward = trace.highest(entry.start, entry.end) - own.forward
        boundary = (
            max(_highest(trace, *wait) for wait in waits if wait[0] <= wait[1] and wait[0] < math.inf)
            - own.boundary
        )
        backward = trace.highest(entry.backward_start, entry.backward_end) - own.backward
        # The next such step may have to make the gradients that this one only added to.
        unseen = later_gradients if entry.accumulates or not trace.is_exact else 0
        sizes = (forward - before, boundary - before + unseen, backward - before + unseen)
        around = RestOfStep(*(max(0, math.ceil(size / grain - 0.1)) * grain for size in sizes))
        calls.append(dataclasses.replace(entry.call, surroundings=around))
        before += own.boundary
    return calls


def _highest(trace: Trace, start: float, end: float) -> int:
    highest = trace.highest(start, end)
    return highest + (
        0 if trace.is_exact else (UNSEEN_SCRATCH - 1) * (highest - max(map(trace.level, (start, end))))
    )
