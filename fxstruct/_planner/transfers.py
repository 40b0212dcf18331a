"""Choosing what a schedule offloads, and when each copy starts and ends.

The buffers that backward needs last leave first, as in Belady's rule, and only as many as the limit
calls for. Each stays on the device until its copy is surely done, and comes back early enough in the same
way, as far as there is room. To stay longer would only leave gaps in the allocator.
"""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from fxstruct._config import SMALLEST_OFFLOAD
from fxstruct._planner.actions import Machine, MemoryPlan, Offload, Prefetch, Transfer, Wait
from fxstruct._planner.graph import Lifetimes, StepGraph

# Share of the link's rate by which a copy is taken to be surely done.
_CAUTIOUS_LINK_SHARE = 0.75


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
    costs = np.array([graph.ops[index].cost for index in schedule])
    births = {buffer: lives.birth[lives.first_copy[buffer]] for buffer in chosen}
    rate = _CAUTIOUS_LINK_SHARE * machine.link
    forward = {buffer: (births[buffer] + 1, span.start) for buffer, span in chosen.items()}
    freed = _departures(room[:boundary], costs[:boundary], forward, sizes, rate)

    # Backward is the same problem with time reversed. A copy cannot start inside a replay.
    starts = _replay_starts(graph, lives)
    from_end = {step: len(starts) - position for position, step in enumerate(starts)}
    backward = {buffer: (from_end[span.stop],) * 2 for buffer, span in chosen.items()}
    room, costs = np.minimum.reduceat(room, starts)[::-1], np.add.reduceat(costs, starts)[::-1]
    fetched = _departures(room, costs, backward, sizes, rate)

    moves: list[tuple[int, int, int, Transfer]] = []  # sorted by step, then kind, then urgency
    for buffer, span in chosen.items():
        birth, back = births[buffer], starts[len(starts) - fetched[buffer]]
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
    ops, boundary, tape, starts = graph.ops, graph.boundary, graph.tape, _replay_starts(graph, lives)
    immovable = {*ops[boundary].reads}.union(tape.fixed, tape.lasting, *tape.overwrites.values())
    stored = {
        buffer: birth
        for buffer, birth, death, size in zip(lives.buffer, lives.birth, lives.death, lives.size, strict=True)
        if birth < boundary < death and size >= SMALLEST_OFFLOAD and buffer not in immovable
    }
    last_use = {buffer: step for step in range(boundary) for buffer in ops[step].reads}
    backward = reversed(range(boundary + 1, len(lives.schedule)))
    first_use = {buffer: step for step in backward for buffer in ops[lives.schedule[step]].reads}
    return {
        buffer: range(last_use.get(buffer, birth) + 1, starts[bisect.bisect(starts, first_use[buffer]) - 1])
        for buffer, birth in stored.items()
    }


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


def _departures(
    room: np.ndarray,
    costs: np.ndarray,
    copies: Mapping[int, tuple[int, ...]],
    sizes: Sequence[int],
    rate: float,
) -> dict[int, int]:
    """The step from which each buffer is gone: once its copy is done, or sooner if its room is needed.

    `copies` gives the steps at which each copy starts and from which its buffer is idle.
    """
    elapsed, link_free, done, arrivals = [0.0, *costs.cumsum().tolist()], 0.0, {}, defaultdict(list)
    for buffer, (start, idle) in sorted(copies.items(), key=lambda item: item[1]):
        link_free = done[buffer] = max(link_free, elapsed[start]) + sizes[buffer] / rate
        arrivals[idle].append(buffer)
    found = dict.fromkeys(copies, len(room))
    waiting: list[tuple[float, int]] = []
    held = 0
    for step, free in enumerate(room.tolist()):
        for buffer in arrivals.get(step, ()):
            heapq.heappush(waiting, (done[buffer], buffer))
            held += sizes[buffer]
        while waiting and (held > free or waiting[0][0] <= elapsed[step]):
            _, buffer = heapq.heappop(waiting)
            found[buffer] = step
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
