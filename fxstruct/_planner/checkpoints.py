"""Where to put checkpoints, and the schedules that recompute the segments between them.

This is the one home of the square-root rule: n equal steps need about sqrt(n) checkpoints.
"""

import math
from collections.abc import Set

from fxstruct._config import CHECKPOINT_GAIN
from fxstruct._planner.graph import Schedule, StepGraph

_SEGMENT_SHARE = 0.4  # of the budget: what one part of a block may drop


def on_demand(graph: StepGraph, dropped: Set[int], boundaries: Set[int]) -> Schedule:
    """The schedule of a tape, which replays each `dropped` buffer when backward reads it.

    Of the buffers met on the way, a replay holds the block `boundaries`, and whatever backward reads
    from after the last of those.
    """
    ops, producers, boundary = graph.ops, graph.producers(), graph.boundary
    last_read = {buffer: index for index in range(boundary + 1, len(ops)) for buffer in ops[index].reads}
    last_read |= dict.fromkeys(boundaries, len(ops))
    restored: set[int] = set()
    schedule = list(range(boundary + 1))
    for index in range(boundary + 1, len(ops)):
        chain: set[int] = set()
        met: set[int] = set()  # the boundaries that the chain passes through
        pending = list(ops[index].reads)
        while pending:
            buffer = pending.pop()
            if buffer in dropped and (buffer not in restored or last_read.get(buffer, 0) < index):
                if buffer in boundaries:
                    met.add(buffer)
                if producers[buffer] not in chain:
                    chain.add(producers[buffer])
                    pending += ops[producers[buffer]].reads
        if chain:
            latest = max((producers[buffer] for buffer in met), default=-1)
            made = (buffer for producer in chain if producer > latest for buffer in ops[producer].writes)
            restored.update(met, (buffer for buffer in made if buffer not in boundaries))
            schedule += sorted(chain)
        schedule.append(index)
    return schedule


def fewest_boundaries(blocks: int) -> int:
    """The fewest block boundaries that must be in memory at once, if no block is recomputed thrice."""
    return math.ceil(math.sqrt(2 * blocks + 0.25) - 0.5)


def kept_boundaries(blocks: int, alive: int) -> set[int]:
    """The boundaries to keep so that at most `alive` are in memory at once. Boundary n follows n blocks.

    Backward recomputes the others a group at a time. Each group is one block shorter than the one
    before it, whose first boundary is still held.
    """
    kept: set[int] = set()
    position, room = 0, max(alive, fewest_boundaries(blocks))
    while blocks - position > room:
        position += min(room, blocks - position - room + 1)
        kept.add(position)
        room -= 1
    return kept | set(range(position, blocks + 1))


class OnlineCheckpoints:
    """Places checkpoints in a forward that is running, with no knowledge of what is to come."""

    def __init__(self, budget: float) -> None:
        self.dropped_bytes = 0  # saved for backward since the last checkpoint
        self._budget, self._kept_bytes, self._narrowest = budget, 0, math.inf

    def is_due(self, width: int, in_block: bool, repeats: int) -> bool:
        """Return whether to start a new segment here, at the price of keeping `width` bytes.

        `repeats` is the number of blocks that would keep as much. A block is split only if it is too
        large for the budget. Elsewhere a segment may drop as much as all checkpoints so far have kept,
        which comes near the square-root rule at any length.
        """
        if not width or self.dropped_bytes < max(CHECKPOINT_GAIN, repeats) * width:
            return False
        due = _SEGMENT_SHARE * self._budget if in_block else min(self._kept_bytes, self._budget / 4)
        narrowest, self._narrowest = self._narrowest, min(self._narrowest, width)
        is_overdue = self.dropped_bytes > 2 * max(due, CHECKPOINT_GAIN * width)
        return self.dropped_bytes >= due and (width <= narrowest < math.inf or is_overdue)

    def placed(self, width: int) -> None:
        self._kept_bytes += width
        self.dropped_bytes, self._narrowest = 0, math.inf
