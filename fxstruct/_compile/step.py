"""Sharing one budget between all the graph calls of a step, and the eager code between them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxstruct import _torch
from fxstruct._compile.graph import Goal, Graph, margin, posed
from fxstruct.passes import _search
from fxstruct.passes._problem import Beside, Lifetimes
from fxstruct.passes._sizes import Dims
from fxstruct.passes._timeline import Footprint

SHARES = 6  # halvings in the search for how much the earlier graphs may hold
EAGER_TEMPORARIES = 3  # times the largest result, for one eager operator's backward
_VIEWS = (
    "View", "UnsafeView", "Reshape", "Transpose", "TBackward", "Permute", "Expand", "Squeeze", "Unsqueeze",
    "Alias", "RegisterPostBackward", "_DDPSink", "torch::autograd::",
)  # fmt: skip


class Gap(NamedTuple):
    """Eager code between two graphs, estimated from the autograd nodes it left."""

    held: int = 0
    peak: int = 0
    gradients: int = 0


@dataclasses.dataclass
class Call:
    """One call of a graph within a step."""

    graph: Graph
    dims: Dims
    gradients: int  # of the parameters that no earlier call has used
    holds_outputs: bool = False

    @property
    def key(self) -> tuple[Graph, frozenset[Any]]:
        return self.graph, frozenset(self.dims.items())


def surroundings(calls: Sequence[Call], held: Sequence[int], gaps: Sequence[Gap]) -> list[Beside]:
    """What the rest of the step holds during each call. `gaps` has one more entry than `calls`."""
    found = []
    before, after = 0, sum(call.gradients for call in calls) + sum(gap.gradients for gap in gaps)
    for call, own, gap, next_gap in zip(calls, held, gaps, gaps[1:], strict=False):
        before += gap.held
        after -= call.gradients + gap.gradients
        found.append(Beside(before, before + after + next_gap.peak, before + after))
        before += own
    return found


def step_peak(calls: Sequence[Call], footprints: Sequence[Footprint], gaps: Sequence[Gap]) -> int:
    beside = surroundings(calls, [footprint.pause for footprint in footprints], gaps)
    first = gaps[0].peak + sum(call.gradients for call in calls) + sum(gap.gradients for gap in gaps)
    return max(first, *(a + b for pair in zip(footprints, beside, strict=True) for a, b in zip(*pair, strict=True)))


def baseline_footprint(call: Call) -> Footprint:
    model = call.graph.model
    assert model is not None
    problem = model.problem(call.dims)
    return model.timeline(problem, list(range(len(problem.ops)))).holding_outputs(call.holds_outputs).footprint(call.dims)


def share(calls: Sequence[Call], gaps: Sequence[Gap], lean: Sequence[Footprint], budget: int) -> dict[Any, Goal] | None:
    """A goal for each distinct call, so that the step fits `budget`. None if only the leanest plans may.

    Every graph but the last may hold the same share of what it would hold with no recomputation.
    A larger share saves their time and leaves the last less room, so several are tried.
    """
    baseline = functools.cache(lambda key: baseline_footprint(next(c for c in calls if c.key == key)).pause)
    best, low, high = None, 0.0, 1.0
    for attempt in range(SHARES if len(calls) > 1 else 1):
        fraction = (low + high) / 2 if attempt else 1.0
        held = [int(least.pause + fraction * max(0, baseline(c.key) - least.pause)) for c, least in zip(calls, lean, strict=True)]
        goals = _goals(calls, gaps, held, budget)
        cost = _cost(calls, goals, budget)
        if cost < (best[0] if best else math.inf):
            best, low = (cost, goals), fraction
        else:
            high = fraction
        if cost == 0:
            break
    return best[1] if best else None


def _goals(calls: Sequence[Call], gaps: Sequence[Gap], held: Sequence[int], budget: int) -> dict[Any, Goal]:
    goals: dict[Any, Goal] = {}
    for index, (call, beside) in enumerate(zip(calls, surroundings(calls, held, gaps), strict=True)):
        assert call.graph.model is not None
        if index < len(calls) - 1:  # later calls count on it holding no more than its share
            room = budget - 2 * margin(call.graph.model, budget)
            beside = beside._replace(pause=max(beside.pause, room - held[index]))
        earlier = goals.get(call.key, Goal(budget, call.dims, beside, False))
        strictest = Beside(*map(max, beside, earlier.beside))
        goals[call.key] = Goal(budget, call.dims, strictest, earlier.holds_outputs or call.holds_outputs)
    return goals


def _cost(calls: Sequence[Call], goals: dict[Any, Goal], budget: int) -> float:
    total = 0.0
    for key, goal in goals.items():
        model = key[0].model
        problem, limit = posed(model, goal.dims, goal.beside, bool(goal.holds_outputs)), budget - margin(model, budget)
        schedule = _search.cheapest(problem, limit)
        if Lifetimes(problem, schedule).peak > limit:
            return math.inf
        total += problem.extra_cost(schedule) * sum(call.key == key for call in calls)
    return total


def measure_gaps(nodes: Sequence[Any]) -> list[Gap]:
    """The eager code around the compiled `nodes`, in the backward pass that is now running."""
    with torch.autograd.set_multithreading_enabled(False):
        everything = _torch.backward_order()
    compiled = set(map(_torch.sequence_number, nodes))
    sizes: list[list[int]] = [[] for _ in range(len(nodes) + 1)]
    leaves: list[dict[int, int]] = [{} for _ in sizes]
    for node in everything:
        number = _torch.sequence_number(node)
        if number in compiled or hasattr(node, "variable"):
            continue
        gap = sum(number > other for other in compiled)
        if not node.name().startswith(_VIEWS):
            sizes[gap] += (_bytes(layout) for layout in _torch.gradient_layouts(node))
        if _torch.function_of(node) is None or not node.name().startswith(_VIEWS):
            for source, _ in node.next_functions:
                if hasattr(source, "variable"):
                    leaves[gap][id(source.variable)] = source.variable.nbytes
    return [
        Gap(sum(found), sum(found) + EAGER_TEMPORARIES * max(found, default=0), sum(weights.values()))
        for found, weights in zip(sizes, leaves, strict=True)
    ]


def _bytes(layout: Any) -> int:
    try:
        return int(math.prod(layout.shape) * layout.dtype.itemsize)
    except RuntimeError:  # a nested tensor, or an output that takes no gradient
        return 0
