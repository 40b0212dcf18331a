"""How a tensor lies in its storage."""

import torch
from torch import Tensor

from fxstruct._structure import subclass

Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]  # size, stride, offset, dtype


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


def view_storage(storage: torch.UntypedStorage, geometry: Geometry) -> Tensor:
    """A new tensor, with a version counter of its own."""
    size, stride, offset, dtype = geometry
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def view_beside(data: Tensor, own: Geometry, wanted: Geometry) -> Tensor:
    """Another view of a storage, from `data`, which stands for the view `own` but may start elsewhere."""
    size, stride, offset, dtype = wanted
    shift = data.storage_offset() - own[2]
    if dtype is own[3]:
        return data.as_strided(size, stride, offset + shift)
    offset += shift * own[3].itemsize // dtype.itemsize
    return view_storage(data.untyped_storage(), (size, stride, offset, dtype))


def span_of(geometry: Geometry) -> int:
    """How many elements lie from the first of a view to its last."""
    size, stride = geometry[:2]
    return 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True)) if size.numel() else 0


def span_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else span_of(geometry_of(tensor)) * tensor.element_size()


def overlap(first: Geometry, second: Geometry) -> bool:
    """Whether two views of a storage may share a byte."""
    starts = [geometry[2] * geometry[3].itemsize for geometry in (first, second)]
    ends = [(geometry[2] + span_of(geometry)) * geometry[3].itemsize for geometry in (first, second)]
    return max(starts) < min(ends)


def copy_span(tensor: Tensor) -> Tensor:
    """A copy with the same strides, of just the part of the storage that `tensor` covers."""
    if tensor.is_contiguous():
        return tensor.clone()
    geometry = geometry_of(tensor)
    return tensor.as_strided((span_of(geometry),), (1,)).clone().as_strided(*geometry[:2])


def copy_storage(tensor: Tensor) -> Tensor:
    """A copy of the whole storage, seen as `tensor` sees it."""
    return view_storage(bytes_of(tensor.untyped_storage()).clone().untyped_storage(), geometry_of(tensor))


def needing_grad(tensor: Tensor) -> Tensor:
    """Return an alias that needs a gradient and is not a leaf, so that it can still be written in place."""
    return subclass.tied(torch.empty(0, device="cpu", requires_grad=True), tensor.detach)
