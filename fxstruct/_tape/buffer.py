"""What a recording knows of one storage."""

import weakref

import torch

from fxstruct._tape import offload
from fxstruct._tape.held import Held
from fxstruct._tape.values import Slot, Value, referent

FROM_OUTSIDE = -1


class StorageState(weakref.ref[torch.UntypedStorage]):
    """One live storage during forward, weakly. Each write gives it another `Value`."""

    key: int  # the id of the storage
    born: int  # the order of the operation that made it
    is_activation: bool
    is_parameter = False
    value: Value | None = None  # its contents, if they can be recomputed
    kept: weakref.ref[Value] | None = None  # or else its contents as some operation has read them
    slot: weakref.ref[Slot] | None = None
    marked = False  # it is copy-on-write, so that an access outside the dispatcher shows
    escaped = False  # someone has its address, and may write at any time
    saved = False  # autograd holds it as it is
    leaving: weakref.ref[offload.HostCopy] | None = None

    def held(self) -> Held | None:
        value = referent(self.kept)
        return None if value is None else value.held

    def forget(self) -> None:
        """Stop knowing the contents. Saved tensors that were dropped now need the storage itself."""
        if (slot := referent(self.slot)) is not None and slot.value is not None:
            slot.watch()
            slot.value.slot = None
            slot.pinned, slot.value, self.saved = self(), None, True
        self.value = self.kept = None

    def become(self, value: Value) -> None:
        """Set the contents to `value`, also for the tensors that were saved before."""
        self.value, self.kept, self.marked, self.escaped = value, None, True, False
        if (slot := referent(self.slot)) is not None and slot.data is None:
            if slot.value is not None:
                slot.value.slot = None
            slot.value, slot.geometry, slot.pinned, value.slot = value, value.geometry, None, self.slot

    def watch_slot(self) -> None:
        """Before a write, have the dropped tensors check its version, or stop reading this storage."""
        if (slot := referent(self.slot)) is not None and not slot.watch() and slot.value is not None:
            slot.original_storage, self.slot = lambda: None, None

    def wait_for_offload(self) -> None:
        if (copy := referent(self.leaving)) is not None:
            copy.let_go()
