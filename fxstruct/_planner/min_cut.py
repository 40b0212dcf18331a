"""The best trades of stored bytes for recomputation within one segment.

At any price of a byte, the cheapest choice of operators to run again is a minimum cut, as in
AOTAutograd's partitioner. Sweeping the price gives the lower convex hull of bytes against time.
"""

import math
from typing import NamedTuple

# Share of a segment's recomputation: a trade that gains less than this is not listed.
_TRADE_TOLERANCE = 0.004
_SINK = -1


class SegmentOp(NamedTuple):
    cost: int | None  # in any unit of time; None if it cannot be run again
    reads: tuple[int, ...]
    needs: tuple[int, ...]  # the operators whose results it writes over, which must run again with it


class SegmentBuffer(NamedTuple):
    size: int
    producer: int
    is_saved: bool  # backward reads it


class SegmentGraph(NamedTuple):
    """A segment, numbered from zero and without its checkpoints, so that like blocks compare equal."""

    ops: tuple[SegmentOp, ...]
    buffers: tuple[SegmentBuffer, ...]


class Trade(NamedTuple):
    stored_bytes: int
    cost: int
    recomputed: frozenset[int]  # operators


def trades(segment: SegmentGraph) -> list[Trade]:
    """From storing the fewest bytes to recomputing nothing, each saving less time per byte than the last."""
    leanest = _cheapest(segment, 1 + sum(op.cost or 0 for op in segment.ops), 1)
    fastest = _trade(segment, frozenset())

    def between(lean: Trade, fast: Trade) -> list[Trade]:
        time, size = lean.cost - fast.cost, fast.stored_bytes - lean.stored_bytes
        tolerance = _TRADE_TOLERANCE * leanest.cost
        if time <= tolerance or size <= 0:
            return []
        found = _cheapest(segment, time, size)
        gain = lean.cost - found.cost - time * (found.stored_bytes - lean.stored_bytes) / size
        return [*between(lean, found), found, *between(found, fast)] if gain > tolerance else []

    if leanest.stored_bytes >= fastest.stored_bytes:
        return [fastest]
    return [leanest, *between(leanest, fastest), fastest]


def _trade(segment: SegmentGraph, recomputed: frozenset[int]) -> Trade:
    read = {buffer for op in recomputed for buffer in segment.ops[op].reads}
    stored = sum(
        size
        for buffer, (size, producer, is_saved) in enumerate(segment.buffers)
        if (is_saved or buffer in read) and producer not in recomputed
    )
    return Trade(stored, sum(segment.ops[op].cost or 0 for op in recomputed), recomputed)


def _cheapest(segment: SegmentGraph, time: int, size: int) -> Trade:
    """The best trade if `size` bytes are worth `time`.

    The source side of the cut holds what backward needs: the saved buffers, the operators that are run
    again, and what those read. To cut a buffer from its producer is to store it. To cut an operator from
    the sink is to pay for running it.
    """
    count = len(segment.ops)
    capacity: list[dict[int, float]] = [
        {
            _SINK: math.inf if op.cost is None else op.cost * size,
            **{count + buffer: math.inf for buffer in op.reads},
            **dict.fromkeys(op.needs, math.inf),
        }
        for op in segment.ops
    ]
    capacity += ({buffer.producer: buffer.size * time} for buffer in segment.buffers)
    capacity.append({})  # the sink's
    needed: set[int] = set()
    for node, buffer in enumerate(segment.buffers, count):
        while buffer.is_saved and node not in needed:
            _augment(capacity, node, needed)
    return _trade(segment, frozenset(node for node in needed if node < count))


def _augment(capacity: list[dict[int, float]], source: int, closed: set[int]) -> None:
    """Send flow along a shortest path to the sink, or else add what `source` reaches to `closed`."""
    parents, queue = {source: source}, [source]
    for node in queue:
        for other, room in capacity[node].items():
            if room > 0 and other not in parents and other not in closed:
                parents[other] = node
                queue.append(other)
        if _SINK in parents:
            break
    else:
        closed.update(parents)
        return
    path, node = [], _SINK
    while node != source:
        path.append((parents[node], node))
        node = parents[node]
    flow = min(capacity[start][end] for start, end in path)
    for start, end in path:
        capacity[start][end] -= flow
        capacity[end][start] = capacity[end].get(start, 0) + flow
