"""Choosing what a schedule offloads, and when each copy starts and ends.

The buffers that backward needs last leave first, as in Belady's rule, and only as many as the limit
calls for. Each stays on the device for as long as there is room, and comes back as soon as there is, so
its copies have the most computation to hide behind.
"""

import bisect
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import numpy as np

from fxstruct._config import SMALLEST_OFFLOAD
from fxstruct._planner.actions import Machine, MemoryPlan, Offload, Prefetch, Transfer, Wait
from fxstruct._planner.graph import Lifetimes, StepGraph


def offloaded(graph: StepGraph, lives: Lifetimes, limit: int, machine: Machine) -> MemoryPlan:
    """The plan of a schedule that offloads enough to fit `limit`, or else to peak as low as it can."""
    schedule, sizes, boundary = lives.schedule, graph.sizes, graph.boundary
    seconds = graph.extra_cost(schedule)
    if lives.peak <= limit or not machine.host_bytes:
        return MemoryPlan(schedule, lives.peak, seconds)
    idle = idle_spans(graph, lives)
    chosen, memory = _choose(idle, sizes, lives.memory, limit, machine.host_bytes)
    if memory.max() > limit:
        chosen, memory = _choose(idle, sizes, lives.memory, int(memory.max()), machine.host_bytes)
    room = max(limit, int(memory.max())) - memory
    freed = _evictions(room[:boundary], {buffer: span.start for buffer, span in chosen.items()}, sizes)

    # Backward is the same problem with time reversed. A copy cannot start inside a replay.
    starts = _replay_starts(graph, lives)
    from_end = {step: len(starts) - position for position, step in enumerate(starts)}
    room_from_end = np.minimum.reduceat(room, starts)[::-1]
    fetched = _evictions(
        room_from_end, {buffer: from_end[span.stop] for buffer, span in chosen.items()}, sizes
    )

    moves: list[tuple[int, int, int, Transfer]] = []  # sorted by step, then kind, then urgency
    for buffer, span in chosen.items():
        birth, back = lives.birth[lives.copies[buffer][0]], starts[len(starts) - fetched[buffer]]
        memory[span.start : freed[buffer]] += sizes[buffer]
        memory[back : span.stop] += sizes[buffer]
        moves += [
            (birth + 1, 0, birth, Offload(buffer)),
            (freed[buffer], 1, birth, Wait(buffer)),
            (back, 2, span.stop, Prefetch(buffer)),
            (span.stop, 3, span.stop, Wait(buffer)),
        ]
    transfers = [(step, move) for step, _, _, move in sorted(moves, key=lambda move: move[:3])]
    seconds += _stall(graph, schedule, transfers, machine.link)
    return MemoryPlan(schedule, int(memory.max()), seconds, transfers, sum(sizes[b] for b in chosen))


def idle_spans(graph: StepGraph, lives: Lifetimes) -> dict[int, range]:
    """For each buffer that could be offloaded, the steps between its last use in forward and backward."""
    boundary, starts, spans = graph.boundary, _replay_starts(graph, lives), {}
    immovable = set(graph.pinned)
    if graph.tape:
        immovable.update(graph.tape.fixed, graph.tape.lasting, *graph.tape.overwrites.values())
    for buffer, (copy, *_) in enumerate(lives.copies):
        is_stored = lives.birth[copy] < boundary < lives.death[copy]
        if is_stored and graph.sizes[buffer] >= SMALLEST_OFFLOAD and buffer not in immovable:
            uses = [lives.birth[copy], *lives.uses[copy]]
            first = bisect.bisect_right(uses, boundary)
            if uses[first - 1] < boundary:
                spans[buffer] = range(uses[first - 1] + 1, starts[bisect.bisect(starts, uses[first]) - 1])
    return spans


def _replay_starts(graph: StepGraph, lives: Lifetimes) -> list[int]:
    """For each operator of backward, the step of the first repeat that leads up to it, or its own."""
    schedule, boundary = lives.schedule, graph.boundary
    return [step for step in range(boundary + 1, len(schedule)) if schedule[step - 1] >= boundary]


def _choose(
    idle: Mapping[int, range], sizes: Sequence[int], memory: np.ndarray, limit: int, host_bytes: int
) -> tuple[dict[int, range], np.ndarray]:
    """The buffers to offload, and the memory at each step if they were away whenever they are idle."""
    chosen, memory = {}, memory.copy()
    for buffer, span in sorted(idle.items(), key=lambda item: (-item[1].stop, item[1].start)):
        during = memory[span.start : span.stop]
        if sizes[buffer] <= host_bytes and during.max() > limit:
            during -= sizes[buffer]
            host_bytes -= sizes[buffer]
            chosen[buffer] = span
    return chosen, memory


def _evictions(room: np.ndarray, idle_from: Mapping[int, int], sizes: Sequence[int]) -> dict[int, int]:
    """The last step by which each idle buffer must be gone, if the one that is idle longest goes first."""
    arrivals = defaultdict(list)
    for buffer, step in idle_from.items():
        arrivals[step].append(buffer)
    found = dict.fromkeys(idle_from, len(room))
    waiting: deque[int] = deque()
    held = 0
    for step, free in enumerate(room.tolist()):
        for buffer in arrivals.get(step, ()):
            waiting.append(buffer)
            held += sizes[buffer]
        while held > free:
            found[buffer := waiting.popleft()] = step
            held -= sizes[buffer]
    return found


def _stall(
    graph: StepGraph, schedule: Sequence[int], transfers: Sequence[tuple[int, Transfer]], rate: float
) -> float:
    """The seconds that the computation waits for a link that copies one buffer at a time."""
    start = np.cumsum([0.0, *(graph.ops[index].cost for index in schedule)]).tolist()
    done: dict[int, float] = {}
    stall = link_free = 0.0
    for step, move in transfers:
        now = start[step] + stall
        if isinstance(move, Wait):
            stall += max(0.0, done[move.buffer] - now)
        else:
            link_free = done[move.buffer] = max(link_free, now) + graph.sizes[move.buffer] / rate
    return stall
