"""Overriding methods of one object, by giving it a subclass of its class with the same name.

Unlike a method that is set on the instance, an override is not bound to it. So copies, pickles and the
replicas of `DataParallel` each call their own, and `__call__` can be overridden too.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

# Given a class, returns the members of its subclass. Pickles name it, so it is a module's own function.
Overrides = Callable[[Any], dict[str, Any]]

_OVERRIDES = "_fxstruct_overrides"


def swap_class(obj: object, overrides: Overrides) -> None:
    """Give `obj` the subclass that `overrides` describes, unless its class already derives from one."""
    if not any(_is_made_by(base, overrides) for base in type(obj).__mro__):
        object.__setattr__(obj, "__class__", _subclass(type(obj), overrides))


def restore_class(obj: object, overrides: Overrides) -> None:
    """Undo `swap_class`. If the class has been swapped again since, it stays as it is."""
    if _is_made_by(type(obj), overrides):
        object.__setattr__(obj, "__class__", type(obj).__base__)


def new_swapped(overrides: Overrides, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Return `make(*args)` with its class swapped. Pickles name this function."""
    swap_class(obj := make(*args), overrides)
    return obj


def wrapping(wrapper: Any, wrapped: Any, updated: tuple[str, ...] = ()) -> Any:
    """`functools.update_wrapper`, and a code object of its own: Dynamo limits the recompiles of each."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(wrapped, "__name__", "region"))
    return functools.update_wrapper(wrapper, wrapped, updated=updated)


def _is_made_by(cls: type, overrides: Overrides) -> bool:
    return vars(cls).get(_OVERRIDES) is overrides


def _subclass(cls: Any, overrides: Overrides) -> Any:
    for known in cls.__subclasses__():
        if _is_made_by(known, overrides):
            return known

    def __reduce_ex__(self: object, protocol: int) -> Any:
        # Pickle finds classes by name, and this one's name belongs to `cls`.
        make, args, *rest = cls.__reduce_ex__(self, protocol)
        if args and args[0] is type(self):
            make, args = object.__new__, (cls,)
        return new_swapped, (overrides, make, args), *rest

    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": __reduce_ex__, _OVERRIDES: overrides, **overrides(cls)}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(members))
