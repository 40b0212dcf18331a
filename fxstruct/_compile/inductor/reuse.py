"""Deciding when Inductor may hold a dead buffer in order to reuse it.

Inductor does so while it stays under its own estimate of the peak. That estimate misses scratch memory
and the outputs that the caller holds, and counts the parts of a concatenation twice.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fxstruct._compat import torch_fakes
from fxstruct._compile.inductor.allocations import Half, forward_timeline, read_timeline
from fxstruct._sizes import Size, evaluator


def reuse_below_the_peak(lowering: Any, halves: list[Half]) -> None:
    """Allow each reuse that leaves the peak of the last of `halves` as it is."""
    wrapper, half = lowering.wrapper_code, halves[-1]
    plan_reuse = wrapper.memory_plan_reuse

    def memory_plan_reuse() -> None:
        half.read()
        dims = torch_fakes.size_hints(lowering.sizevars.shape_env)
        timeline = read_timeline(*halves) if len(halves) == 2 else forward_timeline(half)
        room = np.full(half.steps, np.iinfo(np.int64).max)
        for held in (False, True):
            memory = timeline.holding_outputs(held).memory(dims)[-half.steps - 1 :]
            room = np.minimum(room, memory.max() - memory[:-1])
        wrapper.estimate_peak = _Room(room, half, evaluator(dims))
        plan_reuse()

    wrapper.memory_plan_reuse = memory_plan_reuse


class _Room:
    """Stands in for Inductor's estimate. Memory is counted from the peak, so it is never positive."""

    overall_peak_memory = 0

    def __init__(self, room: np.ndarray, half: Half, evaluate: Callable[[Size], int]) -> None:
        self.room, self.half, self.evaluate = room, half, evaluate

    def peak_between(self, free: Any, allocate: Any) -> int:
        between = self.room[free.scheduler_node_index + 1 : allocate.scheduler_node_index]
        return -int(between.min()) if between.size else 0

    def update_peak_between(self, free: Any, allocate: Any) -> None:
        if block := self.half.blocks.get(allocate.node.get_name()):
            steps = slice(free.scheduler_node_index + 1, allocate.scheduler_node_index)
            self.room[steps] -= self.evaluate(block.size)
