"""The graph calls of one step as they ran, and what the step's trace shows around each."""

import dataclasses
import math
import weakref
from collections.abc import Sequence

from torch.autograd.graph import Node

from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import GraphCall
from fxstruct._ir.timeline import Footprint
from fxstruct._planner.graph import RestOfStep
from fxstruct._runtime.trace import Trace

GRAINS = 400  # in a budget. Measurements are rounded to these, so that a restart asks for the same plans
UNSEEN = 2  # times its results: what eager code is allowed where its kernels' scratch cannot be seen


@dataclasses.dataclass(eq=False)
class Ran:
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


def with_surroundings(ran: Sequence[Ran], trace: Trace, budget: int) -> list[GraphCall]:
    """The calls, each with all that the trace holds beyond the graphs' own plans."""
    grain, calls = max(budget // GRAINS, 1), []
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
    return highest + (0 if trace.is_exact else (UNSEEN - 1) * (highest - max(map(trace.level, (start, end)))))
