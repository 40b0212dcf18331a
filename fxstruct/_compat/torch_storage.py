"""Storages: copy-on-write marks, use counts and version counters.

A mark shows whether anything has taken a storage's address. It must not outlive a recording: on 2.13 and
2.14 resizing a marked storage ruins it, and on every release CUDA ignores `record_stream` for one.
"""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fxstruct._compat.lookup import on_first_use
from fxstruct._compat.patches import SharedPatch, notifying

__getattr__ = on_first_use(
    __name__,
    "eager regions",
    lazy_clone="torch:_lazy_clone",
    is_copy_on_write="torch._C:_is_cow_tensor",
    use_count="torch._C:_storage_Use_Count",
)

_this = sys.modules[__name__]
_sharing = threading.Lock()  # torch's switch of a storage to copy-on-write is not atomic


def mark(tensor: Tensor) -> bool:
    """Make the storage copy-on-write, with itself as the only owner. False if it cannot be."""
    try:
        _this.lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


def unmark(storage: torch.UntypedStorage) -> None:
    """Clear the copy-on-write mark. That copies nothing unless a lazy copy is alive."""
    storage.data_ptr()


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that costs nothing until either side is written to, if torch owns the memory."""
    if not tensor.untyped_storage().resizable():  # NumPy or a file has the address
        return None
    if tensor.is_cuda and not _copies_in_order(tensor.get_device()):
        return None
    try:
        with _sharing:
            copy: Tensor = _this.lazy_clone(tensor)
    except RuntimeError:
        return None
    return copy


def _copies_in_order(device: int) -> bool:
    """CUDA makes the deferred copy on the current device, and on its default stream.

    Graph capture, in which no address may change, is never on that stream.
    """
    return torch._C._cuda_getDevice() == device and not raw_stream(device)


def raw_stream(device: int) -> int:
    """The current CUDA stream's handle. The public way to it takes fifty times as long."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_only_user(tensor: Tensor) -> bool:
    """Whether no other tensor shares the storage. The Python object of the storage counts as one."""
    return bool(_this.use_count(tensor.untyped_storage()._cdata) <= 2)


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


def _tracking_views() -> AbstractContextManager[None]:
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)


def version_alias(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`, and none of its memory."""
    # Below autograd, as in a dispatch mode, `detach` would start a new counter.
    with torch._C._InferenceMode(False), torch._C._DisableTorchDispatch(), _tracking_views():
        alias = tensor.detach()
        torch._C.TensorBase.data.__set__(alias, _nothing(tensor.device))  # type: ignore[attr-defined]
    return alias


def announcing_resizes(announce: Callable[[torch.UntypedStorage], None]) -> SharedPatch:
    """`UntypedStorage.resize_`, by which FSDP frees parameters, goes past the dispatcher on every release."""
    return notifying(lambda: torch.UntypedStorage, "resize_", lambda storage, *_: announce(storage))


def empty_host_cache() -> None:
    """Unpin the blocks that CUDA's host allocator caches. A build without CUDA has no such function."""
    torch._C._host_emptyCache()
