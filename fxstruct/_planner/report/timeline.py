"""When each allocation of a step is made and freed, and its peak as a formula in the dynamic sizes."""

import bisect
import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy

from fxstruct._planner.actions import MemoryPlan
from fxstruct._planner.graph import Lifetimes, Origin, StepGraph
from fxstruct._sizes import Dims, Size, evaluator

_ACCURACY = 0.99  # the share of the peak that a formula must reach at each probe, or it gets another term


class Use(enum.Enum):
    ACTIVATION = "activation"
    OUTPUT = "output"  # this and the last are only in plans up to format 3
    RECOMPUTED = "recomputed"
    TEMPORARY = "temporary"
    GRADIENT = "gradient"


class Allocation(NamedTuple):
    size: Size
    start: int
    end: int  # the last step at which it is live
    use: Use
    origin: Origin


@dataclasses.dataclass(frozen=True)
class Timeline:
    allocations: list[Allocation]
    boundary: int
    steps: int

    def holding_outputs(self) -> "Timeline":
        """The timeline of a caller that keeps the forward's outputs until backward has ended."""
        kept = [a._replace(end=self.steps - 1) if a.use is Use.OUTPUT else a for a in self.allocations]
        return dataclasses.replace(self, allocations=kept)

    def holding(self, size: Size, start: int, what: str) -> "Timeline":
        """The timeline with `size` more bytes from `start` to its end."""
        more = Allocation(size, start, self.steps - 1, Use.ACTIVATION, Origin(what))
        return dataclasses.replace(self, allocations=[*self.allocations, more])

    def memory(self, dims: Dims) -> np.ndarray:
        evaluate = evaluator(dims)
        change = [0] * (self.steps + 1)
        for allocation in self.allocations:
            size = evaluate(allocation.size)
            change[allocation.start] += size
            change[allocation.end + 1] -= size
        return np.cumsum(np.array(change[:-1], np.int64))

    def peak(self, dims: Dims) -> int:
        return int(self.memory(dims).max())

    def at_peak(self, dims: Dims) -> list[Allocation]:
        step = int(self.memory(dims).argmax())
        return [a for a in self.allocations if a.start <= step <= a.end and a.size]

    def formula_at_peak(self, dims: Dims) -> sympy.Expr:
        return sympy.expand(sympy.Add(*(allocation.size for allocation in self.at_peak(dims))))


def timeline_of(graph: StepGraph, plan: MemoryPlan) -> Timeline:
    """The allocations of a plan. Graphs that differ only in their sizes give them in one order."""
    schedule, absences, boundary = plan.schedule, plan.absences(), graph.boundary
    lives = Lifetimes(graph, schedule, graph.tape.lasting - plan.dropped)
    overwritten, allocations = set(lives.overwritten.values()), []
    for copy, (buffer, birth, size) in enumerate(zip(lives.buffer, lives.birth, lives.size, strict=True)):
        origin = graph.ops[schedule[birth]].origin
        use = Use.RECOMPUTED if schedule[birth] < boundary else Use.TEMPORARY
        use = Use.ACTIVATION if birth < boundary else use
        if (away := absences.pop(buffer, None)) is not None:
            allocations.append(Allocation(size, birth, away.start - 1, use, origin))
            birth = away.stop
        allocations.append(Allocation(size, birth, lives.death[copy] - (copy in overwritten), use, origin))
    ops = enumerate(map(graph.ops.__getitem__, schedule))
    allocations += (Allocation(op.workspace, step, step, Use.TEMPORARY, op.origin) for step, op in ops)
    return Timeline(allocations, boundary, len(schedule))


def formula_of(timeline: Timeline, example: Dims) -> sympy.Expr:
    """Return the peak in terms of the dynamic sizes: the maximum of its formulas at several scales."""
    # The step at which memory peaks moves as sizes change, so several sizes each offer one.
    scales = itertools.product((0, 1, 4, 32, 4096), repeat=min(len(example), 3))
    probes = [
        {symbol: max(1, size * scale[min(i, 2)]) for i, (symbol, size) in enumerate(example.items())}
        for scale in scales
    ]
    peaks = [(dims, timeline.peak(dims)) for dims in (example, *probes)]
    terms: list[sympy.Expr] = []
    for dims, peak in peaks:
        if all(evaluator(dims)(term) < _ACCURACY * peak for term in terms):
            terms.append(timeline.formula_at_peak(dims))
    return sympy.Max(*terms, evaluate=False) if len(terms) > 1 else terms[0]


def largest_size(fits: Callable[[int], bool]) -> int:
    """The largest size that `fits`, or 0."""
    return bisect.bisect(range(1, 2**31 + 1), False, key=lambda size: not fits(size))


def interpolated(samples: Mapping[tuple[int, ...], Timeline], symbols: Sequence[sympy.Symbol]) -> Timeline:
    """One plan's timeline with each size as a polynomial, from its timelines on a grid of sizes."""
    axes = [set(axis) for axis in zip(*samples, strict=True)]

    def basis(point: tuple[int, ...]) -> sympy.Expr:
        """Lagrange's polynomial, which is 1 at `point` and 0 on the rest of the grid."""
        along = zip(symbols, point, axes, strict=True)
        return sympy.prod((s - other) / (own - other) for s, own, axis in along for other in axis - {own})

    bases = [sympy.expand(basis(point)) for point in samples]

    @functools.cache
    def polynomial(*sizes: int) -> Size:
        return sizes[0] if len(set(sizes)) == 1 else sympy.Add(*map(operator.mul, bases, sizes))

    alike = zip(*(timeline.allocations for timeline in samples.values()), strict=True)
    allocations = [same[0]._replace(size=polynomial(*(a.size for a in same))) for same in alike]
    return dataclasses.replace(next(iter(samples.values())), allocations=allocations)
