"""What autograd holds in place of a tensor that a region saved for backward."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_modes, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._errors import ReplayError
from fxstruct._structure import subclass
from fxstruct._tape import replay
from fxstruct._tape.memory import Memory
from fxstruct._tape.values import Cell, Segment, geometry_of, view_storage

_replaying = threading.RLock()  # autograd has a thread for each device, and a region may span several


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def _modified(segment: Segment, size: Any, now: int, then: int) -> ReplayError:
    return ReplayError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"a tensor of shape {list(size)} that region {segment.name!r} saved is at version {now}; expected "
        f"version {then} instead. The model fails in the same way without regions. Clone the tensor first."
    )


class SavedTensor:
    """Holds its tensor until the region ends. From then on, if it can be recomputed, only the recipe."""

    __slots__ = ("__weakref__", "alias", "cell", "data", "geometry", "segment", "version")

    def __init__(self, tensor: Tensor, segment: Segment) -> None:
        # Holding an operator's own output would make a cycle through its grad_fn.
        self.alias = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = torch_tensors.version(tensor)
        self.data: Tensor | None = self.alias
        self.segment = segment
        self.cell: Any = None

    def drop(self, memory: Memory) -> None:
        tensor = self.alias
        cell: Cell | None = memory.find(tensor) if _is_droppable(tensor) else None
        if cell is None or not cell.recomputable:
            if cell is not None and cell.escaped:
                self.segment.warn(
                    "code outside the dispatcher took the address of a tensor. Call such kernels from a "
                    "torch.autograd.Function to have their results recomputed."
                )
            return
        self.cell, self.geometry, self.data = cell, geometry_of(tensor), None
        # Emptied, the alias still shares the version counter, so later writes are noticed.
        self.alias = tensor.detach()
        self.alias.data = _nothing(tensor.device)
        self.segment.saved.append(weakref.ref(self))

    def needs_replay(self, again: bool) -> bool:
        if self.data is not None:
            return False
        storage = self.cell.storage()
        if storage is not None and not again:  # it outlived the region after all
            self.data, self.cell = view_storage(storage, self.geometry), None
        return storage is None

    def receive(self, data: Tensor, again: bool) -> None:
        self.data = self.cell.value.view(data, self.geometry)
        if not again:
            self.cell = None

    def unpack(self) -> Tensor:
        if (version := torch_tensors.version(self.alias)) != self.version:
            size = self.geometry[0] if self.data is None else self.data.shape
            raise _modified(self.segment, size, version, self.version)
        with _replaying:
            if self.data is None:
                if (storage := self.cell.storage()) is not None:
                    return view_storage(storage, self.geometry)
                replay.restore(self.segment)
            data = self.data
            assert data is not None
            if self.cell is not None:  # the graph is retained, so the recipe will serve again
                self.data = None
            return data


def _is_droppable(tensor: Tensor) -> bool:
    return not subclass.is_wrapper(tensor) and is_ordinary(tensor)


class SavedWrapper:
    """A `__torch_dispatch__` subclass, saved as its parts."""

    def __init__(self, wrapper: Tensor, parts: dict[str, Any], context: Any, segment: Segment) -> None:
        self.parts = {
            name: save(part, segment) if isinstance(part, Tensor) else part for name, part in parts.items()
        }
        self.tensors = [name for name, part in parts.items() if isinstance(part, Tensor)]
        self.cls, self.context, self.layout = type(wrapper), context, subclass.layout_of(wrapper)
        self.attributes = subclass.attributes(wrapper)
        self.segment = segment
        self.original = weakref.ref(wrapper)
        self.version = torch_tensors.version(wrapper)

    def drop(self, memory: Memory) -> None:
        for name in self.tensors:
            self.parts[name].drop(memory)

    def unpack(self) -> Tensor:
        original = self.original()
        if original is not None and (version := torch_tensors.version(original)) != self.version:
            raise _modified(self.segment, self.layout[0], version, self.version)
        parts = self.parts | {name: self.parts[name].unpack() for name in self.tensors}
        wrapper = subclass.rewrap(self.cls, parts, self.context, self.layout)
        return subclass.dress(wrapper, self.cls, self.attributes)


def save(tensor: Tensor, segment: Segment) -> SavedTensor | SavedWrapper:
    if not subclass.is_wrapper(tensor):
        with torch_modes.no_python_dispatch():
            return SavedTensor(tensor, segment)
    if tensor.grad_fn is not None or not tensor.requires_grad:
        parts, context = ({}, None) if tensor.is_nested else subclass.inner_tensors(tensor)
        if parts:
            return SavedWrapper(tensor, parts, context, segment)
        segment.warn(f"{type(tensor).__name__} does not show its inner tensors. Give it __tensor_flatten__.")
    return SavedTensor(tensor, segment)


class SavedObject:
    """A saved tensor that backward expects with its type and attributes."""

    def __init__(self, tensor: Tensor, saved: SavedTensor | SavedWrapper) -> None:
        self.saved = saved
        self.cls = type(tensor)
        self.attributes = None if subclass.is_wrapper(tensor) else vars(tensor)
        self.requires_grad = tensor.requires_grad

    def unpack(self) -> Tensor:
        tensor = self.saved.unpack().detach() if self.attributes is not None else self.saved.unpack()
        if self.attributes is not None:
            tensor = subclass.retype(tensor, self.cls)
            tensor.__dict__ = self.attributes  # shared, as if it were the same object
        if not self.requires_grad:  # autograd hands these on as they are
            return tensor
        return subclass.Carrier.around(tensor)


def unpack(saved: SavedTensor | SavedWrapper | SavedObject) -> Tensor:
    with torch_tensors.no_torch_function():
        return saved.unpack()
