"""Reading and writing the parts of one object, and finding the tensors in it."""

import contextlib
import functools
import gc
import logging
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx, nn

from fxstruct._structure.spec import Field

T = TypeVar("T")

ATOMS = (
    type(None), bool, int, float, complex, str, bytes, range, Enum, type, types.EllipsisType,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size,
    torch.SymInt, torch.SymFloat, torch.SymBool,
)  # fmt: skip
PLAIN_ATOMS = frozenset(ATOMS)  # for a quick test of the exact type
# Code and services. Their identity matters, and any tensors in them are not the value's own.
SHARED = (
    types.FunctionType, types.BuiltinFunctionType, types.ModuleType, weakref.ref,
    nn.Module, logging.Logger, fx.Proxy,
)  # fmt: skip
_CANNOT_BE_MADE = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION, as iterators and generators have
MAPPINGS = (dict, OrderedDict, defaultdict)
CONTAINERS = (*MAPPINGS, list, set, deque, tuple, frozenset)
MUTABLE = frozenset({*MAPPINGS, list, set, deque, object, types.SimpleNamespace})


def _by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(function)


def is_atom(obj: object) -> bool:
    """A subclass of `str` or of a number can carry attributes, and is then more than a value."""
    if not isinstance(obj, ATOMS):
        return False
    return type(obj) in ATOMS or isinstance(obj, (Enum, type)) or not attributes_of(obj)


@_by_class
def native_base(cls: type) -> Any:
    """The C type that lays out instances of `cls`."""
    return next(
        base
        for base in cls.__mro__
        if base in CONTAINERS
        or base.__flags__ & _CANNOT_BE_MADE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


def has_known_layout(cls: type) -> bool:
    """Whether an instance is nothing but its items and attributes."""
    base = native_base(cls)
    return base in MUTABLE or issubclass(base, (tuple, frozenset))


@_by_class
def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def namespace_of(obj: object) -> dict[str, Any] | None:
    """The `__dict__` of `obj`, if it has one."""
    if not type(obj).__dictoffset__:
        return None
    try:
        namespace: dict[str, Any] = object.__getattribute__(obj, "__dict__")
    except AttributeError:
        return None
    return namespace if isinstance(namespace, dict) else None


def attributes_of(obj: object) -> dict[str, Any]:
    """The instance attributes of `obj`, slots included."""
    namespace = namespace_of(obj)
    found = {} if namespace is None else dict(dict.items(namespace))
    for name, member in _slots(type(obj)).items():
        with contextlib.suppress(AttributeError):  # the slot is empty
            found[name] = member.__get__(obj)
    return found


def set_attribute(obj: object, name: str, value: object) -> None:
    """Set an attribute, even on a frozen object."""
    if member := _slots(type(obj)).get(name):
        member.__set__(obj, value)
    else:
        dict.__setitem__(object.__getattribute__(obj, "__dict__"), name, value)


def items_of(obj: Any) -> tuple[Sequence[object], list[object], object]:
    """The keys and the values that the built-in base of `obj` holds, and the rest of the base's state."""
    base = native_base(type(obj))
    if base in MAPPINGS:
        factory = obj.default_factory if base is defaultdict else None
        return list(base.keys(obj)), list(base.values(obj)), factory
    if base in (object, types.SimpleNamespace):
        return (), [], None
    values = list(base.__iter__(obj))
    fields = getattr(type(obj), "_fields", ()) if isinstance(obj, tuple) else ()
    keys = [Field(name) for name in fields] if len(fields) == len(values) else range(len(values))
    return keys, values, obj.maxlen if base is deque else None


def fill(obj: Any, keys: Sequence[object], values: Sequence[object], state: Any) -> None:
    """The inverse of `items_of`, for an empty mutable object."""
    base = native_base(type(obj))
    if base in MAPPINGS:
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(obj, key, value)
        if base is defaultdict:
            vars(defaultdict)["default_factory"].__set__(obj, state)
    elif base is deque:
        base.__init__(obj, values, state)
    elif base in (list, set):
        base.__init__(obj, values)


def has_full_cells(function: types.FunctionType) -> bool:
    return all(gc.get_referents(cell) for cell in function.__closure__ or ())


def captured(function: types.FunctionType) -> list[object]:
    """The values in a function's closure, and its defaults."""
    cells = gc.get_referents(*(function.__closure__ or ()))
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors inside any nest of containers and objects, in order, with repeats.

    It does not look into tensors, modules or functions. Unlike `flatten`, it never fails, and is cheap
    enough to call for each operator.
    """
    return [value] if isinstance(value, Tensor) else _search(value, _parts)


def listed_tensors(*values: object) -> list[Tensor]:
    """Like `tensors_in`, but looks only into tuples and lists, as torch does with a call's arguments."""
    return _search(values, lambda obj: obj if isinstance(obj, (tuple, list)) else ())


def hidden_tensors(root: object) -> list[Tensor]:
    """Like `tensors_in`, but also looks into closures, iterators and extension objects."""
    return _search(root, _referents)


def _search(root: object, parts_of: Callable[[Any], Sequence[object]]) -> list[Tensor]:
    found, pending = [], [root]
    seen: dict[int, object] = {}  # holding the objects keeps their ids unique
    while pending:
        obj = pending.pop()
        if isinstance(obj, Tensor):
            found.append(obj)
        elif type(obj) not in PLAIN_ATOMS and id(obj) not in seen:
            seen[id(obj)] = obj
            pending += reversed(parts_of(obj))
    return found


def _parts(obj: object) -> Sequence[object]:
    if isinstance(obj, (tuple, list, deque)):
        return obj
    if isinstance(obj, Mapping):
        return list(obj.values())
    return () if isinstance(obj, (*ATOMS, *SHARED)) else list(attributes_of(obj).values())


def _referents(obj: object) -> Sequence[object]:
    if isinstance(obj, types.FunctionType):
        return captured(obj)
    if isinstance(obj, weakref.ref):
        return [obj()]
    if isinstance(obj, np.ndarray):
        return list(obj.flat) if obj.dtype == object else []
    # A frame leads to its callers, and so to everything.
    if is_atom(obj) or isinstance(obj, (types.ModuleType, types.FrameType, nn.Module, logging.Logger)):
        return []
    return [] if isinstance(obj, dict) and "__builtins__" in obj else gc.get_referents(obj)  # not globals
