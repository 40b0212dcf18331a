"""Schedules that checkpoint whole segments of the forward. The search starts from them."""

import itertools
import math
from collections.abc import Hashable

import numpy as np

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
