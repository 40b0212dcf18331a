"""When each allocation of a step is made and freed."""

import dataclasses
import enum
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import sympy

from fxstruct._ir.origin import Origin
from fxstruct._sizes import Dims, Size, evaluator


class Use(enum.Enum):
    ACTIVATION = "activation"
    OUTPUT = "output"
    RECOMPUTED = "recomputed"
    TEMPORARY = "temporary"
    GRADIENT = "gradient"


class Allocation(NamedTuple):
    size: Size
    start: int
    end: int  # the last step at which it is live
    use: Use
    origin: Origin


class Footprint(NamedTuple):
    """The most bytes in use during each phase."""

    forward: int
    boundary: int
    backward: int

    @property
    def peak(self) -> int:
        return max(self)


@dataclasses.dataclass(frozen=True)
class Timeline:
    allocations: list[Allocation]
    boundary: int
    steps: int

    def holding_outputs(self, held: bool = True) -> "Timeline":
        """The timeline of a caller that keeps the forward's outputs until backward has ended."""
        if not held:
            return self
        kept = [a._replace(end=self.steps - 1) if a.use is Use.OUTPUT else a for a in self.allocations]
        return dataclasses.replace(self, allocations=kept)

    def renamed(self, names: Mapping[sympy.Symbol, sympy.Expr]) -> "Timeline":
        rename = functools.cache(lambda size: size.xreplace(names) if isinstance(size, sympy.Basic) else size)
        return dataclasses.replace(
            self, allocations=[a._replace(size=rename(a.size)) for a in self.allocations]
        )

    def memory(self, dims: Dims) -> np.ndarray:
        evaluate = evaluator(dims)
        change = [0] * (self.steps + 1)
        for allocation in self.allocations:
            size = evaluate(allocation.size)
            change[allocation.start] += size
            change[allocation.end + 1] -= size
        return np.cumsum(np.array(change[:-1], np.int64))

    def footprint(self, dims: Dims) -> Footprint:
        memory, boundary = self.memory(dims), self.boundary
        return Footprint(
            int(memory[: boundary + 1].max()), int(memory[boundary]), int(memory[boundary:].max())
        )

    def at_peak(self, dims: Dims) -> list[Allocation]:
        step = int(self.memory(dims).argmax())
        return [allocation for allocation in self.allocations if allocation.start <= step <= allocation.end]

    def formula_at_peak(self, dims: Dims) -> sympy.Expr:
        return sympy.expand(sympy.Add(*(allocation.size for allocation in self.at_peak(dims))))


def nested(timelines: Sequence[Timeline]) -> Timeline:
    """Graphs called one after another: their forwards in order, then their backwards in reverse."""
    inner = timelines[-1]
    for outer in reversed(timelines[:-1]):
        # The outer graph's outputs are the inner's inputs, so they last until its backward is over.
        moved = [
            a._replace(
                start=a.start + inner.steps if a.start > outer.boundary else a.start,
                end=a.end + inner.steps if a.end >= outer.boundary else a.end,
                use=Use.ACTIVATION if a.use is Use.OUTPUT else a.use,
            )
            for a in outer.allocations
        ]
        steps = outer.steps + inner.steps
        handed_on = Counter(a.size for a in outer.allocations if a.use is Use.OUTPUT)
        for a in reversed(inner.allocations):
            # Gradients of activations are the outer graph's tangents, which it counts itself.
            lasts = a.use is Use.GRADIENT
            if lasts and handed_on[a.size]:
                handed_on[a.size] -= 1
                lasts, a = False, a._replace(use=Use.TEMPORARY)
            moved.append(
                a._replace(start=a.start + outer.boundary, end=steps - 1 if lasts else a.end + outer.boundary)
            )
        inner = Timeline(moved, outer.boundary + inner.boundary, steps)
    return inner
