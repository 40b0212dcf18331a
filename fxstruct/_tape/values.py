"""What a recording is made of.

The tape follows storages, not tensors, so views need no record. Every strong link points from a result
to what it was made from. An operation therefore lives exactly as long as some saved tensor needs it, and
no garbage collection is involved.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxstruct._compat import torch_storage
from fxstruct._compat.torch_flags import Flags
from fxstruct._regions.label import RegionCall
from fxstruct._tape import offload
from fxstruct._tape.geometry import Geometry
from fxstruct._tape.held import Held

clock = itertools.count()  # orders the operations and segments of all recordings

T = TypeVar("T")
FROM_OUTSIDE = -1


def referent(reference: Callable[[], T | None] | None) -> T | None:
    return None if reference is None else reference()


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """What a storage contained at one moment. It outlives the storage, and is what a replay computes.

    It is `held`, or result `index` of `operation`. As an operand, it is the view that `geometry` describes.
    """

    geometry: Geometry
    operation: "Operation | None"
    index: int = 0
    held: Held | None = None
    slot: "weakref.ref[Slot] | None" = None


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class View:
    """An operand that sees a value through another geometry."""

    value: Value
    geometry: Geometry


Operand = Value | View


def value_of(operand: Operand) -> Value:
    return operand.value if isinstance(operand, View) else operand


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Operation:
    """One recorded call. Its results are the tensors it returned, then the ones it wrote to."""

    operator: Any
    run: Callable[..., Any]
    args: Sequence[Any]  # with an operand in place of each tensor, as in `kwargs`
    kwargs: dict[str, Any]
    reads: list[Value]
    written: Sequence[Operand] = ()
    flags: Flags | None = None  # None for what is not one of torch's operators
    order: int = dataclasses.field(default_factory=clock.__next__)
    siblings: tuple[weakref.ref[Value], ...] = ()  # its results that have been saved
    nondeterministic: bool = False  # its last bits, or those of what it reads, may differ from run to run


@dataclasses.dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Slot:
    """Where a replay puts one `Value` in backward, for all the `Dropped` tensors that view it."""

    value: Value | None  # what to recompute
    geometry: Geometry
    original_storage: Callable[[], torch.UntypedStorage | None]  # while something else keeps it alive
    owner: weakref.ref[Tensor]  # the tensor that the saved ones are, or are views of
    stored: torch.UntypedStorage | None = None  # the original storage, once it cannot be recomputed
    data: Tensor | None = None  # the recomputed contents
    stream: tuple[torch.Stream, int] | None = None  # the stream that recomputed them, and its handle
    segment: "TapeSegment | None" = None  # the latest to have saved it
    users: int = 0  # saved tensors
    unread: int = 0  # those that have not yet unpacked `data`
    for_function: bool = False  # saved by a custom Function, which may unpack it any number of times
    version_alias: Tensor | None = None  # shares the owner's version counter, once it can be written

    def watch(self) -> bool:
        if self.version_alias is None and (owner := self.owner()) is not None:
            self.version_alias = torch_storage.version_alias(owner)
        return self.version_alias is not None

    def take(self) -> Tensor:
        """The recomputed contents, safe to read on the current stream."""
        data = self.data
        assert data is not None
        if self.stream is not None and torch_storage.raw_stream(data.get_device()) != self.stream[1]:
            reader = torch.accelerator.current_stream(data.device)
            reader.wait_stream(self.stream[0])
            data.record_stream(reader)
        return data


class TapeSegment:
    """One call of a region: the tensors that are recomputed together."""

    def __init__(self, call: RegionCall, outer: "TapeSegment | None", on_demand: bool = False) -> None:
        self.call = call
        self.start = next(clock)
        self.outer = outer
        self.on_demand = on_demand  # each tensor is recomputed when it is asked for, and not with the rest
        self.units = 0  # of a sharding engine, that ended in it. Each has its weights at another time
        self.stores_results = False
        self.offloads: bool = call.region.offload or (outer is not None and outer.offloads)
        self.slots: list[weakref.ref[Slot]] = []
        self.exports: list[weakref.ref[Value]] = []  # what the regions nested in it start from
        self.boundaries: set[weakref.ref[Value]] = set()  # what a replay on demand holds if it passes through
        self.adopt: Callable[[Tensor, Value], None] | None = None  # while recording: told what is replayed

    @property
    def name(self) -> str:
        return self.call.region.name

    @property
    def replays_on_demand(self) -> bool:
        return self.on_demand or self.units > 0

    def owner_of(self, operation: Operation) -> "TapeSegment":
        """The innermost of this and the enclosing segments that `operation` ran in."""
        segment = self
        while segment.outer is not None and operation.order < segment.start:
            segment = segment.outer
        return segment

    def warn(self, cause: str) -> None:
        self.call.region.warn(cause, f"region {self.name!r} stores more than usual, because {cause}")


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
            slot.stored, slot.value, self.saved = self(), None, True
        self.value = self.kept = None

    def become(self, value: Value) -> None:
        """Set the contents to `value`, also for the tensors that were saved before."""
        self.value, self.kept, self.marked, self.escaped = value, None, True, False
        if (slot := referent(self.slot)) is not None and slot.data is None:
            if slot.value is not None:
                slot.value.slot = None
            slot.value, slot.geometry, slot.stored, value.slot = value, value.geometry, None, self.slot

    def watch_slot(self) -> None:
        """Before a write, have the dropped tensors check its version, or stop reading this storage."""
        if (slot := referent(self.slot)) is not None and not slot.watch() and slot.value is not None:
            slot.original_storage, self.slot = lambda: None, None

    def wait_for_offload(self) -> None:
        if (copy := referent(self.leaving)) is not None:
            copy.let_go()
