"""Where to put checkpoints, and the schedules that recompute the segments between them.

This is the one home of the square-root rule: n equal steps need about sqrt(n) checkpoints.
"""

import itertools
import math
from collections.abc import Hashable, Set

import numpy as np

from fxstruct._config import CHECKPOINT_GAIN, SEGMENT_SHARE
from fxstruct._planner.graph import Labels, Lifetimes, Schedule, StepGraph


def interior(graph: StepGraph, labels: Labels) -> dict[int, Hashable]:
    """The recomputable buffers that forward uses only within one segment, with that segment."""
    home = {
        buffer: label
        for op, label in zip(graph.ops, labels, strict=False)
        if label is not None and op.recomputable
        for buffer in op.writes
    }
    for op, label in zip(graph.ops, [*labels, None], strict=False):
        for buffer in op.reads:
            if home.get(buffer, label) != label:
                del home[buffer]
    return home


def checkpointed(graph: StepGraph, labels: Labels) -> Schedule:
    """Drop each segment's interior, and bring every buffer back when backward first needs it."""
    producers, home = graph.producers(), interior(graph, labels)
    missing = set(home) | graph.must_recompute
    schedule = list(range(graph.boundary + 1))
    for index in range(graph.boundary + 1, len(graph.ops)):
        needs = [buffer for buffer in graph.ops[index].reads if buffer in missing]
        chain: set[int] = set()
        pending = list(needs)
        while pending:
            producer = producers[pending.pop()]
            if producer not in chain:
                chain.add(producer)
                pending += (buffer for buffer in graph.ops[producer].reads if buffer in missing)
        # Other segments were run only to get here, and will be run again when their turn comes.
        current = {None, *(home.get(buffer) for buffer in needs)}
        missing -= {b for producer in chain for b in graph.ops[producer].writes if home.get(b) in current}
        schedule += [*sorted(chain), index]
    return schedule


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
        due = SEGMENT_SHARE * self._budget if in_block else min(self._kept_bytes, self._budget / 4)
        narrowest, self._narrowest = self._narrowest, min(self._narrowest, width)
        is_overdue = self.dropped_bytes > 2 * max(due, CHECKPOINT_GAIN * width)
        return self.dropped_bytes >= due and (width <= narrowest < math.inf or is_overdue)

    def placed(self, width: int) -> None:
        self._kept_bytes += width
        self.dropped_bytes, self._narrowest = 0, math.inf


def narrow_cuts(graph: StepGraph) -> Labels:
    """About the square root of as many segments as saved buffers, cut where few bytes cross."""
    boundary = graph.boundary
    lives = Lifetimes(graph, list(range(len(graph.ops))))
    saved, crossing = np.zeros(boundary + 1), np.zeros(boundary + 2)
    for birth, uses, size in zip(lives.birth, lives.uses, lives.size, strict=True):
        if birth < boundary and uses:
            saved[birth] += size * (uses[-1] > boundary)
            crossing[birth + 1] += size
            crossing[max((use for use in uses if use <= boundary), default=birth) + 1] -= size
    total, width = saved.cumsum(), crossing.cumsum()
    count = math.isqrt(round(total[-1] / max(1.0, float(np.median(width[: boundary + 1])))))
    edges = np.searchsorted(total, (np.arange(count) + 0.5) * total[-1] / max(count, 1))
    cuts = [low + int(width[low:high].argmin()) for low, high in itertools.pairwise(edges) if high > low]
    return np.searchsorted(cuts, np.arange(boundary), side="right").tolist()  # type: ignore[no-any-return]
