"""Taking back a small write to a large tensor, without a copy of the whole."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._tape.geometry import geometry_of, view_storage

aten = torch.ops.aten
_ALONG_A_DIMENSION = (aten.index_copy_, aten.index_add_, aten.index_fill_, aten.index_reduce_)
_SCATTERS = (aten.scatter_, aten.scatter_add_, aten.scatter_reduce_)
RESIZES = (aten.resize_, aten.resize_as_)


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
