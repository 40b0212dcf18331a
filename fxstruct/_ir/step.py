"""The model of a step, as plain data: a planning graph at any size, and a schedule as a timeline."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fxstruct._ir.cost import Rates, rates_for
from fxstruct._ir.cost import seconds as kernel_seconds
from fxstruct._ir.origin import Origin
from fxstruct._ir.timeline import Allocation, Timeline, Use
from fxstruct._planner.actions import MemoryPlan
from fxstruct._planner.checkpoints import interior
from fxstruct._planner.graph import Labels, Lifetimes, Op, StepGraph, Tape
from fxstruct._sizes import Dims, Size, evaluator

_BLOCK_INDEX = re.compile(r"\.\d+\b|^\d+\b")


class OperatorCost(NamedTuple):
    """What an operator's time is made of, beside moving its buffers."""

    flops: Size = 0
    half: bool = False  # in 16 bits or fewer
    arithmetic: tuple[Size, ...] = ()  # element-wise work, in additions
    input_bytes: tuple[Size, ...] = ()  # read from tensors that are not buffers, such as weights
    launches: int = 1


class StepOp(NamedTuple):
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    cost: Any = None  # an `OperatorCost`, or seconds where they are known; None takes no time
    recomputable: bool = False
    workspace: Size = 0
    in_place: bool = False
    origin: Origin = Origin("")
    loop: tuple[str, bool] | None = None  # the key and phase of a loop over tiles

    def seconds(self, rates: Rates, sizes: Sequence[int], evaluate: Callable[[Size], int]) -> float:
        if not isinstance(self.cost, OperatorCost):
            return self.cost or 0.0
        flops, half, arithmetic, input_bytes, launches = self.cost
        moved = sum(sizes[buffer] for buffer in self.reads + self.writes) + sum(map(evaluate, input_bytes))
        running = kernel_seconds(rates, evaluate(flops), half, sum(map(evaluate, arithmetic)), moved)
        return running + (launches - 1) * rates.launch


class Buffer(NamedTuple):
    size: Size
    origin: Origin


@dataclasses.dataclass(frozen=True, eq=False)
class StepModel:
    """Numbered operators and buffers, whose sizes may be symbolic. It holds no graph, and pickles.

    `ops[boundary]` reads the forward's outputs, the next operator writes their gradients, and the last
    reads whatever outlives backward.
    """

    ops: Sequence[StepOp]
    buffers: Sequence[Buffer]
    boundary: int
    outputs: frozenset[int]
    gradients: frozenset[int]
    regions: Sequence[tuple[object, ...] | None]  # for each forward operator: its calls, outermost first
    device: torch.device
    fuses: bool = False  # a compiler will schedule it, and may allocate a little differently
    hidden_dims: Dims = dataclasses.field(default_factory=dict)  # sizes that no input shows
    has_unbounded_sizes: bool = False
    tape: Tape | None = None  # of an eager step
    _latest: dict[object, StepGraph] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def all_dims(self, dims: Dims) -> Dims:
        return {**self.hidden_dims, **dims}

    def graph(self, dims: Dims) -> StepGraph:
        dims = self.all_dims(dims)
        key = frozenset(dims.items())
        if (graph := self._latest.get(key)) is None:
            self._latest.clear()
            graph = self._latest[key] = self._graph(evaluator(dims))
        return graph

    def _graph(self, evaluate: Callable[[Size], int]) -> StepGraph:
        sizes = [evaluate(buffer.size) for buffer in self.buffers]
        rates = rates_for(self.device)
        ops = [
            Op(
                op.reads,
                op.writes,
                op.seconds(rates, sizes, evaluate),
                op.recomputable,
                evaluate(op.workspace),
                op.in_place,
            )
            for op in self.ops
        ]
        if self.tape:
            return StepGraph(ops, sizes, self.boundary, tape=self.tape)
        outermost = [calls[0] if calls else None for calls in self.regions]
        inside = frozenset(interior(StepGraph(ops, sizes, self.boundary), outermost))
        segmentations = [self.regions, *self._blocks()]
        return StepGraph(ops, sizes, self.boundary, must_recompute=inside, segmentations=segmentations)

    def _blocks(self) -> list[Labels]:
        """The forward cut at numbered modules: at the stages, at the blocks in them, and so on."""
        paths = [op.origin.module for op in self.ops[: self.boundary]]
        prefixes = [[path[: match.end()] for match in _BLOCK_INDEX.finditer(path)] for path in paths]
        levels: list[Labels] = []
        for depth in range(min(2, max(map(len, prefixes), default=0))):
            labels, current = [], None
            for path, found in zip(paths, prefixes, strict=True):
                if path:  # Inductor's rewrites lose the module, and stay with their neighbours
                    current = found[min(depth, len(found) - 1)] if found else None
                labels.append(current)
            levels.append(labels)
        return levels

    def baseline(self, dims: Dims) -> Timeline:
        """The timeline with nothing recomputed."""
        return self.timeline(dims, MemoryPlan(list(range(len(self.ops))), 0, 0))

    def timeline(self, dims: Dims, plan: MemoryPlan) -> Timeline:
        schedule, absences = plan.schedule, plan.absences()
        lives = Lifetimes(self.graph(dims), schedule)
        overwritten = set(lives.overwritten.values())
        allocations = []
        for copy, buffer in enumerate(lives.buffer):
            (size, origin), birth = self.buffers[buffer], lives.birth[copy]
            if birth < self.boundary:
                use = Use.OUTPUT if buffer in self.outputs else Use.ACTIVATION
            elif schedule[birth] < self.boundary:
                use = Use.RECOMPUTED
            else:
                use = Use.GRADIENT if buffer in self.gradients else Use.TEMPORARY
            if size != 0:
                end = lives.death[copy] - (copy in overwritten)
                if (away := absences.pop(buffer, None)) is not None:
                    allocations.append(Allocation(size, birth, away.start - 1, use, origin))
                    birth = away.stop
                allocations.append(Allocation(size, birth, end, use, origin))
        for step, index in enumerate(schedule):
            if (op := self.ops[index]).workspace != 0:
                allocations.append(Allocation(op.workspace, step, step, Use.TEMPORARY, op.origin))
        return Timeline(allocations, self.boundary, len(schedule))
