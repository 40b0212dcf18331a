"""The two kinds of tensor subclass: their Python side, taken off and put back on.

An *overlay* (a `__torch_function__` subclass, or any tensor with attributes) holds its own data.
A *wrapper* (a `__torch_dispatch__` subclass) holds its data in other tensors.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fxstruct._compat import patches, torch_pytree, torch_tensors
from fxstruct._structure.objects import attributes_of, is_atom, set_attribute

_BOOKKEEPING = ("_dynamo", "_has_dynamo", "_specialize_on", "_fxstruct")


def is_wrapper(tensor: Tensor) -> bool:
    return torch_tensors.defines_dispatch(type(tensor))


def has_storage(tensor: Tensor) -> bool:
    """Whether `tensor` is a view of a storage of its own, and no wrapper of any kind."""
    is_wrapped = is_wrapper(tensor) or torch_tensors.is_functorch_wrapper(tensor)
    return torch_tensors.is_ordinary(tensor) and not is_wrapped


def inner_tensors(wrapper: Tensor) -> tuple[dict[str, Any], Any]:
    """A wrapper's parts by name, and the rest of its state. There are no parts if it is opaque."""
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        return {name: getattr(wrapper, name) for name in names}, context
    if hasattr(wrapper, "__slots__") or torch_tensors.data_address(wrapper):
        return {}, None
    return {name: value for name, value in vars(wrapper).items() if isinstance(value, Tensor)}, None


def innermost(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of `tensor`: itself, or those inside it at any depth."""
    if not is_wrapper(tensor) or torch_tensors.stands_in_for_tracing(tensor):
        return [tensor]
    parts = inner_tensors(tensor)[0].values()
    return [inner for part in parts if isinstance(part, Tensor) for inner in innermost(part)]


def is_opaque(tensor: Tensor) -> bool:
    """Whether the Python side of `tensor` is machinery, which is neither read nor put on other tensors."""
    return hasattr(type(tensor), "_fxstruct_opaque") or torch_tensors.stands_in_for_tracing(tensor)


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
    hidden = Tensor if is_wrapper(tensor) else ()
    found = attributes_of(tensor).items()
    return {name: v for name, v in found if not name.startswith(_BOOKKEEPING) and not isinstance(v, hidden)}


def has_python_state(tensor: Tensor) -> bool:
    """Whether `tensor` has a Python side that a new object for the same data would lack."""
    return (type(tensor) is not Tensor or bool(tensor.__dict__)) and not is_opaque(tensor)


def python_state(tensor: Tensor) -> tuple[type[Tensor], object, dict[str, Any]]:
    """What sets `tensor` apart from a plain one: its type, a wrapper's own state, and its attributes."""
    if is_opaque(tensor):
        return Tensor, None, {}
    if not is_wrapper(tensor) or not hasattr(tensor, "__tensor_flatten__"):
        return type(tensor), None, attributes(tensor)
    # What such a wrapper keeps in private, it derives from its parts and its state.
    parts, state = inner_tensors(tensor)
    added = {
        name: value
        for name, value in attributes_of(tensor).items()
        if name not in parts and not name.startswith(_BOOKKEEPING)
        if not name.startswith("_") or (is_atom(value) and not isinstance(value, torch.Size))
    }
    return type(tensor), state, added


def retype(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """A new Python object of type `cls` for the same data and the same place in autograd."""
    with torch_tensors.no_torch_function():
        return Tensor.as_subclass(tensor, cls)


def with_python_state(tensor: Tensor, cls: type[Tensor], attrs: dict[str, Any]) -> Tensor:
    """`tensor` as a `cls` with `attrs`. It is returned itself if it already has both."""
    present = attributes_of(tensor)
    if is_wrapper(tensor):
        attrs = {name: value for name, value in attrs.items() if name not in present}
    elif has_type(tensor, cls) and all(present.get(name, present) is value for name, value in attrs.items()):
        return tensor
    else:
        tensor = alias_as(tensor, cls)
    for name, value in attrs.items():
        set_attribute(tensor, name, value)
    return tensor


def has_type(tensor: Tensor, cls: type[Tensor]) -> bool:
    """What is computed from a Parameter is not one, so any tensor will do in its place."""
    return type(tensor) is cls or cls is Tensor or issubclass(cls, nn.Parameter)


def alias_as(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    return retype(tensor, Tensor if issubclass(cls, nn.Parameter) else cls)


class Carrier(Tensor):
    """Gets a tensor subclass out of an unpack hook with its type and attributes.

    Autograd detaches what the hook returns, which would leave a plain Tensor. A carrier answers
    that detach with the tensor that it holds.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # which is switched off
    held: Tensor

    @staticmethod
    def around(held: Tensor) -> "Carrier":
        carrier: Carrier = torch_tensors.hollow(Carrier, *layout_of(held))
        carrier.held = held
        return carrier

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is torch.ops.aten.detach.default:
            return args[0].held
        args, kwargs = torch_pytree.tree_map_only(cls, lambda carrier: carrier.held, (args, kwargs or {}))
        return op(*args, **kwargs)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, alias: Callable[[], Tensor]) -> Tensor:
        return alias()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def tied(source: Tensor, alias: Callable[[], Tensor]) -> Tensor:
    """Return `alias()`, whose gradient goes to `source`. It is no leaf and no view, so it may be written."""
    return cast(Tensor, patches.apply_unobserved(_Tied, source, alias))
