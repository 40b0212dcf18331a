"""Telling a step's recording what to keep: by a plan while the operators match it, or else with care.

Care needs no knowledge of the step. It keeps only what is alive at a cut, and cuts at the edge of each
block, and at narrow places where no block is known. If the edges alone take too much, it skips some.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxstruct._compat import torch_autograd, torch_engine
from fxstruct._eager.edges import kept_edges
from fxstruct._eager.operator_trace import (
    Entry,
    OperatorTrace,
    Request,
    compares_all_pairs,
    effort_of,
    name_of,
)
from fxstruct._regions.policy import SavePolicy
from fxstruct._runtime.monitor import BackwardHook, MemoryMonitor
from fxstruct._runtime.trace import now
from fxstruct._tape.recording import Recording

WORTH_A_CUT = 3  # a cut keeps at most this fraction of what it spares a replay: a third
BLOCK_SHARE = 0.4  # of the budget: a block that saves more is cut inside
EDGE_SHARE = 0.25  # of the budget, for the edges between blocks that are alive at once
SURPLUS_SHARE = 0.01  # of the budget: results may exceed their planned sizes by this much in all


class Order(NamedTuple):
    """What a plan expects of one operator, and wants done with its results."""

    op: object
    nbytes: int
    fate: SavePolicy
    spared: tuple[int, ...] = ()  # the results that are kept although the others are recomputed


Orders = Sequence[Sequence[Order]]  # by section: a block's call, or the stretch between two


class _Token(NamedTuple):
    buffer: int | None
    link: BackwardHook


class Guide:
    """Guides every call of the model in one step. Its journal is complete only if it had no orders."""

    recording: Recording  # of the current call

    def __init__(
        self, orders: Orders, budget: float, watch: MemoryMonitor, offloads: bool, blocks: int
    ) -> None:
        self.journal = OperatorTrace(now(), offloads)
        self.unplanned_bytes = 0
        self._orders, self._budget, self._watch = orders, budget, watch
        self._upcoming: Iterator[Order] | None = None
        self._keeps_requests = not orders
        self._spared: list[Tensor] = []
        self._surplus = 0
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by storage
        self._tensors: list[tuple[int, weakref.ref[Tensor]]] = []  # each with its buffer
        self._uncut: dict[int, int] = {}  # the bytes of each live buffer that a cut would keep
        self._uncut_bytes = 0
        self._dropped_bytes = 0  # saved since the last cut
        self._kept_bytes = 0
        self._narrowest = math.inf
        self._blocks = blocks
        self._kept_edges: set[int] | None = None
        self._skips_edge = False  # the latest
        self._stored_bytes = 0  # in this block, by operators that cannot be repeated

    # Sections

    def begin_section(self, block: str, *, always_cut: bool = False) -> None:
        self._keep_spared()
        journal = self.journal
        index = len(journal.sections)
        planned = index < len(self._orders)
        if always_cut:
            journal.fixed.update(self._uncut)
        if index and journal.sections[-1] and not (always_cut or journal.offloads):
            self._end_block()
        if always_cut or not (self._skips_edge or (planned and self._upcoming is not None)):
            self._cut(may_offload=not always_cut)
        journal.sections.append(block)
        self._upcoming = iter(self._orders[index]) if planned else None

    def _end_block(self) -> None:
        self.recording.note_boundary()
        self.journal.edges.append(set(self._uncut))
        edge, width = len(self.journal.edges), self._uncut_bytes
        # To replay a block is to hold what it stored, which a cut after it would have let go.
        self._skips_edge = not self._orders and edge < self._blocks and 2 * self._stored_bytes < width
        if self._skips_edge:
            room = EDGE_SHARE * self._budget if self._budget < math.inf else 0
            self._kept_edges = self._kept_edges or kept_edges(self._blocks, int(room / width))
            self._skips_edge = edge not in self._kept_edges
        self._stored_bytes = self._dropped_bytes = 0

    def cancel_orders(self) -> None:
        self._orders = self._orders[: len(self.journal.sections)]

    def end_call(self) -> None:
        """What the model's Python still holds, as in a cache, no plan can free."""
        self.journal.fixed.update(buffer for buffer, tensor in self._tensors if tensor() is not None)
        self._tensors.clear()
        self.begin_section("", always_cut=True)
        del self.recording

    def _cut(self, may_offload: bool = True) -> None:
        self.recording.checkpoint(
            SavePolicy.OFFLOAD if self.journal.offloads and may_offload else SavePolicy.SAVE
        )
        self.journal.kept.update(self._uncut)
        self._kept_bytes += self._uncut_bytes
        self._uncut, self._uncut_bytes, self._dropped_bytes, self._narrowest = {}, 0, 0, math.inf

    def _keep_spared(self) -> None:
        """The recording knows of a result only once its operator is over."""
        while self._spared:
            self.recording.keep(self._spared.pop())

    def _is_time_to_cut(self) -> bool:
        """Stretches grow with what has been kept, which comes near the square-root rule at any length."""
        in_block = self.journal.sections[-1]
        due = BLOCK_SHARE * self._budget if in_block else min(self._kept_bytes, self._budget / 4)
        width, dropped = self._uncut_bytes, self._dropped_bytes
        # Every block would be cut alike, and only one at a time is recomputed.
        if not width or dropped < max(WORTH_A_CUT, self._blocks * bool(in_block)) * width:
            return False
        narrowest, self._narrowest = self._narrowest, min(self._narrowest, width)
        return dropped >= due and (
            width <= narrowest < math.inf or dropped > 2 * max(due, WORTH_A_CUT * width)
        )

    # Called by the recording

    def ran(
        self,
        op: Any,
        args: Any,
        kwargs: Any,
        reads: list[Tensor],
        results: list[Tensor],
        written: list[Tensor],
        repeatable: bool,
    ) -> SavePolicy:
        if self._spared:
            self._keep_spared()
        identity = op if hasattr(op, "overloadpacket") else None
        if self._upcoming is not None:
            order = next(self._upcoming, None)
            if order is not None and order.op is identity:
                self._surplus += max(0, sum(tensor.nbytes for tensor in results) - order.nbytes)
                if self._surplus <= SURPLUS_SHARE * self._budget:
                    if order.spared:
                        self._spared = [(*results, *written)[place] for place in order.spared]
                    return order.fate
            self._upcoming = None
            self._cut()
        elif self._is_time_to_cut():
            self._cut()
        self._note(op, identity, args, reads, results, written, repeatable)
        return SavePolicy.RECOMPUTE if repeatable else SavePolicy.SAVE

    def saved(self, tensor: Tensor) -> _Token:
        buffer = self._buffer_of(tensor) if self._upcoming is None else None
        if buffer is not None and buffer not in self.journal.saved:
            self.journal.saved.add(buffer)
            self._dropped_bytes += self._uncut.get(buffer, 0)
            self.unplanned_bytes += self.journal.sizes[buffer]
        return _Token(buffer, self._watch.link())

    def unpacking(self, token: Any) -> contextlib.AbstractContextManager[None]:
        token.link()
        return self._noting_request(token.buffer) if self._keeps_requests else _NOTHING

    # The journal

    @contextlib.contextmanager
    def _noting_request(self, buffer: int | None) -> Iterator[None]:
        start = now()
        yield
        node = torch_autograd.current_autograd_node()
        number = -1 if node is None else torch_engine.sequence_number(node)
        self.journal.requests.append(Request(buffer, number, start, now()))

    def _buffer_of(self, tensor: Tensor) -> int | None:
        found = self._live.get(id(tensor.untyped_storage()))
        return None if found is None else found[0]

    def _note(
        self,
        op: Any,
        identity: object,
        args: Any,
        reads: list[Tensor],
        results: list[Tensor],
        written: list[Tensor],
        repeatable: bool,
    ) -> None:
        journal, end = self.journal, now()
        sources = [self._buffer_of(tensor) for tensor in reads]
        weights = [
            tensor
            for tensor, source in zip(reads, sources, strict=True)
            if (torch_engine.is_weight(tensor) if source is None else source in journal.constant)
        ]
        old = {id(tensor.untyped_storage()) for tensor in reads}
        overwrites = tuple({buffer for tensor in written if (buffer := self._buffer_of(tensor)) is not None})
        # The recording stores what is written into a tensor that it has already been told to keep.
        stored = not repeatable or any(buffer not in self._uncut for buffer in overwrites)
        tensors = (*results, *written)
        made = {
            id(tensor.untyped_storage()): place
            for place, tensor in enumerate(tensors)
            if (
                id(tensor.untyped_storage()) not in old
                if place < len(results)
                else self._buffer_of(tensor) is not None
            )
        }
        writes = tuple(self._add(tensors[place], stored) for place in made.values())
        seen = zip((*sources, *writes), (*reads, *(tensors[place] for place in made.values())), strict=True)
        self._tensors += [(buffer, weakref.ref(tensor)) for buffer, tensor in seen if buffer is not None]
        if reads and len(weights) == len(reads):
            journal.constant.update(writes)
        elif identity is None and not repeatable:  # a fused loss computes its weights' gradients in forward
            shapes = {weight.shape for weight in weights}
            places = zip(writes, made.values(), strict=True)
            journal.constant.update(buffer for buffer, place in places if tensors[place].shape in shapes)
        name = name_of(op)
        journal.is_quadratic |= bool(results) and compares_all_pairs(name, results)
        journal.entries.append(
            Entry(
                identity,
                name,
                len(journal.sections) - 1,
                tuple({source for source in sources if source is not None}),
                writes,
                tuple(made.values()),
                overwrites,
                effort_of(op, args, reads, results or written),
                repeatable,
                end,
                sum(tensor.nbytes for tensor in results),
            )
        )

    def _add(self, tensor: Tensor, stored: bool) -> int:
        storage, sizes = tensor.untyped_storage(), self.journal.sizes
        buffer, key = len(sizes), id(storage)
        sizes.append(storage.nbytes() if tensor.device.type == self._watch.device.type else 0)
        self._release(key)
        self._live[key] = buffer, weakref.ref(storage, functools.partial(self._release, key))
        if stored:
            self.journal.kept.add(buffer)
            self._stored_bytes += sizes[buffer] * bool(self.journal.sections[-1])
        else:
            self._uncut[buffer] = sizes[buffer]
            self._uncut_bytes += sizes[buffer]
        return buffer

    def _release(self, key: int, _: object = None) -> None:
        found = self._live.pop(key, None)
        if found and found[0] in self._uncut:
            self._uncut_bytes -= self._uncut.pop(found[0])
            self.journal.released[found[0]] = len(self.journal.entries)


_NOTHING = contextlib.nullcontext()
