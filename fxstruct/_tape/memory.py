"""The recorder's view of memory: what each storage holds, and how to get that back later.

While a recording runs, the storages of its results and of the activations that it reads are marked
copy-on-write. Whoever asks for an address, as a kernel outside the dispatcher must, clears that mark,
and so the recorder learns of it. Weights and buffers are never marked, and no mark outlives the recording.
"""

import collections
import functools
import weakref
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from fxstruct._compat import torch_autograd, torch_modes, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_parameter, owner_of
from fxstruct._regions.policy import SavePolicy
from fxstruct._tape import held as holding
from fxstruct._tape import offload
from fxstruct._tape.geometry import Geometry, copy_span, geometry_of, span_bytes, view_storage
from fxstruct._tape.held import Held, Write
from fxstruct._tape.values import (
    FROM_OUTSIDE,
    Operand,
    Operation,
    Slot,
    StorageState,
    TapeSegment,
    Value,
    View,
    clock,
    referent,
)

# An input up to the first size is always copied, and so is a bias or a statistic up to the second, so that a
# write which no version counter shows is harmless.
COPIED_BYTES, COPIED_VECTOR_BYTES = 2 * 1024, 64 * 1024
MAX_PENDING_OFFLOADS = 2  # storages on their way to the host, each of which still takes device memory


class Memory:
    """The state of each live storage in one recording."""

    segment: TapeSegment  # the innermost that is running

    def __init__(self, inputs: Sequence[object]) -> None:
        self.buffers: dict[int, StorageState] = {}  # by the id of each storage that is alive
        self.recent: list[StorageState] = []  # results that may be alive at the next block boundary
        self._on_death = functools.partial(_remove, self.buffers)
        self._inputs = {id(arg.untyped_storage()) for arg in inputs if _is_activation(arg)}
        self._holders: list[tuple[weakref.ref[Held], StorageState]] = []
        self._overwritten: list[weakref.ref[Held]] = []
        self._largest_result = 0
        self.in_function = False  # whether what is being saved is a custom Function's
        self.lent: set[int] = set()  # the buffers that the running Function's kernels need no snapshot of
        self.has_odd_views = False  # whether a tensor on a known storage may yet not be ordinary
        self._leaving: collections.deque[offload.HostCopy] = collections.deque()

    def _add(self, storage: torch.UntypedStorage, born: int, is_activation: bool) -> StorageState:
        buffer = self.buffers[id(storage)] = StorageState(storage, self._on_death)
        buffer.key, buffer.born, buffer.is_activation = id(storage), born, is_activation
        return buffer

    def find(self, tensor: Tensor) -> StorageState | None:
        """Return the state of the storage of `tensor`, if it is known.

        A cleared copy-on-write mark shows that its address was taken, so its contents are forgotten.
        """
        buffer = self.buffers.get(id(tensor.untyped_storage()))
        if buffer is not None and buffer.marked and not torch_storage.is_copy_on_write(tensor):
            if (held := buffer.held()) is not None and held.lazy is not None:
                held.own(held.lazy)
            holding.keep_defensive_copies(tensor.untyped_storage())
            buffer.forget()
            buffer.marked, buffer.escaped = False, True
        return buffer

    def buffer_of(self, tensor: Tensor) -> StorageState:
        return self.find(tensor) or self.meet(tensor)

    def meet(self, tensor: Tensor) -> StorageState:
        """Add the buffer of a tensor that no recorded operator has made."""
        storage, owner = tensor.untyped_storage(), owner_of(tensor)
        if is_parameter(tensor):
            buffer = self._add(storage, FROM_OUTSIDE, False)
            buffer.is_parameter = True
            return buffer
        computed = not owner.is_leaf
        is_activation = computed or id(storage) in self._inputs
        buffer = self._add(storage, FROM_OUTSIDE, is_activation and storage.resizable())
        if computed and self.segment.offloads and (link := self._link_for(storage)):
            self.has_odd_views = True
            with torch_modes.no_python_dispatch(), torch_modes.below_autograd():
                copy = offload.shared_copy(storage, link, torch_tensors.version(tensor))
                self._stand_in(buffer, tensor, Value(geometry_of(tensor), None), copy)
        return buffer

    def read(self, tensor: Tensor) -> tuple[StorageState, Operand, Value]:
        """Note that an operator reads `tensor`. Return its storage, its operand and its contents."""
        buffer, geometry = self.buffer_of(tensor), geometry_of(tensor)
        value = buffer.value or self.offloaded(buffer, tensor)
        if value is None:
            value = self._stored_value(tensor, buffer, geometry)
        elif (source := value.operation) is not None and source.order < self.segment.start:
            self.segment.owner_of(source).exports.append(weakref.ref(value))
        return buffer, value if geometry == value.geometry else View(value, geometry), value

    def _stored_value(self, tensor: Tensor, buffer: StorageState, geometry: Geometry) -> Value:
        """Return a value that preserves the present contents of a tensor that cannot be recomputed."""
        value = referent(buffer.kept)
        if value is None or (value.held and value.held.is_outdated):
            owner = tensor
            if buffer.is_parameter:
                # A view would keep the memory of a weight that an engine has moved, cast or freed.
                owner = owner_of(tensor)
                owner = owner if owner.untyped_storage() is tensor.untyped_storage() else tensor
            elif buffer.escaped or not (buffer.is_activation or _can_be_watched(tensor)):
                return Value(geometry, None, held=Held(copy_span(tensor), geometry, is_copy=True))
            value = Value(geometry if owner is tensor else geometry_of(owner), None)
            if buffer.born == FROM_OUTSIDE:
                self._hold(buffer, value, owner)
            else:  # an alias, so that a profile sees when the model's Python lets go of the tensor
                alias = view_storage(tensor.untyped_storage(), geometry)
                self._hold(buffer, value, alias).version_alias = None
        held = value.held
        assert held is not None
        if held.version_alias is None and not held.is_copy:
            held.follow(tensor if buffer.born == FROM_OUTSIDE else torch_storage.version_alias(tensor))
        held.many_views |= geometry != value.geometry
        return value

    def _hold(self, buffer: StorageState, value: Value, tensor: Tensor) -> Held:
        is_state = buffer.born == FROM_OUTSIDE and tensor.is_leaf
        value.held, value.operation = Held(tensor, value.geometry, is_copy=False, is_state=is_state), None
        buffer.kept = weakref.ref(value)
        self.segment.stores_results |= buffer.born != FROM_OUTSIDE and tensor.nbytes > COPIED_BYTES
        self._holders.append((weakref.ref(value.held), buffer))
        return value.held

    def before_reading(self, buffers: list[StorageState]) -> None:
        """Drop snapshots, since some kernels ask to write what they only read, which would copy them."""
        for buffer in buffers:
            if buffer.kept is not None and (held := buffer.held()) is not None:
                held.lazy = None

    def after_reading(self, buffers: list[StorageState], tensors: list[Tensor]) -> None:
        for buffer, tensor in zip(buffers, tensors, strict=True):
            if buffer.value is None:
                if buffer.is_activation and not buffer.escaped:
                    self.guard(buffer, tensor)
            elif not torch_storage.is_copy_on_write(tensor):
                torch_storage.mark(tensor)

    def guard(self, buffer: StorageState, tensor: Tensor) -> None:
        """Mark a stored activation, and snapshot it against writes that the dispatcher does not see."""
        held = buffer.held()
        if held is not None and not held.is_copy and buffer.key not in self.lent:
            held.lazy = torch_storage.lazy_copy(held.tensor)
        buffer.marked = (held is not None and held.lazy is not None) or torch_storage.mark(tensor)

    def lend(self, buffer: StorageState, tensor: Tensor) -> None:
        """Let a Function's kernels take the address of an activation without that copying it."""
        self.lent.add(buffer.key)
        if buffer.value is None:
            self.before_reading([buffer])
            self.guard(buffer, tensor)

    def take_back(self, buffer: StorageState, tensor: Tensor, value: Value | None) -> None:
        """Note that a lent storage still holds `value`, and that its address is no longer in use."""
        if buffer.escaped and value is not None:
            if value.held is not None and value.held.original_storage() is buffer():
                buffer.kept = weakref.ref(value)
            elif torch_storage.mark(tensor):
                buffer.become(value)
        buffer.escaped = False
        self.after_reading([buffer], [tensor])

    def prepare_write(self, write: Write) -> StorageState:
        """Preserve what `write` will overwrite, and clear the mark so that the storage keeps its address."""
        buffer = self.buffer_of(write.target)
        buffer.wait_for_offload()
        buffer.watch_slot()
        self._overwritten += map(weakref.ref, holding.protect(write))
        buffer.kept = None
        self.unmark(buffer)
        return buffer

    def unmark(self, buffer: StorageState) -> None:
        if (held := buffer.held()) is not None:
            held.lazy = None
        if buffer.marked and (storage := buffer()) is not None:
            torch_storage.unmark(storage)
        buffer.marked = False

    def disown(self, storage: torch.UntypedStorage) -> None:
        """Forget the contents of a storage that code outside the tape is about to use."""
        if (buffer := self.buffers.get(id(storage))) is not None:
            buffer.wait_for_offload()
            self.unmark(buffer)
            buffer.forget()

    def add_result(self, tensor: Tensor, operation: Operation | None, index: int) -> StorageState | None:
        """Note that `operation` made `tensor`, unless it is a view of something older."""
        storage = tensor.untyped_storage()
        if id(storage) in self.buffers or not torch_storage.mark(tensor):
            return None
        buffer = self._add(storage, next(clock) if operation is None else operation.order, True)
        buffer.marked, self._largest_result = True, max(self._largest_result, storage.nbytes())
        self.recent.append(buffer)
        if operation is not None:
            buffer.value = Value(geometry_of(tensor), operation, index)
        return buffer

    def rewrite(self, buffer: StorageState, tensor: Tensor, operation: Operation, index: int) -> None:
        """Note that `operation` has written the storage of `buffer`."""
        if torch_storage.mark(tensor):
            buffer.become(Value(geometry_of(tensor), operation, index))
        else:
            buffer.forget()

    def adopt(self, tensor: Tensor, value: Value) -> None:
        """Note that a backward inside the region recomputed `value`, so that it can be dropped again."""
        if value.operation is not None and (buffer := self.add_result(tensor, None, 0)) is not None:
            buffer.value = value

    def store(self, buffer: StorageState, save_policy: SavePolicy, tensor: Tensor | None = None) -> None:
        """Have replay start from the present contents of `buffer`, on the device or from the host."""
        storage, value = buffer(), buffer.value
        if storage is None or buffer.escaped or (value is not None and is_offloaded(value)):
            return
        offloads = save_policy is SavePolicy.OFFLOAD or self.segment.offloads
        link = self._link_for(storage) if offloads and buffer.is_activation else None
        if value is None:
            if link is None or tensor is None or buffer.kept:
                return
            value = Value(geometry_of(tensor), None)
        stand_in = view_storage(storage, value.geometry)
        if buffer.marked and not torch_storage.is_copy_on_write(stand_in):
            self.find(stand_in)
        elif link is not None:
            self._stand_in(buffer, stand_in, value, offload.HostCopy(storage, link, self.segment.on_demand))
        else:
            buffer.forget()
            held = self._hold(buffer, value, stand_in)
            held.many_views = True
            held.version_alias = None  # the stand-in's version counter is not the user's
            self.guard(buffer, stand_in)

    def offloaded(self, buffer: StorageState, tensor: Tensor) -> Value | None:
        """Return the recomputable contents of `buffer`, after offloading them if the region offloads."""
        if self.segment.offloads and buffer.born != FROM_OUTSIDE:
            with torch_modes.no_python_dispatch(), torch_modes.below_autograd():
                self.store(buffer, SavePolicy.OFFLOAD, tensor)
        return buffer.value

    def _link_for(self, storage: torch.UntypedStorage) -> offload.Link | None:
        link = offload.link_to(storage.device)
        if link is None and not self.segment.on_demand:  # a plan is for one device, and speaks for itself
            message = f"offloading changes nothing on {storage.device.type}, whose memory is the host's."
            self.segment.call.region.warn("offload", message)
        if link is None or storage.nbytes() < offload.SMALLEST_OFFLOAD:
            return None
        if link.make_room(storage.nbytes()):
            return link
        self.segment.call.region.warn("pinning", "no more host memory can be pinned, so less is offloaded.")
        return None

    def _stand_in(self, buffer: StorageState, tensor: Tensor, value: Value, copy: offload.HostCopy) -> None:
        """Make `value` recomputable by fetching `copy` from the host."""
        self._leaving.append(copy)
        if len(self._leaving) > MAX_PENDING_OFFLOADS and not self.segment.on_demand:
            self._leaving.popleft().let_go()
        if torch_storage.mark(tensor):
            fetch = Operation(copy, copy.fetch, [value.geometry], {}, [])
            if value.operation is not None:
                fetch.order = value.operation.order
            value.operation, value.index, buffer.leaving = fetch, 0, weakref.ref(copy)
            buffer.become(value)

    def slot_for(self, buffer: StorageState, value: Value, owner: Tensor) -> Slot:
        slot = referent(buffer.slot)
        if slot is None or slot.value is not value:
            slot = Slot(value, value.geometry, buffer, weakref.ref(owner))
            buffer.slot = value.slot = weakref.ref(slot)
            if self.segment.on_demand and value.operation is not None:
                value.operation.siblings += (weakref.ref(value),)
        if slot.segment is not self.segment:
            slot.segment = self.segment
            self.segment.slots.append(weakref.ref(slot))
        slot.users += 1
        return slot

    def finish_offloads(self) -> None:
        while self._leaving:
            self._leaving.popleft().let_go()

    def release(self) -> None:
        """Clear every mark, and settle how each held tensor waits for backward."""
        for buffer in list(self.buffers.values()):
            if (storage := buffer()) is None or not buffer.is_activation:
                continue
            held, value = buffer.held(), buffer.value
            if held is not None and held.lazy is not None:
                self.find(held.tensor)
            elif value is not None and referent(buffer.slot) is not None:
                self.find(view_storage(storage, value.geometry))
                buffer.watch_slot()
            self.unmark(buffer)
            buffer.value = None
        weights = () if self.segment.on_demand else list(self.buffers.values())
        saved = frozenset(buffer.key for buffer in weights if buffer.is_parameter and buffer.saved)
        self.buffers.clear()
        self.recent.clear()
        for reference in self._overwritten:
            if (held := reference()) is not None and held.version_alias is not None:
                held.follow(held.version_alias)
        for reference, buffer in self._holders:
            if (held := reference()) is not None and not held.is_copy:
                held.saved_beside = saved
                self._settle(held, buffer)
        self._holders.clear()

    def _settle(self, held: Held, buffer: StorageState) -> None:
        """Decide whether a held tensor waits for backward as itself or as a copy.

        The plain model lets the caller overwrite whatever autograd has not saved, so such a tensor is copied
        if that is cheap. Otherwise its version is checked in backward.
        """
        tensor, held.is_saved = held.tensor, buffer.saved
        nbytes, computed = span_bytes(tensor), buffer.born != FROM_OUTSIDE or not tensor.is_leaf
        small = nbytes <= COPIED_BYTES if buffer.saved else is_small(tensor)
        small &= not (held.many_views and tensor.untyped_storage().nbytes() > COPIED_VECTOR_BYTES)
        is_weight = buffer.is_parameter or (tensor.requires_grad and not computed)
        if not buffer.is_parameter and not torch_autograd.is_flat_parameter(tensor):
            # A later in-place operator could lead from the tensor's grad_fn back to this recording.
            alias, held.tensor = held.version_alias, tensor.detach()
            if alias is not None:
                held.version_alias = held.tensor if alias is tensor else torch_storage.version_alias(alias)
            tensor = held.tensor
        if buffer.is_activation and not held.undo and torch_storage.is_only_user(tensor):
            held.own(tensor)
        elif small or (buffer.is_activation and held.version_alias is None and not buffer.saved):
            held.take_copy()
        elif not buffer.saved and self._is_worth_a_copy(held, buffer, computed, is_weight):
            held.take_defensive_copy(self.segment.start)

    def _is_worth_a_copy(self, held: Held, buffer: StorageState, computed: bool, is_weight: bool) -> bool:
        nbytes = held.tensor.untyped_storage().nbytes() if held.many_views else span_bytes(held.tensor)
        if is_weight:
            return nbytes <= COPIED_VECTOR_BYTES
        if buffer.is_activation and not self.segment.on_demand:
            return computed or nbytes <= self._largest_result
        return not computed and nbytes <= self._largest_result and held.is_allowed_a_copy()


def _is_activation(arg: object) -> TypeGuard[Tensor]:
    """Whether an argument of a region is data, and no weight."""
    if not isinstance(arg, Tensor) or torch_tensors.defines_dispatch(type(arg)):
        return False
    if arg.layout is not torch.strided or torch_tensors.is_functorch_wrapper(arg) or is_parameter(arg):
        return False
    owner = owner_of(arg)
    return not (owner.is_leaf and owner.requires_grad)


def _remove(buffers: dict[int, StorageState], buffer: StorageState) -> None:
    buffers.pop(buffer.key, None)
    buffer.value = None


def is_small(tensor: Tensor) -> bool:
    return span_bytes(tensor) <= (COPIED_VECTOR_BYTES if tensor.dim() == 1 else COPIED_BYTES)


def _can_be_watched(tensor: Tensor) -> bool:
    """Whether writes will move the version. Kernels write small buffers, and NumPy its memory, without."""
    return not is_small(tensor) and tensor.untyped_storage().resizable()


def is_offloaded(value: Value) -> bool:
    return value.operation is not None and isinstance(value.operation.operator, offload.HostCopy)
