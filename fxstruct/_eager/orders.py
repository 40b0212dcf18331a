"""A plan's actions, arranged by the events that an eager step shows: operators, and unpacked tensors."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fxstruct._eager.operator_trace import SaveKey
from fxstruct._eager.step_model import TracedStep
from fxstruct._planner.actions import MemoryPlan, Offload, Prefetch, Run, Wait
from fxstruct._regions.policy import SavePolicy


class Order(NamedTuple):
    """What a plan expects of one operator, and the actions that follow it."""

    op: object
    nbytes: int
    policy: SavePolicy
    keeps: Sequence[int]  # the places of results that are stored, although the others are recomputed
    offloads: Sequence[tuple[int, int]]  # the place and the buffer of results that go to the host
    waits: Sequence[int]  # buffers whose device memory is freed now


class Orders(NamedTuple):
    sections: Sequence[Sequence[Order]]  # a section is a block's call, or the code between two
    prefetches: Mapping[SaveKey, Sequence[int]]  # the buffers to fetch when a saved tensor is unpacked


def orders_of(traced: TracedStep, plan: MemoryPlan, scale: float) -> Orders:
    offloaded: set[int] = set()
    waits: dict[int, list[int]] = defaultdict(list)  # by entry
    prefetches: dict[SaveKey, list[int]] = defaultdict(list)
    entry_at = {index: number for number, index in enumerate(traced.positions)}
    latest, fetched = 0, []
    for action in plan.actions():
        match action:
            case Offload(buffer):
                offloaded.add(buffer)
            case Wait(buffer) if latest >= 0:
                waits[latest].append(buffer)
            case Prefetch(buffer):
                fetched.append(buffer)
            case Run(op) if op >= traced.boundary:
                latest = -1  # the replay itself waits for what it fetches
                if fetched and (key := traced.first_unpacked(op)):
                    prefetches[key] += fetched
                    fetched = []
            case Run(op) if latest >= 0:
                latest = entry_at.get(op, latest)
    sections: list[list[Order]] = [[] for _ in traced.trace.sections]
    for number, entry in enumerate(traced.trace.entries):
        results = list(zip(entry.places, entry.writes, strict=True))
        is_stored = plan.dropped.isdisjoint(entry.writes)
        order = Order(
            entry.op,
            math.ceil(entry.nbytes * traced.growth_of(entry.writes, scale)),
            SavePolicy.SAVE if is_stored else SavePolicy.RECOMPUTE,
            [p for p, buffer in results if not (is_stored or buffer in plan.dropped or buffer in offloaded)],
            [(place, buffer) for place, buffer in results if buffer in offloaded],
            waits.get(number, ()),
        )
        sections[entry.section].append(order)
    return Orders(sections, prefetches)
