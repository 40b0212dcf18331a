"""The model of a deep stack of like blocks, from the model of a shallow one.

Like blocks make runs of operators that repeat: one in forward, one in backward, and others wherever each
block has an input copied, a buffer updated or an output's gradient handed in. Each run gets more
repetitions. Whatever does not repeat exactly raises `Irregular`.
"""

import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fxstruct._ir.origin import Origin
from fxstruct._ir.step import Buffer, StepModel, StepOp

_ARRIVAL = Origin("arrival")


class Irregular(BaseException):
    """The blocks differ after all, so each must be traced. The compilers would wrap an `Exception`."""


class Shortened(NamedTuple):
    """A list of blocks that was traced without some of them."""

    path: str
    period: int  # blocks this far apart are alike
    missing: int  # periods

    @property
    def traced(self) -> int:
        """The fewest blocks that show three periods, clear of the first blocks and the last."""
        return 3 * self.period + 3

    def block_of(self, origin: Origin) -> int | None:
        found = re.match(rf"{re.escape(self.path + '.') if self.path else ''}(\d+)\b", origin.module)
        return int(found[1]) if found else None

    def was_missing(self, origin: Origin) -> bool:
        """Whether `origin`, in the deepened model, is in one of the blocks that were added."""
        return 0 <= (self.block_of(origin) or 0) - (2 + 2 * self.period) < self.missing * self.period

    def moved(self, origin: Origin, periods: int) -> Origin:
        if not periods or (block := self.block_of(origin)) is None:
            return origin
        start = len(self.path) + bool(self.path)
        before, after = origin.module[:start], origin.module[start + len(str(block)) :]
        return origin._replace(module=f"{before}{block + periods * self.period}{after}")


class _Repetition(NamedTuple):
    """Operators that repeat. The new repetitions are copies of the window, and go in at `insert_at`."""

    extent: range
    insert_at: int
    stride: int  # from an operator to its counterpart one period deeper, so negative in backward

    @property
    def window(self) -> range:
        return range(*sorted((self.insert_at - self.stride, self.insert_at)))

    def is_deep(self, index: int) -> bool:
        return (index >= self.insert_at) == (self.stride > 0)


def deepened(model: StepModel, stack: Shortened) -> StepModel:
    """`model` with the stack's missing blocks. It is returned itself if the stack is not in it."""
    if all(stack.block_of(op.origin) is None for op in model.ops):
        return model
    # One operator writes all the outputs' gradients. With one for each, they can form a run.
    at = model.boundary + 1
    arrivals = [StepOp((), (buffer,), origin=_ARRIVAL) for buffer in model.ops[at].writes]
    apart = dataclasses.replace(model, ops=[*model.ops[:at], *arrivals, *model.ops[at + 1 :]])
    deep = _Deepening(apart, stack).result()
    at, arrived = deep.boundary + 1, [op.writes[0] for op in deep.ops if op.origin == _ARRIVAL]
    ops = [*deep.ops[:at], StepOp((), tuple(arrived)), *deep.ops[at + len(arrived) :]]
    return dataclasses.replace(deep, ops=ops)


class _Deepening:
    def __init__(self, model: StepModel, stack: Shortened) -> None:
        self.model, self.stack = model, stack
        self.source = {
            b: (index, slot) for index, op in enumerate(model.ops) for slot, b in enumerate(op.writes)
        }
        self.looks = [self._look(op) for op in model.ops]
        self.handovers = (model.boundary, len(model.ops) - 1)
        self.runs = self._blocks_runs()
        while run := self._linked_run():
            self.runs.append(run)
        extents = sorted((run.extent for run in self.runs), key=lambda extent: extent.start)
        if any(one.stop > other.start for one, other in itertools.pairwise(extents)):
            raise Irregular
        for run in self.runs:
            self._check(run)

    def _look(self, op: StepOp) -> Hashable:
        """Return what an operator has in common with its counterpart in another block."""
        sizes = tuple(self.model.buffers[buffer].size for buffer in op.writes)
        origin = Origin(*(re.sub(r"\d+", "", text) for text in op.origin))
        return op._replace(reads=(len(op.reads),), writes=sizes, origin=origin)

    def _blocks_runs(self) -> list[_Repetition]:
        ops, boundary, period = self.model.ops, self.model.boundary, self.stack.period
        firsts: dict[tuple[int | None, bool], int] = {}
        for index, op in enumerate(ops):
            firsts.setdefault((self.stack.block_of(op.origin), index > boundary), index)
        low, high = 2 + period, 2 + 2 * period  # the window's blocks
        if not {(low, False), (high, False)} <= firsts.keys():
            raise Irregular
        forward = self._run(firsts[high, False], firsts[high, False] - firsts[low, False])
        runs = [forward]
        if {(high - 1, True), (low - 1, True)} <= firsts.keys():
            runs.append(self._run(firsts[high - 1, True], firsts[high - 1, True] - firsts[low - 1, True]))
        elif any(block is not None and in_backward for block, in_backward in firsts):
            raise Irregular
        return runs

    def _linked_run(self) -> _Repetition | None:
        """A run whose operators name no block, found through those that they feed or read."""
        producers = [[self.source[buffer][0] for buffer in op.reads] for op in self.model.ops]
        readers: list[list[int]] = [[] for _ in producers]
        for index, own in enumerate(producers):
            for producer in own:
                readers[producer].append(index)
        pairs = (
            pair
            for run, links in itertools.product(self.runs, (producers, readers))
            for index in run.window
            for pair in zip(links[index], links[index + run.stride], strict=False)
        )
        new = [(a, b) for a, b in pairs if a != b and not self._run_of(a) and not self._run_of(b)]
        if not new:
            return None
        first, deeper = min(new)
        return self._run(max(first, deeper), deeper - first)

    def _run(self, insert_at: int, stride: int) -> _Repetition:
        looks, length, window = self.looks, abs(stride), _Repetition(range(0), insert_at, stride).window
        start, stop = window.start, window.stop
        while start > 0 and looks[start - 1] == looks[start - 1 + length]:
            start -= 1
        while stop < len(looks) and looks[stop] == looks[stop - length]:
            stop += 1
        if not length or start > window.start - length or stop < window.stop + length:
            raise Irregular
        return _Repetition(range(start, stop), insert_at, stride)

    def _run_of(self, index: int) -> _Repetition | None:
        return next((run for run in self.runs if index in run.extent), None)

    def _check(self, run: _Repetition) -> None:
        """Raise `Irregular` unless the periods beside the window read what it does, shifted by a period."""
        for index, periods in itertools.product(run.window, (-1, 1)):
            expected = []
            for producer, slot in map(self.source.__getitem__, self.model.ops[index].reads):
                own = self._run_of(producer)
                expected.append((producer + periods * (own.stride if own else 0), slot))
            if expected != [self.source[b] for b in self.model.ops[index + periods * run.stride].reads]:
                raise Irregular

    def _depth(self, index: int) -> int:
        """How many periods deeper than it was traced an operator ends up."""
        own = self._run_of(index)
        return self.stack.missing if own and own.is_deep(index) else 0

    def _place(self, index: int, depth: int) -> int:
        """Return the new index of the counterpart of an operator that lies `depth` periods deeper."""
        own, missing = self._run_of(index), self.stack.missing
        earlier = sum(
            abs(run.stride) * missing for run in self.runs if run is not own and run.insert_at <= index
        )
        if own is None:
            return index + earlier
        return index + earlier + own.stride * (depth if own.stride > 0 else depth - missing)

    def _depths(self, index: int) -> Sequence[int]:
        """Every depth at which an operator appears."""
        own = self._run_of(index)
        return range(self.stack.missing + 1) if own and index in own.window else [self._depth(index)]

    def _place_read(self, reader: int, depth: int, producer: int) -> int:
        """Return the new index of `producer`: at `depth` near an insertion, otherwise at its own."""
        own, theirs = self._run_of(reader), self._run_of(producer)
        if own and -abs(own.stride) <= reader - own.window.start < 2 * abs(own.stride):
            return self._place(producer, depth)
        if theirs and (producer in theirs.window or (own and depth != self._depth(producer))):
            raise Irregular
        return self._place(producer, self._depth(producer))

    def result(self) -> StepModel:
        """Return the model with the missing repetitions of each run inserted."""
        model, stack = self.model, self.stack
        likes = ((index, depth) for index in range(len(model.ops)) for depth in self._depths(index))
        order = sorted(likes, key=lambda like: self._place(*like))
        first = [0, *itertools.accumulate(len(model.ops[index].writes) for index, _ in order)]

        def everywhere(buffers: Sequence[int] | frozenset[int]) -> Iterator[int]:
            for producer, slot in map(self.source.__getitem__, buffers):
                yield from (first[self._place(producer, depth)] + slot for depth in self._depths(producer))

        def moved(origin: Origin, index: int, depth: int) -> Origin:
            is_past = self._run_of(index) is None and (stack.block_of(origin) or 0) >= 2 + 2 * stack.period
            return stack.moved(origin, stack.missing if is_past else depth)

        ops: list[StepOp] = []
        buffers: list[Buffer] = []
        for place, (index, depth) in enumerate(order):
            op = model.ops[index]
            sources = map(self.source.__getitem__, op.reads)
            reads = (first[self._place_read(index, depth, producer)] + slot for producer, slot in sources)
            ops.append(
                op._replace(
                    reads=tuple(everywhere(op.reads) if index in self.handovers else reads),
                    writes=tuple(range(first[place], first[place + 1])),
                    origin=moved(op.origin, index, depth),
                )
            )
            written = map(model.buffers.__getitem__, op.writes)
            buffers += (Buffer(size, moved(origin, index, depth)) for size, origin in written)
        boundary = self._place(model.boundary, 0)
        return dataclasses.replace(
            model,
            ops=ops,
            buffers=buffers,
            boundary=boundary,
            outputs=frozenset(everywhere(model.outputs)),
            gradients=frozenset(everywhere(model.gradients)),
            regions=self._regions(order[:boundary]),
        )

    def _regions(self, forward: list[tuple[int, int]]) -> list[tuple[object, ...] | None]:
        """Number the region calls of the deepened forward. A call is identified by its first operator."""
        starts: dict[object, int] = {}
        for index, calls in enumerate(self.model.regions):
            for call in calls or ():
                starts.setdefault(call, index)
        numbers: dict[tuple[int, int], int] = {}
        return [
            tuple(
                numbers.setdefault((level, self._place_read(index, depth, starts[call])), len(numbers))
                for level, call in enumerate(self.model.regions[index] or ())
            )
            or None
            for index, depth in forward
        ]
