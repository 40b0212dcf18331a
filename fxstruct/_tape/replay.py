"""Recomputing the values that backward needs, freeing each intermediate after its last use."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_autograd, torch_flags, torch_modes, torch_ops
from fxstruct._errors import ReplayError
from fxstruct._tape import modes
from fxstruct._tape.geometry import copy_storage, geometry_of, tensors_in, view_beside
from fxstruct._tape.held import Held, give_up_spares
from fxstruct._tape.recorder import Recorder
from fxstruct._tape.undo import undone
from fxstruct._tape.values import Operation, Segment, Slot, Value, View, value_of


def restore(segment: Segment, needed: Slot | None = None) -> None:
    """Give `needed` its data back, and with it the other dropped tensors of `segment`."""
    again = torch_autograd.backward_keeps_graph()
    slots = [] if needed is None else [needed]
    if not segment.on_demand:
        slots += (slot for reference in segment.slots if (slot := reference()) is not None)
    wanted: dict[Value, Slot | None] = {}
    for slot in slots:
        if slot.data is None and slot.value is not None:
            if (storage := slot.home()) is None:
                wanted[slot.value] = slot
            elif not again:  # it outlived the region after all
                slot.pinned, slot.value = storage, None
    exports = {
        value for reference in segment.exports if (value := reference()) is not None and not value.held
    }
    observers = [mode for mode in torch_modes.dispatch_modes() if not isinstance(mode, Recorder)]
    with modes.stacked([]), torch_modes.no_autocast(), torch_modes.no_functorch(), torch.enable_grad():
        if not again:
            give_up_spares(segment.start)
        _Replay(segment, again, observers).run(wanted, exports)


class _Replay:
    def __init__(self, segment: Segment, again: bool, observers: list[Any]) -> None:
        self.segment, self.again, self.observers = segment, again, observers
        self.ready: dict[Value, Tensor] = {}
        self.borrowed: set[Value] = set()  # those of `ready` that something else holds, too
        self.streams: dict[torch.device, torch.Stream | None] = {}
        self.usual_flags = (torch_flags.current(), torch_flags.current(everything=False))

    def run(self, wanted: dict[Value, Slot | None], exports: set[Value]) -> None:
        ready = self.ready
        products, uses = self._plan([*wanted, *exports])
        for value, slot in wanted.items():
            if value not in products.get(value.operation, ()):  # type: ignore[arg-type]
                self._deliver(value, slot, self._source(value))
        for operation in sorted(products, key=operator.attrgetter("order")):
            results = self._call(operation)
            for value in products.pop(operation):
                data = results[value.index]
                if geometry_of(data) != value.geometry:
                    data = _conform(data, value, operation, self.segment.name)
                if value in uses:
                    ready[value] = data
                if value in exports:
                    value.held = Held(data, value.geometry, is_copy=True)
                    value.operation = value.operation if self.again else None
                    self.borrowed.add(value)
                if value in wanted:
                    self._deliver(value, wanted[value], data)
                elif self.segment.on_demand:
                    self._deliver(value, value.slot and value.slot(), data)
            if self.segment.on_demand:
                self._deliver_siblings(operation, results)
            results = data = None  # type: ignore[assignment]
            for value in operation.reads:
                uses[value] -= 1
                if not uses[value]:
                    ready.pop(value, None)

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
            if value.held is not None or operation is None:
                continue
            if (slot := value.slot and value.slot()) is not None and slot.data is not None:
                self.ready[value] = slot.take()
                self.borrowed.add(value)
            elif operation in products:
                products[operation].append(value)
            else:
                products[operation] = [value]
                for source in operation.reads:
                    uses[source] = uses.get(source, 0) + 1
                    if source not in seen:
                        seen.add(source)
                        pending.append(source)
        return products, uses

    def _deliver(self, value: Value, slot: Slot | None, data: Tensor) -> None:
        if slot is None or slot.value is not value or slot.data is not None or slot.home() is not None:
            return
        device = data.device
        if device not in self.streams:
            self.streams[device] = torch.accelerator.current_stream(device) if data.is_cuda else None
        slot.data, slot.stream, slot.unread = data, self.streams[device], slot.users
        self.borrowed.add(value)
        if self.segment.adopt is not None:
            self.segment.adopt(data, value)
        if not self.again:
            slot.value = None

    def _deliver_siblings(self, operation: Operation, results: list[Tensor]) -> None:
        for reference in operation.siblings:
            if (value := reference()) is not None and value.operation is operation and value.slot is not None:
                data = results[value.index]
                if geometry_of(data) == value.geometry:
                    self._deliver(value, value.slot(), data)

    def _source(self, value: Value) -> Tensor:
        return self.ready[value] if value.held is None else value.held.get(self.segment.name)

    def _call(self, operation: Operation) -> list[Tensor]:
        with torch_modes.below_autograd():
            sources = {value: self._source(value) for value in operation.reads}
            for value in set(map(value_of, operation.written)):
                if value.held is not None or value in self.borrowed:
                    sources[value] = copy_storage(sources[value])
            made: dict[View, Tensor] = {}
            args = _fill(operation.args, sources, made)
            kwargs = operation.kwargs
            if kwargs:
                kwargs = dict(zip(kwargs, _fill(kwargs.values(), sources, made), strict=True))
            written = _fill(operation.written, sources, made) if operation.written else []
            usual = operation.flags in self.usual_flags and not self.observers
            if usual and not any(v.held and v.held.undo for v in sources):
                result = operation.run(*args, **kwargs)
                return [result, *written] if type(result) is Tensor else tensors_in(result) + written
        return tensors_in(self._call_as_in_forward(operation, args, kwargs)) + written

    def _call_as_in_forward(self, operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> object:
        run = operation.run
        with contextlib.ExitStack() as contexts:
            for value in set(operation.reads):
                if (held := value.held) is not None and held.undo:
                    contexts.enter_context(undone(held.tensor.untyped_storage(), held.undo))
            if operation.flags is None:
                return run(*args, **kwargs)
            contexts.enter_context(torch_flags.restored(operation.flags))
            contexts.enter_context(torch_modes.below_autograd())
            if self.observers and not operation.written and run is torch_ops.entry_point(operation.operator):
                return modes.run_observed(self.observers, operation.operator, args, kwargs)
            return run(*args, **kwargs)


def _fill(template: Iterable[Any], sources: dict[Value, Tensor], made: dict[View, Tensor]) -> list[Any]:
    filled = []
    for item in template:
        kind = type(item)
        if kind is Value:
            item = sources[item]
        elif kind is View:
            if item not in made:
                made[item] = view_beside(sources[item.value], item.value.geometry, item.geometry)
            item = made[item]
        elif kind is list or kind is tuple:
            item = kind(_fill(item, sources, made))
        filled.append(item)
    return filled


def _conform(result: Tensor, value: Value, operation: Operation, region: str) -> Tensor:
    """`result` laid out as it was in forward, since views of it were recorded by their strides."""
    size, stride, offset, dtype = value.geometry
    if (result.shape, result.dtype) == (size, dtype):
        if result.stride() == stride:
            return result
        if not (offset or result.storage_offset() or operation.written):
            return torch.empty_strided(size, stride, dtype=dtype, device=result.device).copy_(result)
    raise ReplayError(
        f"In region {region!r}, {operation.operator} gave {dtype}{list(size)} in forward and "
        f"{result.dtype}{list(result.shape)} when recomputed. Pass its result to fxstruct.keep()."
    )
