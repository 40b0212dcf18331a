"""A plan's actions, arranged by the events that an eager step shows: operators, and unpacked tensors."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from fxstruct._planner.actions import MemoryPlan, Offload, Prefetch
from fxstruct._planner.model.operator_trace import Entry, SaveKey
from fxstruct._planner.model.traced_step import TracedStep
from fxstruct._regions.policy import SavePolicy


class OpPlan(NamedTuple):
    """What a plan expects of one operator, and the actions that follow it."""

    op: object
    tensors: int  # that it must return or write, for the places below. All fused kernels are one operator
    nbytes: int
    policy: SavePolicy
    saved: Sequence[int]  # the places of results that are stored, although the others are recomputed
    saved_unless_short: Sequence[int]  # of those that are let go if memory runs short
    saved_if_room: Sequence[int]  # of dropped results that backward asks for, which a smaller step stores
    room_needed: int  # for those, and for all that are dearer to recompute
    offloads: Sequence[tuple[int, int]]  # the place and the buffer of results that go to the host
    waits: Sequence[int]  # buffers whose device memory is freed now


class Section(NamedTuple):
    """A block's call, or the code between two."""

    number: int
    ops: Sequence[OpPlan]
    steady: int  # the bytes that the step holds after it, whatever its size
    scaling: int  # and those that scale with it


class SectionNames:
    """Names each section by its block, and not by its place, because a step may skip blocks."""

    def __init__(self) -> None:
        self._counts, self._latest = Counter[str](), ""

    def next(self, block: str) -> tuple[str, int]:
        name, self._latest = block or f"after {self._latest}", block or self._latest
        self._counts[name] += 1
        return name, self._counts[name]


class Playbook(NamedTuple):
    sections: Mapping[tuple[str, int], Section]
    block_bytes: int  # the most that a block saves for backward
    prefetches: Mapping[SaveKey, Sequence[int]]  # the buffers to fetch when a saved tensor is unpacked
    steady: np.ndarray  # likewise, at each step of the schedule
    scaling: np.ndarray

    def peak_change(self, growth: float) -> int:
        """How much higher the peak is in a step that is `growth` times as large as the plan's."""
        return int((self.steady + growth * self.scaling).max() - (self.steady + self.scaling).max())


def playbook_of(traced: TracedStep, plan: MemoryPlan, scale: float) -> Playbook:
    offloaded: set[int] = set()
    waits: dict[int, list[int]] = defaultdict(list)  # by entry
    prefetches: dict[SaveKey, list[int]] = defaultdict(list)
    for step, transfer in plan.transfers:
        if isinstance(transfer, Offload):
            offloaded.add(transfer.buffer)
        elif isinstance(transfer, Prefetch):
            keys = map(traced.first_unpacked, plan.schedule[step:])
            if key := next(filter(None, keys), None):
                prefetches[key].append(transfer.buffer)
        elif step <= traced.boundary:  # the replay itself waits for what it fetches
            waits[max(0, bisect.bisect_left(traced.positions, step) - 1)].append(transfer.buffer)
    trace, graph = traced.trace, traced.model(scale)
    needed = traced.tape.lasting.union(*(graph.ops[op].reads for op in plan.schedule[traced.boundary :]))
    kept = needed - plan.dropped - offloaded
    # What else the plan keeps stays recomputable from these until the call ends.
    checkpoints = kept & traced.tape.fixed.union(trace.kept, traced.overwritten, *trace.boundaries)
    passing: set[int] = set()  # neither recomputable nor kept, so the record of a reader would hold it
    sections: list[list[OpPlan]] = [[] for _ in trace.sections]
    saved = [0] * len(sections)
    spares = (plan.dropped & trace.saved).difference(traced.overwritten, trace.constant, trace.in_regions)
    spare_bytes = _spare_bytes(trace.entries, spares, graph.sizes)
    for number, entry in enumerate(trace.entries):
        results = list(zip(entry.places, entry.writes, strict=True))
        is_stored = plan.dropped.isdisjoint(entry.writes) and (
            not graph.ops[traced.positions[number]].recomputable
            or not passing.isdisjoint(entry.reads)
            or not offloaded.isdisjoint(entry.writes)
            or checkpoints.issuperset(entry.writes)
        )
        passing.update(buffer for buffer in entry.writes if is_stored and buffer not in needed)
        saved[entry.section] += sum(graph.sizes[buffer] for buffer in entry.writes if buffer in trace.saved)
        returned_inputs = max(0, entry.nbytes - sum(trace.sizes[buffer] for buffer in entry.writes))
        op_plan = OpPlan(
            entry.op,
            max(entry.places, default=-1) + 1,
            sum(graph.sizes[buffer] for buffer in entry.writes) + math.ceil(returned_inputs * max(1, scale)),
            SavePolicy.SAVE if is_stored else SavePolicy.RECOMPUTE,
            [place for place, buffer in results if not is_stored and buffer in checkpoints],
            [p for p, buffer in results if not is_stored and buffer in kept and buffer not in checkpoints],
            [place for place, buffer in results if buffer in spares],
            spare_bytes.get(number, 0),
            [(place, buffer) for place, buffer in results if buffer in offloaded],
            waits.get(number, ()),
        )
        sections[entry.section].append(op_plan)
    steady, scaling = traced.memory(plan.dropped, plan.absences())
    names, found = SectionNames(), {}
    # A section's level is what is in use as the next one's first operator begins, and its own input, which
    # its caller holds until it has returned.
    following = [*traced.positions, traced.boundary - 1]
    for number, end in enumerate(itertools.accumulate(map(len, sections))):
        at, first = following[end], graph.ops[following[end]]
        own = sum(graph.sizes[buffer] for buffer in first.writes)
        entries = trace.entries[end - len(sections[number]) : end]
        inputs = {b for e in entries for b in e.reads}.difference(kept, *(e.writes for e in entries))
        held = sum(graph.sizes[buffer] for buffer in inputs if trace.released.get(buffer, end + 1) <= end)
        level = int(steady[at]) - first.workspace, int(scaling[at] * scale) - own + held
        found[names.next(trace.sections[number])] = Section(number, sections[number], *level)
    largest = max((size for size, block in zip(saved, trace.sections, strict=True) if block), default=0)
    return Playbook(found, largest, prefetches, steady, scaling * scale)


def _spare_bytes(entries: Sequence[Entry], spares: Set[int], sizes: Sequence[int]) -> dict[int, int]:
    """By entry, the running total of the spares' bytes, from the dearest to recompute for each byte."""
    own = {n: sum(sizes[b] for b in entry.writes if b in spares) for n, entry in enumerate(entries)}
    ranked = sorted(filter(own.get, own), key=lambda n: (entries[n].seconds / own[n], n), reverse=True)
    return dict(zip(ranked, itertools.accumulate(own[n] for n in ranked), strict=True))
