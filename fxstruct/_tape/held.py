"""Holding the tensors that a replay starts from, as they were when forward read them.

The tensor itself is held, with its version. A write that is recorded or announced first saves what it
overwrites. Past the allowance for copies it leaves a checksum instead, and backward reads the tensor wherever
it still has those values, as after a weight was moved or cast. If it has them nowhere, backward raises.
"""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_storage, torch_tensors
from fxstruct._errors import ReplayError
from fxstruct._tape import modes, writes
from fxstruct._tape.geometry import Geometry, copy_span, copy_storage, geometry_of, overlap, view_storage

aten = torch.ops.aten
_ALONG_A_DIMENSION = (aten.index_copy_, aten.index_add_, aten.index_fill_, aten.index_reduce_)
_SCATTERS = (aten.scatter_, aten.scatter_add_, aten.scatter_reduce_)
RESIZES = (aten.resize_, aten.resize_as_)
# The tensors held on each storage, over all recordings.
_watching = weakref.WeakKeyDictionary[torch.UntypedStorage, set[weakref.ref["Held"]]]()
# Bytes, in all, of the weights and buffers that are copied in case they change. MoCo's queue takes half.
COPY_ALLOWANCE = 64 * 2**20
_allowed = weakref.WeakKeyDictionary["Held", int]()  # with the bytes of each one's copy
_defensive_copies = weakref.WeakKeyDictionary["Held", int]()  # with the start of the segment that read each


class Write:
    """The elements of `target` that a call is about to change."""

    def __init__(self, target: Tensor, packet: object = None, args: Sequence[Any] = ()) -> None:
        self.target, self.resizes = target, packet in RESIZES
        self.indices: list[Tensor | None] | None = None  # as for aten.index
        self.scatter: tuple[int, Tensor] | None = None
        count = target.numel()
        if packet is aten.index_put_ and all(i is None or i.dtype is torch.int64 for i in args[1]):
            self.indices = list(args[1])
        elif packet in _ALONG_A_DIMENSION and target.dim():
            self.indices = [*[None] * (args[1] % target.dim()), args[2]]
        elif packet in _SCATTERS:
            self.scatter, count = (args[1], args[2]), args[2].numel()
        if self.indices is not None and count:
            used = {dim: index for dim, index in enumerate(self.indices) if index is not None}
            count //= math.prod(target.shape[dim] for dim in used)
            count *= math.prod(torch.broadcast_shapes(*(index.shape for index in used.values())))
        self.nbytes = sys.maxsize if self.resizes else count * target.element_size()


class Undo:
    """What a write replaced."""

    def __init__(self, write: Write) -> None:
        self.geometry, self.nbytes = geometry_of(write.target), write.nbytes
        self.indices = write.indices and [None if index is None else index.clone() for index in write.indices]
        self.scatter = write.scatter and (write.scatter[0], write.scatter[1].clone())
        self.old = self._read(write.target)

    def _read(self, target: Tensor) -> Tensor:
        if self.indices:
            found: Tensor = aten.index(target, self.indices)
            return found
        return target.gather(*self.scatter) if self.scatter else target.clone()

    def swap(self, storage: torch.UntypedStorage, contents: Tensor | None = None) -> Tensor:
        """Put the old elements, or `contents`, into `storage`. Returns those that were there."""
        target = view_storage(storage, self.geometry)
        present, contents = self._read(target), self.old if contents is None else contents
        if self.indices:
            aten.index_put_(target, self.indices, contents)
        elif self.scatter:
            target.scatter_(*self.scatter, contents)
        else:
            target.copy_(contents)
        return present


@contextlib.contextmanager
def undone(storage: torch.UntypedStorage, writes: Sequence[Undo]) -> Iterator[None]:
    """Give `storage` its earlier contents for a moment. No version counter moves."""
    with contextlib.ExitStack() as redo:
        for undo in reversed(writes):
            redo.callback(undo.swap, storage, undo.swap(storage))
        yield


def holders_of(storage: torch.UntypedStorage) -> list["Held"]:
    return [held for reference in tuple(_watching.get(storage, ())) if (held := reference()) is not None]


def stop_watching(storage: torch.UntypedStorage) -> None:
    """Forget the holders of a storage that an engine frees and fills again, which is no write to undo."""
    _watching.pop(storage, None)


class Held:
    """A tensor that a replay starts from: a private copy, or the user's own with its expected version."""

    many_views = False  # operands see more of the storage than `geometry` covers
    lazy: Tensor | None = None  # a copy-on-write snapshot, only while forward runs
    undo: tuple[Undo, ...] = ()  # the writes to take back, oldest first
    version_alias: Tensor | None = None  # shares the user's version counter
    version: int | None = None
    is_saved = False  # by autograd, as it is
    saved_beside = frozenset[int]()  # the ids of the weights' storages that its region has saved
    is_outdated = False  # its storage may have changed since, so a later reader needs another holder
    _watch: object = None  # keeps its changes announced
    checksum: Tensor | None = None  # once the version can no longer be trusted
    _was_moved = False  # or cast, which is meant to leave the values as they are

    def __init__(self, tensor: Tensor, geometry: Geometry, *, is_copy: bool, is_state: bool = False) -> None:
        """`is_state` says that it is a weight or a buffer, whose changes must be announced."""
        self.tensor, self.geometry, self.is_copy = tensor, geometry, is_copy
        self.original_storage = weakref.ref(tensor.untyped_storage())
        if not is_copy:
            self.follow(tensor)
            self._device, self._watch = tensor.device, writes.watching() if is_state else None
            holders = _watching.setdefault(tensor.untyped_storage(), set())
            holders.add(weakref.ref(self, holders.discard))

    def follow(self, version_alias: Tensor) -> None:
        """Expect the version that `version_alias` has now."""
        if not version_alias.is_inference():
            self.version_alias, self.version = version_alias, torch_tensors.version(version_alias)

    def _is_unchanged(self) -> bool:
        return self.version_alias is None or self.version in (None, torch_tensors.version(self.version_alias))

    def get(self, region: str) -> Tensor:
        """Return the tensor, to which `undo` must still be applied. Raises if it has changed otherwise."""
        if self.is_copy:
            return self.tensor
        tensor, storage = self.tensor, self.original_storage()
        is_replaced = storage is not None and storage is not tensor.untyped_storage() and storage.nbytes()
        tensor = view_storage(storage, self.geometry) if storage is not None and is_replaced else tensor
        size, stride, _, dtype = self.geometry
        if self.checksum is not None:
            places = (tensor, self.tensor) if is_replaced else (tensor,)
            for found in (self._as_it_lay(place) for place in places if place.shape == size):
                mismatches = writes.mismatches(found, self.checksum)
                if self._was_moved and found.is_cuda and not is_replaced and torch_engine.in_backward():
                    # To wait for each weight's check would leave the device idle.
                    torch_engine.after_backward(functools.partial(self._check, mismatches, region))
                    return found
                if not writes.any_of(mismatches):
                    return found
            problem = "changed"
        elif (tensor.shape, tensor.stride(), tensor.dtype) != (size, stride, dtype) and self.many_views:
            problem = "replaced or freed"
        elif tensor.shape != size or (tensor.numel() and not tensor.untyped_storage().nbytes()):
            problem = "resized or freed"
        elif not self._is_unchanged():
            problem = "modified by an inplace operation"
        else:
            return tensor
        raise self._error(problem, region)

    def _check(self, mismatches: Tensor, region: str) -> None:
        if writes.any_of(mismatches):
            raise self._error("changed", region)

    def _error(self, problem: str, region: str) -> ReplayError:
        base = torch_tensors.owner_of(self.tensor)
        size = self.geometry[0] if base is self.tensor else base.shape
        return ReplayError(
            f"Region {region!r} recomputes from a tensor of shape {list(size)} that has been {problem} since "
            "forward. Change weights and large buffers after backward, or give the region a clone."
        )

    def _as_it_lay(self, tensor: Tensor) -> Tensor:
        size, stride, _, dtype = self.geometry
        if (tensor.stride(), tensor.dtype, tensor.device) == (stride, dtype, self._device):
            return tensor
        return torch.empty_strided(size, stride, dtype=dtype, device=self._device).copy_(tensor.detach())

    def contents(self, reader: str) -> Tensor:
        """Return the values that forward read."""
        if self.undo:
            self.take_copy()
        return self.get(reader)

    def is_allowed_a_copy(self) -> bool:
        nbytes = self.tensor.untyped_storage().nbytes() if self.many_views else self.tensor.nbytes
        if is_allowed := nbytes + sum(_allowed.values()) <= COPY_ALLOWANCE:
            _allowed[self] = nbytes
        return is_allowed

    def before_change(self, change: writes.Change) -> None:
        if self._watch is None or (self.is_saved and change is writes.Change.WRITE):  # autograd refuses too
            return
        self.is_outdated = True
        if self.is_copy:
            self.version_alias = None  # only the copy is sure to have the old contents now
        elif self.checksum is None and self._is_unchanged():
            is_worth_it = change is not writes.Change.MOVE or self.tensor.dim() < 2
            if self.undo or (is_worth_it and self.is_allowed_a_copy()):
                self.take_copy()
            elif self.tensor.untyped_storage().nbytes():
                self.checksum, self._was_moved = writes.checksum(self.tensor), change is writes.Change.MOVE

    def own(self, copy: Tensor) -> None:
        self.tensor, self.is_copy = copy, True
        self.lazy = self.version_alias = None

    def _copy(self) -> Tensor:
        return copy_storage(self.tensor) if self.many_views or self.undo else copy_span(self.tensor.detach())

    def take_copy(self) -> None:
        """Replace the user's tensor by a copy. One that has already changed stays, so that `get` raises."""
        storage = self.tensor.untyped_storage()
        intact = storage is self.original_storage() and storage.nbytes()
        if not self.is_copy and intact and self._is_unchanged() and self.checksum is None:
            with torch.inference_mode(False), torch.no_grad():  # the write may come from an evaluation
                copy = self._copy()
                for undo in reversed(self.undo):
                    undo.swap(copy.untyped_storage())
            self.own(copy)
            self.undo = ()

    def take_defensive_copy(self, order: int) -> None:
        """Copy an input that the caller may yet overwrite. Usually it dies, and the copy takes its place."""
        storage, version_alias = self.original_storage(), self.version_alias
        if storage is None or version_alias is None or (self.undo and self.many_views):
            self.take_copy()
            return
        if not self._is_unchanged():
            return
        if self.undo:  # a slice of a queue, say, whose whole storage is far larger
            with torch.no_grad(), undone(storage, self.undo):
                self.own(copy_span(view_storage(storage, self.geometry)))
            self.undo = ()
            return
        for other in holders_of(storage):
            covers = other.geometry == self.geometry and other.many_views >= self.many_views
            if other.is_copy and other.version_alias is not None and other.version == self.version and covers:
                self.tensor = other.tensor
                break
        else:
            self.tensor = self._copy()
        self.is_copy, self.version_alias = True, torch_storage.version_alias(version_alias)
        _defensive_copies[self] = order

    def _drop_defensive_copy(self) -> None:
        storage = self.original_storage()
        if storage is not None and self.version_alias is not None and self._is_unchanged():
            self.tensor, self.is_copy = view_storage(storage, self.geometry), False


def _before_change(storages: list[torch.UntypedStorage], change: writes.Change) -> None:
    if holders := [held for storage in storages for held in holders_of(storage)]:
        written = set(map(id, storages if change is writes.Change.WRITE else ()))
        with modes.stacked([]):
            for held in holders:
                if held.saved_beside.isdisjoint(written):  # or autograd will refuse that region's backward
                    held.before_change(change)


writes.listeners.append(_before_change)


def keep_defensive_copies(storage: torch.UntypedStorage) -> None:
    """Make the copies of a storage permanent, because it may have changed with no new version."""
    for held in holders_of(storage):
        if held.is_copy:
            held.version_alias = None


def drop_defensive_copies(until: int) -> None:
    """Free the copies whose originals are still alive and unchanged, now that backward has begun."""
    if _defensive_copies:
        for held, order in list(_defensive_copies.items()):
            if order <= until:
                _defensive_copies.pop(held, None)
                held._drop_defensive_copy()


UNDO_SHARE = 0.25  # of a tensor. Once more has been overwritten, one whole copy is cheaper than the pieces


def protect(write: Write) -> list[Held]:
    """Save what `write` is about to destroy. Returns the holders that go on watching its storage."""
    storage = write.target.untyped_storage()
    watching, undo, whole = [], None, None
    for held in holders_of(storage):
        held.lazy = None
        if held.is_copy:
            held.version_alias = None  # only the copy has the old contents now
        elif not held._is_unchanged() or held.checksum is not None:
            continue
        elif not (held.many_views or write.resizes or overlap(held.geometry, geometry_of(write.target))):
            watching.append(held)
        elif write.nbytes + sum(step.nbytes for step in held.undo) <= UNDO_SHARE * held.tensor.nbytes:
            undo = undo or Undo(write)
            held.undo += (undo,)
            watching.append(held)
        elif whole is not None and not held.undo:
            held.own(view_storage(whole, held.geometry))
        else:
            shareable = held.many_views and not held.undo
            held.take_copy()
            whole = held.tensor.untyped_storage() if shareable and held.is_copy else whole
    for held in watching:
        held.version = None  # the write moves it on, after the recorder has returned
    return watching
