"""The ways into torch that take a tensor without asking its `__torch_function__`, on every release."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook

from fxstruct._compat import patches, torch_dynamo


class _Assignable:
    """One of a tensor's attributes, which announces what is assigned to it.

    Patching `__setattr__` would do the same, but Dynamo then loses the attributes of tensor subclasses.
    """

    def __init__(self, announce: Callable[[str, Iterable[object]], None], name: str, original: Any) -> None:
        self._announce, self._original, self.__name__ = announce, original, name

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        # On the class this gives torch's own descriptor, by which subclasses recognise the attribute.
        return self._original.__get__(tensor, owner)

    def __set__(self, tensor: object, value: object) -> None:
        self._announce(f"an assignment to .{self.__name__}", [value])
        self._original.__set__(tensor, value)

    def __delete__(self, tensor: object) -> None:
        self._original.__delete__(tensor)


class Entries:
    """Shows `announce` the name and the arguments of each such call, before it is made."""

    def __init__(self, announce: Callable[[str, Iterable[object]], None]) -> None:
        def before_function(function: Any, args: tuple[Any, ...]) -> None:
            if function.__name__ != "_DDPSink":  # it takes every output of the model, and only clones it
                announce(function.__name__, args)

        def before_buffer(module: object, name: str, value: object) -> None:
            if not torch.compiler.is_compiling():
                announce("a buffer", [value])

        def before(name: str) -> Callable[..., None]:
            return lambda *args: announce(name, args)

        torch_dynamo.hide_from_dynamo(_Assignable.__get__, _Assignable.__set__, before_buffer, before(""))
        # The hook stays, because removing one while a module runs through them would raise.
        self._watch_buffers = functools.cache(lambda: register_module_buffer_registration_hook(before_buffer))
        self._holder: Callable[[], patches.PatchHolder | None] = lambda: None
        self._patches = (
            patches.observing_functions(before_function),
            patches.SharedPatch(
                lambda: torch.Tensor, "data", functools.partial(_Assignable, announce, "data")
            ),
            patches.SharedPatch(
                lambda: torch.Tensor, "grad", functools.partial(_Assignable, announce, "grad")
            ),
            patches.notifying(lambda: torch.nn.Parameter, "__new__", before("Parameter")),
            patches.notifying(lambda: torch._C.ScriptFunction, "__call__", before("TorchScript")),
            patches.notifying(lambda: torch._C.ScriptMethod, "__call__", before("TorchScript")),
        )

    def hold(self) -> object:
        """Return an object that keeps the patches on until it is dropped."""
        if (holder := self._holder()) is None:
            self._watch_buffers()
            holder = patches.PatchHolder(*self._patches)
            self._holder = weakref.ref(holder)
        return holder
