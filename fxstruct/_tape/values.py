"""What a recording is made of.

The tape follows storages, not tensors, so views need no record. Every strong link points from a result
to what it was made from. An operation therefore lives exactly as long as some saved tensor needs it, and
no garbage collection is involved.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxstruct._compat import torch_storage
from fxstruct._compat.torch_flags import Flags
from fxstruct._regions.label import RegionCall
from fxstruct._tape.geometry import Geometry
from fxstruct._tape.held import Held

clock = itertools.count()  # orders the operations and segments of all recordings

T = TypeVar("T")


def referent(reference: Callable[[], T | None] | None) -> T | None:
    return None if reference is None else reference()


class Value:
    """The contents of one storage at one moment: `held`, or result `index` of `operation`.

    As an operand, it stands for the view that `geometry` describes.
    """

    __slots__ = ("__weakref__", "geometry", "held", "index", "operation", "slot")

    def __init__(
        self, geometry: Geometry, operation: "Operation | None", index: int = 0, held: Held | None = None
    ) -> None:
        self.geometry = geometry
        self.operation = operation
        self.index = index
        self.held = held
        self.slot: weakref.ref[Slot] | None = None


class View:
    """An operand that sees a value through another geometry."""

    __slots__ = ("geometry", "value")

    def __init__(self, value: Value, geometry: Geometry) -> None:
        self.value = value
        self.geometry = geometry


Operand = Value | View


def value_of(operand: Operand) -> Value:
    return operand.value if isinstance(operand, View) else operand


class Operation:
    """One recorded call. Its results are the tensors it returned, then the ones it wrote to."""

    __slots__ = (
        "args",
        "flags",
        "kwargs",
        "nondeterministic",
        "operator",
        "order",
        "reads",
        "run",
        "siblings",
        "written",
    )

    def __init__(
        self,
        operator: Any,
        run: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        reads: list[Value],
        written: Sequence[Operand] = (),
        flags: Flags | None = None,
    ) -> None:
        self.order = next(clock)
        self.operator = operator
        self.run = run
        self.args, self.kwargs = args, kwargs  # with an operand in place of each tensor
        self.reads = reads
        self.written = written
        self.flags = flags  # None for what is not one of torch's operators
        self.siblings: tuple[weakref.ref[Value], ...] = ()  # its results that have been saved
        self.nondeterministic = False  # its last bits, or those of what it reads, may differ from run to run


class Slot:
    """Where the saved tensors of one storage find their data in backward."""

    __slots__ = (
        "__weakref__",
        "data",
        "for_function",
        "geometry",
        "original_storage",
        "owner",
        "pinned",
        "segment",
        "stream",
        "unread",
        "users",
        "value",
        "version_alias",
    )

    def __init__(
        self, value: Value, original_storage: Callable[[], torch.UntypedStorage | None], owner: Tensor
    ) -> None:
        self.value: Value | None = value  # the operation
        self.geometry = value.geometry
        self.original_storage = (
            original_storage  # the storage of forward, while something else keeps it alive
        )
        self.pinned: torch.UntypedStorage | None = None  # the same, once it cannot be recomputed
        self.data: Tensor | None = None  # the recomputed contents
        self.stream: tuple[torch.Stream, int] | None = None  # on which that was done, and its handle
        self.segment: TapeSegment | None = None  # the latest to have saved it
        self.users = self.unread = 0
        self.for_function = False  # whose backward may ask for it any number of times
        self.owner = weakref.ref(owner)  # the tensor that they are, or are views of
        self.version_alias: Tensor | None = (
            None  # shares its version counter, once the storage can be written
        )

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

    __slots__ = (
        "adopt",
        "boundaries",
        "call",
        "exports",
        "offloads",
        "on_demand",
        "outer",
        "slots",
        "start",
        "stores_results",
    )

    def __init__(self, call: RegionCall, outer: "TapeSegment | None", on_demand: bool = False) -> None:
        self.call = call
        self.start = next(clock)
        self.outer = outer
        self.on_demand = on_demand  # each tensor is recomputed when it is asked for, and not with the rest
        self.stores_results = False
        self.offloads: bool = call.region.offload or (outer is not None and outer.offloads)
        self.slots: list[weakref.ref[Slot]] = []
        self.exports: list[weakref.ref[Value]] = []  # what the regions nested in it start from
        self.boundaries: set[weakref.ref[Value]] = set()  # what a replay on demand holds if it passes through
        self.adopt: Callable[[Tensor, Value], None] | None = None  # while recording: told what is replayed

    @property
    def name(self) -> str:
        return self.call.region.name

    def owner_of(self, operation: Operation) -> "TapeSegment":
        """The innermost of this and the enclosing segments that `operation` ran in."""
        segment = self
        while segment.outer is not None and operation.order < segment.start:
            segment = segment.outer
        return segment

    def warn(self, cause: str) -> None:
        self.call.region.warn(cause, f"region {self.name!r} stores more than usual, because {cause}")
