"""The ways into torch that take a tensor without asking its `__torch_function__`, on every release."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook

from fxstruct._compat import patches, torch_dynamo, torch_modes


class _Observed:
    """One of a tensor's attributes, which shows its observers the tensor, and any value that is assigned.

    Patching `__setattr__` would do the same, but Dynamo then loses the attributes of tensor subclasses.
    """

    __slots__ = ("__name__", "_observers", "_original")  # Dynamo would look for a `__dict__` on torch's own

    def __init__(self, name: str, original: Any) -> None:
        self._observers, self._original, self.__name__ = _observers[name], original, name

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        for observe in () if tensor is None else self._observers:
            observe(tensor)
        # On the class this gives torch's own descriptor, by which subclasses recognise the attribute.
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: object, value: object) -> None:
        for observe in self._observers if isinstance(value, torch.Tensor) else ():
            observe(tensor, value)
        self._original.__set__(tensor, value)

    def __delete__(self, tensor: object) -> None:
        self._original.__delete__(tensor)


_observers: dict[str, list[Callable[..., None]]] = {"data": [], "grad": []}
_OBSERVED = {
    name: patches.SharedPatch(lambda: torch.Tensor, name, functools.partial(_Observed, name))
    for name in _observers
}


def observing(name: str, observe: Callable[..., None]) -> patches.SharedPatch:
    """Return a patch under which `observe` sees each use of a tensor's `.data` or `.grad`."""
    torch_dynamo.hide_from_dynamo(_Observed.__get__, _Observed.__set__)
    _observers[name].append(observe)
    return _OBSERVED[name]


def is_observing(name: str) -> bool:
    return _OBSERVED[name].replacement is not None


def before_loading(notify: Callable[..., None]) -> patches.SharedPatch:
    """Return a patch under which `notify` sees each module before a state dict is copied into it."""
    return patches.notifying(lambda: torch.nn.Module, "_load_from_state_dict", notify)


def before_entries(announce: Callable[[str, Iterable[object]], None]) -> Iterator[patches.SharedPatch]:
    """Yield patches that show `announce` the name and the arguments of each such call, before it is made."""

    def before_function(function: Any, args: tuple[Any, ...]) -> None:
        if function.__name__ != "_DDPSink":  # it takes every output of the model, and only clones it
            announce(function.__name__, args)

    def before_buffer(module: object, name: str, value: object) -> None:
        if not torch.compiler.is_compiling():
            announce("a buffer", [value])

    def before(name: str) -> Callable[..., None]:
        return lambda *args: announce(name, args)

    torch_dynamo.hide_from_dynamo(before_buffer, before(""))
    # The hook stays, because removing one while a module runs through them would raise.
    register_module_buffer_registration_hook(before_buffer)
    yield patches.observing_functions(before_function)
    yield observing("data", lambda _, *assigned: announce("an assignment to .data", assigned))
    yield observing("grad", lambda _, *assigned: announce("an assignment to .grad", assigned))
    yield patches.notifying(lambda: torch.nn.Parameter, "__new__", before("Parameter"))
    yield patches.notifying(lambda: torch._C.ScriptFunction, "__call__", before("TorchScript"))
    yield patches.notifying(lambda: torch._C.ScriptMethod, "__call__", before("TorchScript"))


def _unseen_new(_: object) -> Any:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if cls is torch.Tensor else torch_modes.no_python_dispatch():
            return torch._C.TensorBase.__new__(cls, *args, **kwargs)

    return staticmethod(__new__)


# A dispatch mode gives each result a Python object, which the constructor of a subclass then refuses.
CONSTRUCTING_SUBCLASSES = patches.SharedPatch(lambda: torch.Tensor, "__new__", _unseen_new)
