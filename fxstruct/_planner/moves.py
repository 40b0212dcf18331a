"""The two moves of the search, each the other's inverse: `evict` buys memory, and `restore` buys time.

A pass applies every independent move of about the best price at once. Like blocks offer like moves,
so the number of passes grows far more slowly than the number of blocks.
"""

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from fxstruct._config import HOIST_WINDOW, PRICE_BAND
from fxstruct._planner.graph import Lifetimes, Schedule, StepGraph, without_dead_steps


class Eviction(NamedTuple):
    """Free `copy` over the peak, and run `chain` to bring it back before step `before`."""

    price: float
    copy: int
    before: int
    freed: int
    chain: list[int]
    anchors: set[int]  # the copies that the chain starts from
    hoisted: list[int]  # the steps that the chain makes needless


class _Peak:
    """Prices the evictions that would lower memory at one step."""

    def __init__(self, graph: StepGraph, lives: Lifetimes, producers: list[int]) -> None:
        self.graph, self.lives, self.producers = graph, lives, producers
        self.step = int(lives.memory.argmax())
        self.ceiling = float("inf")

    def evictions(self) -> list[Eviction]:
        lives, graph, found = self.lives, self.graph, []
        births, deaths = np.array(lives.birth), np.array(lives.death)
        across = np.flatnonzero((births < self.step) & (deaths > max(self.step, graph.boundary)))
        for copy in sorted(across.tolist(), key=lambda copy: -lives.size[copy]):
            buffer = lives.buffer[copy]
            if buffer in graph.pinned or not graph.ops[self.producers[buffer]].recomputable:
                continue
            before = lives.uses[copy][bisect.bisect_left(lives.uses[copy], self.step)]
            # Buffers that are negligible beside the peak would only lengthen the search.
            if before <= max(self.step, graph.boundary) or lives.size[copy] * 20_000 < lives.peak:
                continue
            options = filter(None, (self._price(copy, before, share) for share in (0.1, 0.6)))
            if best := min(options, key=lambda eviction: eviction.price, default=None):
                found.append(best)
                self.ceiling = min(self.ceiling, best.price * PRICE_BAND)
        # At one price, the longest absence helps at the most other steps.
        return sorted(
            (e for e in found if e.price <= self.ceiling), key=lambda e: (float(f"{e.price:.2g}"), -e.before)
        )

    def _price(self, copy: int, before: int, share: float) -> Eviction | None:
        """Inputs that are gone are recomputed too, unless smaller than `share` of the copy."""
        lives, ops = self.lives, self.graph.ops
        size = freed = lives.size[copy]
        cost, chain, anchors, hoisted = 0.0, set(), set(), []
        pending = [lives.buffer[copy]]
        while pending:
            buffer = pending.pop()
            if (producer := self.producers[buffer]) in chain:
                continue
            chain.add(producer)
            later = next((lives.birth[c] for c in lives.copies[buffer] if lives.birth[c] >= before), None)
            if later is not None and later - before <= HOIST_WINDOW:
                hoisted.append(later)
                cost += ops[producer].cost / 16  # not free: it holds memory for longer
            else:
                cost += ops[producer].cost
            for needed in ops[producer].reads:
                source = next(c for c in reversed(lives.copies[needed]) if lives.birth[c] < before)
                if source in anchors:
                    continue
                if lives.death[source] < self.step or self._ends_in_forward(source):
                    fixed = not ops[self.producers[needed]].recomputable
                    if not fixed and (lives.size[source] > share * size or self._must_recompute(source)):
                        pending.append(needed)
                        continue
                    freed -= lives.size[source] * (lives.death[source] < self.step)
                anchors.add(source)
            if freed <= 0 or cost > self.ceiling * freed:
                return None
        order = sorted(chain)
        if self._memory_while_running(order, copy, before, anchors) >= lives.peak:
            return None
        return Eviction(cost / freed, copy, before, freed, order, anchors, hoisted)

    def _ends_in_forward(self, copy: int) -> bool:
        return self.lives.death[copy] <= self.graph.boundary

    def _must_recompute(self, copy: int) -> bool:
        return self._ends_in_forward(copy) and self.lives.buffer[copy] in self.graph.must_recompute

    def _memory_while_running(self, chain: list[int], copy: int, before: int, anchors: set[int]) -> int:
        lives, ops, sizes = self.lives, self.graph.ops, self.graph.sizes
        made = sum(lives.size[c] for c in lives.writes[before]) + ops[lives.schedule[before]].workspace
        if before in lives.overwritten:
            made = 0
        live = int(lives.memory[before]) - made - lives.size[copy]
        live += sum(lives.size[anchor] for anchor in anchors if lives.death[anchor] < before)
        uses = Counter(buffer for index in chain for buffer in ops[index].reads)
        own = {buffer for index in chain for buffer in ops[index].writes}
        highest = 0
        for index in chain:
            live += sum(sizes[buffer] for buffer in ops[index].writes)
            highest = max(highest, live + ops[index].workspace)
            uses.subtract(ops[index].reads)
            live -= sum(sizes[buffer] for buffer in ops[index].reads if buffer in own and not uses[buffer])
        return highest


def evict(graph: StepGraph, lives: Lifetimes, limit: int) -> Schedule | None:
    """One pass of the cheapest evictions at the peak, or None if there is none."""
    excess = min(lives.peak - limit, max(lives.peak // 16, 1))
    inserted: dict[int, list[int]] = defaultdict(list)
    evicted: set[int] = set()
    anchors: set[int] = set()
    hoisted: set[int] = set()
    for eviction in _Peak(graph, lives, graph.producers()).evictions():
        if eviction.copy in anchors or not evicted.isdisjoint(eviction.anchors):
            continue
        inserted[eviction.before] += eviction.chain
        evicted.add(eviction.copy)
        anchors |= eviction.anchors
        hoisted.update(eviction.hoisted)
        excess -= eviction.freed
        if excess <= 0:
            break
    if not evicted:
        return None
    schedule = []
    for step, index in enumerate(lives.schedule):
        if step in inserted:
            schedule += sorted(set(inserted[step]))
        if step not in hoisted:
            schedule.append(index)
    return without_dead_steps(graph, schedule)


class _Restoration(NamedTuple):
    worth: float
    steps: list[int]
    changes: list[tuple[int, int, int]]  # bytes to add over a range of steps
    copies: set[int]


def _restoration(graph: StepGraph, lives: Lifetimes, step: int) -> _Restoration | None:
    """What it takes to delete the repeat at `step`, and hold on to the earlier results instead."""
    changes, copies = [], set()
    for copy in lives.writes[step]:
        if lives.uses[copy]:
            buffer = lives.buffer[copy]
            earlier = lives.copies[buffer][lives.copies[buffer].index(copy) - 1]
            if buffer in graph.must_recompute and lives.birth[earlier] < graph.boundary:
                return None
            changes.append((lives.death[earlier] + 1, step, lives.size[copy]))
            copies |= {copy, earlier}
    added = sum(size for *_, size in changes)
    steps = [step]
    remaining: dict[int, list[int]] = {}
    for deleted in steps:  # the repeats that only fed this one go with it
        for copy in lives.reads[deleted]:
            remaining[copy] = uses = remaining.get(copy, lives.uses[copy]).copy()
            uses.remove(deleted)
            birth = lives.birth[copy]
            repeat = birth > graph.boundary > lives.schedule[birth]
            if (
                repeat
                and birth not in steps
                and not any(remaining.get(c, lives.uses[c]) for c in lives.writes[birth])
            ):
                steps.append(birth)
    for copy, uses in remaining.items():
        # A copy that every block reads is left out, or no two blocks could be restored in one pass.
        if lives.buffer[copy] not in graph.pinned and (not uses or uses[-1] < lives.death[copy]):
            copies.add(copy)
            end = uses[-1] + 1 if uses else lives.birth[copy] + (lives.birth[copy] not in steps)
            changes.append((end, lives.death[copy] + 1, -lives.size[copy]))
    saved = sum(graph.ops[lives.schedule[deleted]].cost for deleted in steps)
    return _Restoration(saved / max(added, 1), steps, changes, copies)


def restore(graph: StepGraph, lives: Lifetimes, limit: int) -> Schedule | None:
    """One pass that deletes the costliest repeats for which there is room, or None if none fits."""
    repeats = (step for step, index in enumerate(lives.schedule) if step > graph.boundary > index)
    offers = filter(None, (_restoration(graph, lives, step) for step in repeats))
    memory = lives.memory.copy()
    deleted: set[int] = set()
    touched: set[int] = set()
    floor = 0.0
    for offer in sorted(offers, key=lambda offer: (-float(f"{offer.worth:.2g}"), offer.steps[0])):
        if offer.worth < floor:
            break
        if not touched.isdisjoint(offer.copies):
            floor = max(floor, offer.worth / 2)  # it is priced again before far poorer ones take its room
            continue
        low, high = min(start for start, _, _ in offer.changes), offer.steps[0] + 1
        trial = memory[low:high].copy()
        for start, stop, size in offer.changes:
            trial[start - low : max(stop - low, 0)] += size
        for step in offer.steps:
            if step >= low:
                trial[step - low] = 0
        if trial.size and trial.max() > limit:
            continue
        memory[low:high] = trial
        deleted.update(offer.steps)
        touched |= offer.copies
    if not deleted:
        return None
    return without_dead_steps(
        graph, [index for step, index in enumerate(lives.schedule) if step not in deleted]
    )
