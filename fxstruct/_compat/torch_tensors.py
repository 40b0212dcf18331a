"""Tensors and their subclasses."""

import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "tensor subclasses",
    no_torch_function="torch._C:DisableTorchFunction",
    make_subclass="torch:Tensor._make_subclass",
    make_wrapper="torch:Tensor._make_wrapper_subclass",
    data_address="torch._C:_data_address",
    is_zero_tensor="torch:_is_zerotensor",
    is_functorch_wrapper="torch._C._functorch:is_functorch_wrapped_tensor",
    FakeTensor="torch._subclasses.fake_tensor:FakeTensor",
    FunctionalTensor="torch._subclasses.functional_tensor:FunctionalTensor",
    swap_contents="torch._C:_swap_tensor_impl",
    set_version="torch._C._autograd:_unsafe_set_version_counter",
)
_this = sys.modules[__name__]

Subclass = TypeVar("Subclass", bound=Tensor)

version: Callable[[Tensor], int] = operator.attrgetter("_version")


# The hooks that run on a tensor's gradient, and those that run once it has been accumulated.
hook_tables: Callable[[Tensor], tuple[dict[int, object] | None, ...]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)

_NO_DISPATCH = Tensor.__torch_dispatch__


def owner_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_parameter(value: object) -> bool:
    """Whether it is one, or a view of one."""
    return isinstance(value, nn.Parameter) or isinstance(getattr(value, "_base", None), nn.Parameter)


def defines_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not _NO_DISPATCH


def stands_in_for_tracing(tensor: Tensor) -> bool:
    """Whether `tensor` is of a class that torch's tracers put in the place of a plain tensor."""
    return isinstance(tensor, (_this.FakeTensor, _this.FunctionalTensor))


def hollow(cls: type[Tensor], size: Any, stride: Any, offset: int, dtype: Any, device: Any) -> Any:
    """An instance of a wrapper subclass with no data and no attributes."""
    return _this.make_wrapper(cls, size, stride, offset, dtype=dtype, device=device)


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors, fake ones included, that share memory."""
    return int(tensor.untyped_storage()._cdata)


def is_ordinary(tensor: Tensor) -> bool:
    """Whether a storage and a geometry say all there is to say about `tensor`."""
    return tensor.layout is torch.strided and not (
        tensor.is_conj()
        or tensor.is_neg()
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.is_meta
        or _this.is_zero_tensor(tensor)
    )


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """The indices and values that a sparse tensor consists of. The public ones need it to be coalesced."""
    if tensor.is_sparse:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def without_data(cls: type[Subclass], like: Any, base_offset: int) -> Subclass:
    """An instance of a wrapper subclass. A kernel that asks for its address raises, and does not get null."""
    offset = base_offset + like.storage_offset()
    tensor: Subclass = hollow(cls, like.shape, like.stride(), offset, like.dtype, like.fake_device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def can_swap(tensor: Tensor) -> bool:
    """Whether `swap_contents` takes it. It refuses a tensor that C++ refers to weakly, as a profiler may."""
    try:
        _this.swap_contents(tensor, tensor)
    except RuntimeError:
        return False
    return True


def is_batched(tensor: Tensor) -> bool:
    """Whether a vmap has wrapped it. `is_grads_batched=True` uses an older one than `torch.vmap`."""
    return torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_legacy_batchedtensor(tensor)
