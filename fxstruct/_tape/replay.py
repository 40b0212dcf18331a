"""Recomputing the values that backward needs, freeing each intermediate after its last use."""

import contextlib
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_autograd, torch_flags, torch_modes, torch_ops, torch_storage
from fxstruct._errors import ReplayError
from fxstruct._regions.operators import REUSING
from fxstruct._structure import tensors_in
from fxstruct._tape import modes
from fxstruct._tape.executor import Surviving
from fxstruct._tape.geometry import copy_storage, geometry_of, view_beside
from fxstruct._tape.held import Held, drop_defensive_copies, undone
from fxstruct._tape.memory import is_offloaded
from fxstruct._tape.recorder import Recorder
from fxstruct._tape.values import Operation, Slot, TapeSegment, Value, View, referent, value_of

_IN_PLACE = {id(getattr(torch.ops.aten, name).Tensor): getattr(Tensor, f"{name}_") for name in REUSING}


def restore(segment: TapeSegment, needed: Slot | None = None) -> None:
    """Recompute the data of `needed`, and of the other dropped tensors unless `segment` is on demand."""
    # A gradient's own graph holds what it reads. To replay that again would be to hold it twice.
    again = torch_autograd.backward_keeps_graph() and not (segment.on_demand and torch.is_grad_enabled())
    slots = [] if needed is None else [needed]
    if not segment.replays_on_demand:
        slots += (slot for reference in segment.slots if (slot := reference()) is not None)
    wanted: dict[Value, Slot | None] = {}
    for slot in slots:
        if slot.data is None and slot.value is not None:
            if (storage := slot.original_storage()) is None:
                wanted[slot.value] = slot
            elif not again:  # it outlived the region after all
                slot.stored, slot.value = storage, None
    exports = {value for value in map(referent, segment.exports) if value is not None and not value.held}
    observers = [mode for mode in torch_modes.dispatch_modes() if type(mode) not in (Recorder, Surviving)]
    with modes.stacked([]), torch_modes.no_autocast(), torch_modes.no_functorch(), torch.enable_grad():
        if not again:
            drop_defensive_copies(segment.start)
        _Replay(segment, again, observers).run(wanted, exports)


class _Replay:
    def __init__(self, segment: TapeSegment, again: bool, observers: list[Any]) -> None:
        self.segment, self.again, self.observers = segment, again, observers
        self.ready: dict[Value, Tensor] = {}
        self.borrowed: set[Value] = set()  # those of `ready` that something else holds, too
        self.rewinds = False  # whether a tensor that it starts from has writes to take back
        self.streams: dict[int, tuple[torch.Stream, int]] = {}

    def run(self, wanted: dict[Value, Slot | None], exports: set[Value]) -> None:
        """Run the operations that lead to `wanted` in their original order, and fill in the slots.

        `exports` are held afterwards, as the starting points of later replays.
        """
        ready, on_demand = self.ready, self.segment.replays_on_demand
        products, uses = self._plan([*wanted, *exports])
        for value, slot in wanted.items():
            if value in ready:
                self._deliver(value, slot, ready[value])
        latest_boundary = -1
        if boundaries := self.segment.boundaries:
            met = [v for values in products.values() for v in values if weakref.ref(v) in boundaries]
            latest_boundary = max((value.operation.order for value in met if value.operation), default=-1)
            exports = exports.union(met)
        groups = (torch_flags.FOR_ELEMENT_WISE, torch_flags.FOR_PRODUCTS, torch_flags.FOR_ANY)
        usual = [] if self.rewinds else [torch_flags.current(group) for group in groups]
        self.keys = torch_modes.dispatch_keys()
        with torch_modes.below_autograd():
            for operation in sorted(products, key=operator.attrgetter("order")):
                is_near = on_demand and operation.order > latest_boundary  # what it saved is soon asked for
                is_plain = operation.flags in usual and not operation.written
                place = self._spent(operation, products[operation][0], uses) if is_plain else None
                if place is not None or (is_plain and not self.observers):
                    run, args = operation.run, _fill(operation.args, ready, {})
                    if place is not None:
                        run, args = _IN_PLACE[id(operation.operator)], [args.pop(place), *args]
                    results = run(*args, **operation.kwargs and _fill(operation.kwargs, ready, {}))
                    results = (results,) if type(results) is Tensor else tensors_in(results)
                else:
                    results = self._call_as_in_forward(operation)
                for value in products.pop(operation):
                    data = results[value.index]
                    size, stride, _, dtype = value.geometry
                    if data.shape != size or data.stride() != stride or data.dtype is not dtype:
                        data = _conform(data, value, operation, self.segment.name)
                    if value in uses:
                        ready[value] = data
                    if value in wanted:
                        self._deliver(value, wanted[value], data)
                    elif is_near:
                        self._deliver(value, referent(value.slot), data)
                    if value in exports or (on_demand and not self.again and is_offloaded(value)):
                        value.held = Held(data, value.geometry, is_copy=True)
                        value.operation = value.operation if self.again else None
                        self.borrowed.add(value)
                if is_near:
                    self._deliver_siblings(operation, results)
                results = data = args = None
                for value in operation.reads:
                    uses[value] -= 1
                    if not uses[value]:
                        del ready[value]

    def _spent(self, operation: Operation, result: Value, uses: dict[Value, int]) -> int | None:
        """Return the place of an operand that a sum or a product can write its result over."""
        for place, operand in enumerate(operation.args if id(operation.operator) in _IN_PLACE else ()):
            if type(operand) in (Value, View) and operand.geometry == result.geometry:
                value = value_of(operand)
                is_all = value.geometry[0].numel() == result.geometry[0].numel()
                if is_all and uses[value] == 1 and value not in self.borrowed and not operation.kwargs:
                    return place
        return None

    def _plan(self, wanted: Iterable[Value]) -> tuple[dict[Operation, list[Value]], dict[Value, int]]:
        """The operations that lead to `wanted`, with the results needed of each, and each value's readers."""
        segment = self.segment
        products: dict[Operation, list[Value]] = {}
        uses: dict[Value, int] = {}
        pending = list(dict.fromkeys(wanted))
        seen = set(pending)
        while pending:
            value = pending.pop()
            operation = value.operation
            if value.held is None and operation is not None and operation.order < segment.start:
                owner = segment.owner_of(operation)
                if owner is not segment and any(reference() is value for reference in owner.exports):
                    with modes.stacked(self.observers):
                        restore(owner)
            if (held := value.held) is not None:
                self.ready[value] = held.get(segment.name)
                self.borrowed.add(value)
                self.rewinds |= bool(held.undo)
            elif (slot := referent(value.slot)) is not None and slot.data is not None:
                self.ready[value] = slot.take()
                self.borrowed.add(value)
            elif operation in products:
                products[operation].append(value)
            else:
                assert operation is not None
                products[operation] = [value]
                for source in operation.reads:
                    uses[source] = uses.get(source, 0) + 1
                    if source not in seen:
                        seen.add(source)
                        pending.append(source)
        return products, uses

    def _deliver(self, value: Value, slot: Slot | None, data: Tensor) -> None:
        """Put recomputed `data` in its slot, unless the slot no longer needs it."""
        if slot is None or slot.value is not value or slot.data is not None:
            return
        if slot.original_storage() is not None:
            return
        slot.data, slot.unread = data, slot.users
        if data.is_cuda:
            if (device := data.get_device()) not in self.streams:
                stream = torch.accelerator.current_stream(device)
                self.streams[device] = stream, torch_storage.raw_stream(device)
            slot.stream = self.streams[device]
        self.borrowed.add(value)
        if self.segment.adopt is not None:
            self.segment.adopt(data, value)
        # A slot that can be recomputed again frees its data at the last unpack, which is a little sooner.
        # That is not worth keeping stored results alive for.
        if not self.again and (self.segment.on_demand or self.segment.stores_results or slot.for_function):
            slot.value = None

    def _deliver_siblings(self, operation: Operation, results: list[Tensor]) -> None:
        for reference in operation.siblings:
            if (value := reference()) is not None and value.operation is operation and value.slot is not None:
                data = results[value.index]
                if geometry_of(data) == value.geometry:
                    self._deliver(value, value.slot(), data)

    def _call_as_in_forward(self, operation: Operation) -> list[Tensor]:
        """Run one operation with forward's backend flags, and with later writes to its inputs undone."""
        with contextlib.ExitStack() as contexts:
            sources = {value: self.ready[value] for value in operation.reads}
            for value, source in sources.items():
                if value.held is not None and value.held.undo:
                    contexts.enter_context(undone(source.untyped_storage(), value.held.undo))
            for value in self.borrowed.intersection(map(value_of, operation.written)):
                sources[value] = copy_storage(sources[value])
            views: dict[View, Tensor] = {}
            args = _fill(operation.args, sources, views)
            written: list[Tensor] = _fill(operation.written, sources, views)
            kwargs = _fill(operation.kwargs, sources, views)
            run, op = operation.run, operation.operator
            if operation.flags is None:
                contexts.enter_context(torch_modes.with_dispatch_keys(*self.keys))
                return tensors_in(run(*args, **kwargs)) + written
            contexts.enter_context(torch_flags.restored(operation.flags))
            is_direct = torch_ops.is_operator(op) and run is torch_ops.entry_point(op)
            if self.observers and is_direct and not written:
                return tensors_in(modes.run_observed(self.observers, op, args, kwargs))
            return tensors_in(run(*args, **kwargs)) + written


def _fill(template: Any, sources: dict[Value, Tensor], views: dict[View, Tensor]) -> Any:
    """Return a list or dict of arguments with a tensor from `sources` in place of each operand."""
    if type(template) is dict:
        return dict(zip(template, _fill(template.values(), sources, views), strict=True))
    filled = []
    for item in template:
        kind = type(item)
        if kind is Value:
            item = sources[item]
        elif kind is View:
            if item not in views:
                views[item] = view_beside(sources[item.value], item.value.geometry, item.geometry)
            item = views[item]
        elif kind is list or kind is tuple:
            item = kind(_fill(item, sources, views))
        filled.append(item)
    return filled


def _conform(result: Tensor, value: Value, operation: Operation, region: str) -> Tensor:
    """`result` laid out as it was in forward, since views of it were recorded by their strides."""
    size, stride, offset, dtype = value.geometry
    is_shared = offset or result.storage_offset() or operation.written
    if (result.shape, result.dtype) == (size, dtype) and not is_shared:
        return torch.empty_strided(size, stride, dtype=dtype, device=result.device).copy_(result)
    raise ReplayError(
        f"In region {region!r}, {operation.operator} gave {dtype}{list(size)} in forward and "
        f"{result.dtype}{list(result.shape)} when recomputed. Pass its result to fxstruct.keep()."
    )
