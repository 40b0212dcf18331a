"""The two kinds of tensor subclass: their Python side, taken off and put back on.

An *overlay* (a `__torch_function__` subclass, or any tensor with attributes) holds its own data.
A *wrapper* (a `__torch_dispatch__` subclass) holds its data in other tensors.
"""

from typing import Any, cast

import torch
from torch import Tensor

from fxstruct._compat import torch_pytree, torch_tensors


def is_wrapper(tensor: Tensor) -> bool:
    return torch_tensors.defines_dispatch(type(tensor))


def inner_tensors(wrapper: Tensor) -> tuple[dict[str, Any], Any]:
    """A wrapper's parts by name, and the rest of its state. There are no parts if it is opaque."""
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        return {name: getattr(wrapper, name) for name in names}, context
    if hasattr(wrapper, "__slots__") or torch_tensors.data_address(wrapper):
        return {}, None
    return {name: value for name, value in vars(wrapper).items() if isinstance(value, Tensor)}, None


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device


def rewrap(cls: Any, parts: dict[str, Any], context: Any, layout: tuple[Any, ...]) -> Tensor:
    """The inverse of `inner_tensors`."""
    wrapper: Any
    if hasattr(cls, "__tensor_unflatten__"):
        wrapper = cls.__tensor_unflatten__(parts, context, *layout[:2])
    else:
        wrapper = torch_tensors.hollow(cls, *layout)
        vars(wrapper).update(parts)
    return cast(Tensor, wrapper)


def attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes that the user's code gave `tensor`, without Dynamo's or a wrapper's parts."""
    found = {
        name: value
        for name, value in vars(tensor).items()
        if not name.startswith(("_dynamo", "_has_dynamo", "_specialize_on", "_fxstruct"))
    }
    if is_wrapper(tensor):
        return {name: value for name, value in found.items() if not isinstance(value, Tensor)}
    return found


def retype(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """A new Python object of type `cls` for the same data and the same place in autograd."""
    with torch_tensors.no_torch_function():
        return Tensor.as_subclass(tensor, cls)


def dress(tensor: Tensor, cls: type[Tensor], attrs: dict[str, Any]) -> Tensor:
    """`tensor` as a `cls` with `attrs`. It is returned itself if it already looks that way."""
    present = vars(tensor)
    if is_wrapper(tensor):
        present.update(attrs | present)
        return tensor
    same_type = type(tensor) is cls or cls is Tensor
    if same_type and all(name in present and present[name] is value for name, value in attrs.items()):
        return tensor
    dressed = retype(tensor, cls)
    vars(dressed).update(attrs)
    return dressed


class Carrier(Tensor):
    """Smuggles a Python object out of an unpack hook.

    Autograd detaches what the hook returns, which would leave a plain Tensor. A carrier answers
    that detach with its cargo.
    """

    __torch_function__ = torch_tensors.disabled_torch_function
    cargo: Tensor

    @staticmethod
    def around(cargo: Tensor) -> "Carrier":
        carrier: Carrier = torch_tensors.hollow(Carrier, *layout_of(cargo))
        carrier.cargo = cargo
        return carrier

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.aten.detach.default:
            return args[0].cargo
        args, kwargs = torch_pytree.tree_map_only(cls, lambda carrier: carrier.cargo, (args, kwargs or {}))
        return op(*args, **kwargs)
