"""What a recording is made of.

The tape follows storages, not tensors, so views need no record. Every link points from a result to
what it was made from. A step therefore lives exactly as long as some saved tensor needs it, and no
garbage collection is involved.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_tensors
from fxstruct._errors import ReplayError
from fxstruct._regions.label import RegionCall

Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]
FROM_OUTSIDE = -1


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


def view_storage(storage: torch.UntypedStorage, geometry: Geometry) -> Tensor:
    size, stride, offset, dtype = geometry
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


class Value:
    """The contents of one storage at one moment: held in `data`, or result `index` of `step`."""

    __slots__ = ("__weakref__", "data", "geometry", "index", "step", "version")

    def __init__(
        self, geometry: Geometry, data: Tensor | None = None, step: "Step | None" = None, index: int = 0
    ) -> None:
        self.geometry = geometry
        self.data = data
        self.step = step
        self.index = index
        self.version: int | None = None  # set if `data` is the user's own tensor and not a copy

    def view(self, data: Tensor, geometry: Geometry) -> Tensor:
        """`data`, which holds this value, seen through `geometry`."""
        if geometry == self.geometry:
            return data
        if geometry[3] is data.dtype:
            return data.as_strided(*geometry[:3])
        return view_storage(data.untyped_storage(), geometry)

    def check_unchanged(self, region: str) -> None:
        assert self.data is not None
        freed = self.data.numel() and not self.data.untyped_storage().nbytes()
        if freed or torch_tensors.version(self.data) != self.version:
            raise ReplayError(
                f"Region {region!r} needs a parameter of shape {list(self.geometry[0])} that has been "
                f"{'freed' if freed else 'modified by an inplace operation'} since forward. "
                "Change parameters "
                "after backward, and shard a region as a whole rather than in parts."
            )


class Operand:
    """A tensor argument of a step."""

    __slots__ = ("geometry", "value")

    def __init__(self, value: Value, geometry: Geometry) -> None:
        self.value = value
        self.geometry = geometry


class Step:
    """One recorded call. Its results are the tensors it returned, then the ones it wrote to."""

    __slots__ = ("args", "default_dtype", "kwargs", "operands", "order", "run", "written")

    def __init__(
        self,
        order: int,
        run: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        operands: list[Operand],
        written: list[Operand],
    ) -> None:
        self.order = order
        self.run = run
        self.args = args
        self.kwargs = kwargs
        self.operands = operands
        self.written = written
        self.default_dtype = torch.get_default_dtype()


class Cell:
    """One storage, followed through the writes to it.

    A storage with a `value` is marked copy-on-write. Whoever asks for its address, as a kernel
    outside the dispatcher must, clears that mark, and so the recorder learns that the value is void.
    """

    __slots__ = ("born", "escaped", "pinned", "storage", "value")

    def __init__(self, storage: torch.UntypedStorage, born: int, value: Value | None = None) -> None:
        self.born = born  # the order of the step that made it
        self.storage = weakref.ref(storage)
        self.value = value
        self.escaped = False  # someone has its address, and may write at any time
        self.pinned: torch.UntypedStorage | None = None

    @property
    def recomputable(self) -> bool:
        return self.value is not None and self.value.step is not None

    def forget(self) -> None:
        """Stop knowing the contents. Saved tensors that were dropped now need the storage itself."""
        if self.recomputable:
            self.pinned = self.storage()
        self.value = None


class Segment:
    """One call of a region: the tensors that are recomputed together."""

    __slots__ = ("call", "exports", "name", "outer", "saved", "start")

    def __init__(self, call: RegionCall, start: int, outer: "Segment | None") -> None:
        self.name = call.region.name
        self.call = call
        self.start = start
        self.outer = outer
        self.saved: list[weakref.ref[Any]] = []
        self.exports: list[weakref.ref[Value]] = []  # what the regions nested in it start from

    def owner_of(self, step: Step) -> "Segment":
        """The innermost of this and the enclosing segments that `step` ran in."""
        segment = self
        while segment.outer is not None and step.order < segment.start:
            segment = segment.outer
        return segment

    def warn(self, cause: str) -> None:
        self.call.region.warn(cause, f"region {self.name!r} stores more than usual, because {cause}")


def tensors_in(result: Any) -> list[Tensor]:
    """The tensors in an operator's result or argument, in order."""
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, (tuple, list)):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []
