"""What autograd holds in place of a tensor that a region saved for backward."""

import contextlib
import threading
import weakref
from typing import Any, cast

import torch
from torch import Tensor

from fxstruct._compat import sharding, torch_engine, torch_modes, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary, owner_of
from fxstruct._errors import ReplayError
from fxstruct._structure import subclass
from fxstruct._tape import replay
from fxstruct._tape.executor import Executor, surviving
from fxstruct._tape.geometry import geometry_of, view_beside, view_storage
from fxstruct._tape.held import Held
from fxstruct._tape.memory import Memory
from fxstruct._tape.recorder import Recorder
from fxstruct._tape.values import StorageState, TapeSegment, Value

_replaying = threading.RLock()  # autograd has a thread for each device, and a region may span several


def _modified(segment: TapeSegment, size: torch.Size, now: int, then: int) -> ReplayError:
    return ReplayError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(size)} that region {segment.name!r} saved is at version {now}; expected "
        f"version {then} instead. The model fails in the same way without regions. Clone the tensor first."
    )


class Stored:
    """A tensor that cannot be recomputed. It checks its own version, as autograd does not under hooks."""

    __slots__ = ("segment", "tensor", "version")

    def __init__(self, tensor: Tensor, segment: TapeSegment, is_parameter: bool = False) -> None:
        self.tensor = tensor
        # Holding an operator's own output would make a cycle through its grad_fn.
        if not is_parameter and tensor.grad_fn is not None:
            is_wrapper = subclass.is_wrapper(tensor)
            with contextlib.nullcontext() if is_wrapper else torch_modes.no_python_dispatch():
                self.tensor = tensor.detach()
        self.version, self.segment = torch_tensors.version(tensor), segment

    def unpack(self) -> Tensor:
        if (version := torch_tensors.version(self.tensor)) != self.version:
            raise _modified(self.segment, self.tensor.shape, version, self.version)
        return self.tensor


class StoredView:
    """A view of a weight that ZeRO-3 frees. It is taken again of the weight that is gathered for backward."""

    __slots__ = ("geometry", "segment", "weight")

    def __init__(self, view: Tensor, weight: Tensor, segment: TapeSegment) -> None:
        self.geometry, self.segment = geometry_of(view), segment
        self.weight = Held(weight, geometry_of(weight), is_copy=False)

    def unpack(self) -> Tensor:
        return view_beside(self.weight.get(self.segment.name).detach(), self.weight.geometry, self.geometry)


class Dropped:
    """One saved tensor, as a view of a `Slot`. It is recomputed unless its storage is still alive."""

    __slots__ = ("geometry", "segment", "slot", "version", "version_alias")

    def __init__(self, tensor: Tensor, buffer: StorageState, value: Value, memory: Memory) -> None:
        owner = owner_of(tensor)
        self.slot = slot = memory.slot_for(buffer, value, owner)
        slot.for_function |= memory.in_function
        self.version_alias = None if slot.owner() is owner else torch_storage.version_alias(tensor)
        geometry = geometry_of(tensor)
        self.geometry = value.geometry if geometry == value.geometry else geometry
        self.version, self.segment = torch_tensors.version(tensor), memory.segment

    def unpack(self) -> Tensor:
        slot = self.slot
        version_alias = slot.version_alias if self.version_alias is None else self.version_alias
        if version_alias is not None and (version := torch_tensors.version(version_alias)) != self.version:
            raise _modified(self.segment, self.geometry[0], version, self.version)
        with _replaying:
            if slot.data is None:
                if (storage := slot.original_storage()) is not None:
                    return view_storage(storage, self.geometry)
                replay.restore(self.segment, slot)
            data = slot.take()
            slot.unread -= 1
            if slot.value is not None and slot.unread <= 0:
                slot.data = None
        return data if self.geometry == slot.geometry else view_beside(data, slot.geometry, self.geometry)


class Tracked:
    """A saved tensor that an executor follows."""

    __slots__ = ("executor", "saved", "token")

    def __init__(self, saved: Stored | Dropped, executor: Executor, token: object) -> None:
        self.saved, self.executor, self.token = saved, executor, token

    def unpack(self) -> Tensor:
        with self.executor.unpacking(self.token):
            return cast(Tensor, surviving(self.executor, self.saved.unpack, (), {}))


class SavedWrapper:
    """A `__torch_dispatch__` subclass, saved as its parts."""

    def __init__(self, wrapper: Tensor, parts: dict[str, Any], context: object, recorder: Recorder) -> None:
        # A jagged tensor's ragged size is the identity of its offsets, so those stay the objects they are.
        self.saved = {
            name: save(part, recorder)
            for name, part in parts.items()
            if isinstance(part, Tensor) and (part.is_floating_point() or not wrapper.is_nested)
        }
        self.rest = {name: part for name, part in parts.items() if name not in self.saved}
        self.cls, self.context, self.layout = type(wrapper), context, subclass.layout_of(wrapper)
        self.attributes = subclass.attributes(wrapper)
        self.segment = recorder.memory.segment
        self.original = weakref.ref(wrapper)
        self.version = torch_tensors.version(wrapper)

    def unpack(self) -> Tensor:
        original = self.original()
        if original is not None and (version := torch_tensors.version(original)) != self.version:
            raise _modified(self.segment, self.layout[0], version, self.version)
        parts = self.rest | {name: saved.unpack() for name, saved in self.saved.items()}
        wrapper = subclass.rewrap(self.cls, parts, self.context, self.layout)
        return subclass.with_python_state(wrapper, self.cls, self.attributes)


class SavedObject:
    """A saved tensor that backward expects with its type and attributes."""

    def __init__(self, tensor: Tensor, saved: "Saved") -> None:
        self.saved = saved
        self.cls = type(tensor)
        self.attributes = None if subclass.is_wrapper(tensor) else vars(tensor)
        self.requires_grad = tensor.requires_grad

    def unpack(self) -> Tensor:
        tensor = self.saved.unpack()
        if self.attributes is not None:
            tensor = subclass.retype(tensor.detach(), self.cls)
            tensor.__dict__ = self.attributes  # shared, as if it were the same object
        if not self.requires_grad:  # autograd hands these on as they are
            return tensor
        return subclass.Carrier.around(tensor)


Saved = Stored | StoredView | Dropped | Tracked | SavedWrapper | SavedObject


def save(tensor: Tensor, recorder: Recorder) -> Saved:
    """Return what autograd holds for `tensor`: a way to recompute it if there is one, or the tensor."""
    memory = recorder.memory
    if type(tensor) is not Tensor and subclass.is_wrapper(tensor):
        return _save_wrapper(tensor, recorder)
    buffer = memory.find(tensor) if tensor.layout is torch.strided else None
    if buffer is None or buffer.value is None or memory.has_odd_views:
        if not is_ordinary(tensor):
            return Stored(tensor, memory.segment)
        buffer = buffer or memory.meet(tensor)
    if buffer.is_parameter and is_partitioned_view(tensor):
        return StoredView(tensor, owner_of(tensor), memory.segment)
    saved: Stored | Dropped
    if (value := buffer.value or memory.offloaded(buffer, tensor)) is not None:
        saved = Dropped(tensor, buffer, value, memory)
    else:
        saved, buffer.saved = Stored(tensor, memory.segment, buffer.is_parameter), True
        if buffer.escaped and buffer.born >= 0:
            memory.segment.warn(
                "code outside the dispatcher took the address of a tensor. Call such kernels from a "
                "torch.autograd.Function to have their results recomputed."
            )
    if (executor := recorder.executor) is not None:
        with torch_modes.no_python_dispatch():
            return Tracked(saved, executor, executor.saved(tensor))
    return saved


def is_partitioned_view(tensor: Tensor) -> bool:
    weight = owner_of(tensor)
    is_view = weight is not tensor and sharding.is_partitioned(weight)
    return is_view and weight.untyped_storage() is tensor.untyped_storage()


def _save_wrapper(wrapper: Tensor, recorder: Recorder) -> Saved:
    segment = recorder.memory.segment
    if wrapper.grad_fn is not None or not wrapper.requires_grad:
        parts, context = subclass.inner_tensors(wrapper)
        if parts:
            return SavedWrapper(wrapper, parts, context, recorder)
        segment.warn(f"{type(wrapper).__name__} does not show its inner tensors. Give it __tensor_flatten__.")
    return Stored(wrapper, segment)


def unpack(saved: Saved) -> Tensor:
    with torch_tensors.no_torch_function():
        tensor = saved.unpack()
    if torch_engine.holds_what_it_has_unpacked():
        for name in getattr(saved, "__slots__", None) or list(vars(saved)):
            delattr(saved, name)  # as the usual engine would now let go of it
    return tensor
