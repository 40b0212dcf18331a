"""Types that say themselves how they come apart: torch's pytree registry, and what it lacks."""

import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from fxstruct._compat import torch_pytree
from fxstruct._errors import OptionError

T = TypeVar("T")


class Codec(NamedTuple):
    flatten: Callable[[Any], tuple[Iterable[Any], Any]]
    unflatten: Callable[[list[Any], Any], Any]
    reads_children: bool = True  # if not, it can be given children that are still being filled


def _flatten_partial(call: "functools.partial[object]") -> tuple[list[object], object]:
    return [call.func, *call.args, *call.keywords.values()], (len(call.args), tuple(call.keywords))


def _unflatten_partial(parts: list[Any], context: tuple[int, tuple[str, ...]]) -> object:
    count, names = context
    keywords = dict(zip(names, parts[count + 1 :], strict=True))
    return functools.partial(parts[0], *parts[1 : count + 1], **keywords)


_BUILTIN_METHOD = Codec(
    lambda method: ([method.__self__], method.__name__), lambda parts, name: getattr(parts[0], name), False
)
_codecs: dict[type, Codec] = {
    slice: Codec(lambda s: ([s.start, s.stop, s.step], None), lambda parts, _: slice(*parts), False),
    functools.partial: Codec(_flatten_partial, _unflatten_partial, False),
    types.MappingProxyType: Codec(
        lambda view: ([dict(view)], None), lambda parts, _: types.MappingProxyType(parts[0]), False
    ),
    types.MethodType: Codec(
        lambda method: ([method.__self__], method.__func__),
        lambda parts, function: types.MethodType(function, parts[0]),
        False,
    ),
    weakref.ref: Codec(lambda weak: ([weak()], None), lambda parts, _: weakref.ref(parts[0]), False),
    types.BuiltinMethodType: _BUILTIN_METHOD,
    types.MethodWrapperType: _BUILTIN_METHOD,
}


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[list[Any], Any], T],
) -> None:
    """Teach fxstruct a type that it cannot take apart by itself, such as an extension type.

        fxstruct.register(Box, lambda box: ([box.get()], None), lambda children, _: Box(*children))

    Args:
        cls: The exact type. It stays registered for the whole process, and nothing is returned.
        flatten: Returns `(children, context)` for an instance. The children are taken apart in turn.
            The context holds no tensors, and is compared with `==`.
        unflatten: Returns an instance for `children` and `context`.
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise OptionError(
            f"register takes a class and two functions, not {cls!r}, {flatten!r} and {unflatten!r}."
        )
    _codecs[cls] = Codec(flatten, unflatten)


def _flatten_closure(function: Any) -> tuple[list[object], object]:
    """The context is the same function with nothing captured."""
    captured = (cell.cell_contents for cell in function.__closure__ or ())
    children = [function.__defaults__, function.__kwdefaults__, *captured]
    return children, _unflatten_closure([None] * len(children), function)


def _unflatten_closure(parts: list[Any], blank: types.FunctionType) -> object:
    cells = tuple(map(types.CellType, parts[2:]))
    function = types.FunctionType(blank.__code__, blank.__globals__, blank.__name__, parts[0], cells)
    function.__kwdefaults__ = parts[1]
    return function


# Used only where the walk is asked to. To most callers a function is code, and what it captures is not data.
_codecs[types.FunctionType] = Codec(_flatten_closure, _unflatten_closure, False)


def children_of(obj: object) -> list[object]:
    return list(_codecs[type(obj)].flatten(obj)[0]) if type(obj) in _codecs else []


def is_registered_here(cls: type) -> bool:
    return cls in _codecs


def codec_of(cls: type) -> Codec | None:
    if cls in _codecs:
        return _codecs[cls]
    functions = torch_pytree.pytree_codec(cls)
    return None if functions is None else Codec(*functions)
