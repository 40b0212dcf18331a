"""Deciding when Inductor may hold a dead buffer in order to reuse it.

Inductor does so while it stays under its own estimate of the peak. That estimate misses scratch memory
and the outputs that the caller holds, and counts the parts of a concatenation twice.
"""

from typing import Any

import numpy as np

from fxstruct._compat import torch_fakes
from fxstruct._compat.torch_inductor import optional
from fxstruct._compile.inductor.allocations import LoweredGraph, forward_timeline, read_timeline
from fxstruct._sizes import Dims, evaluator

_PURPOSE = "choose which buffers are reused"


def reuse_below_the_peak(lowering: Any, graphs: list[LoweredGraph]) -> None:
    """Allow each reuse that leaves the peak of the last of `graphs` as it is."""

    def memory_plan_reuse() -> None:
        with optional(_PURPOSE):
            wrapper.estimate_peak = _Room(graphs, torch_fakes.size_hints(lowering.sizevars.shape_env))
        plan_reuse()

    with optional(_PURPOSE):
        wrapper = lowering.wrapper_code
        plan_reuse, wrapper.memory_plan_reuse = wrapper.memory_plan_reuse, memory_plan_reuse


class _Room:
    """Stands in for Inductor's estimate. Memory is counted from the peak, so it is never positive."""

    overall_peak_memory = 0

    def __init__(self, graphs: list[LoweredGraph], dims: Dims) -> None:
        self.graph, self.evaluate = graphs[-1], evaluator(dims)
        self.graph.read()
        timeline = read_timeline(*graphs) if len(graphs) == 2 else forward_timeline(self.graph)
        levels = (
            timeline.holding_outputs(held).memory(dims)[-self.graph.steps - 1 :] for held in (False, True)
        )
        self.room = np.minimum(*(level.max() - level[:-1] for level in levels))  # at each step

    def peak_between(self, free: Any, allocate: Any) -> int:
        between = self.room[_steps_between(free, allocate)]
        return -int(between.min()) if between.size else 0

    def update_peak_between(self, free: Any, allocate: Any) -> None:
        if block := self.graph.blocks.get(allocate.node.get_name()):
            self.room[_steps_between(free, allocate)] -= self.evaluate(block.size)


def _steps_between(free: Any, allocate: Any) -> slice:
    with optional(_PURPOSE):
        return slice(free.scheduler_node_index + 1, allocate.scheduler_node_index)
    return slice(0)  # with no steps to show room, the reuse is refused
