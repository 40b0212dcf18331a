"""Copy-on-write storage."""

import sys
import threading

import torch
from torch import Tensor

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "eager regions",
    lazy_clone="torch:_lazy_clone",
    is_copy_on_write="torch._C:_is_cow_tensor",
)

_this = sys.modules[__name__]
_sharing = threading.Lock()  # torch's switch of a storage to copy-on-write is not atomic


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that costs nothing until either side is written to, if torch owns the memory."""
    if not tensor.untyped_storage().resizable():  # NumPy or a file has the address
        return None
    if tensor.is_cuda and not _copies_in_order(tensor.device):
        return None
    try:
        with _sharing:
            copy: Tensor = _this.lazy_clone(tensor)
    except RuntimeError:
        return None
    return copy


def _copies_in_order(device: torch.device) -> bool:
    """CUDA makes the deferred copy on the current device, and on its default stream.

    Graph capture, in which no address may change, is never on that stream.
    """
    current = torch.cuda.current_stream()
    return current.device == device and current == torch.cuda.default_stream()
