"""The walk, as far as Dynamo can trace it.

Dynamo has no `id` for the objects that it traces, and reads no `__dict__` behind an object's back. So this
walk recurses, and sees a tree. Whatever it cannot take breaks the graph, and is left to the real walk.
"""

import dataclasses
import types
from collections import OrderedDict
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxstruct._compat import torch_dynamo, torch_pytree
from fxstruct._errors import StructureError
from fxstruct._structure import codecs
from fxstruct._structure.objects import ATOMS, CONTAINERS, SHARED, has_known_layout, native_base
from fxstruct._structure.walk import flatten

# None for a tensor, (value,) for what holds none, or (how, cls, context, keys, shapes of the children).
Shape = Any
_LEAVES = (*ATOMS, *SHARED)


def distinct_tensors(obj: object, *, fields_suffice: bool = False) -> list[Tensor]:
    """The distinct tensors of `obj`, without those in the attributes of its tensors.

    With `fields_suffice`, a dataclass gives only its fields where its other attributes would break the graph.
    """
    met: list[object] = []
    pending: list[Any] = [obj]
    tensors = []
    while pending:
        value = pending.pop()
        if isinstance(value, _LEAVES) or position_of(value, met) is not None:
            continue
        if not isinstance(value, tuple):
            met.append(value)
        if isinstance(value, Tensor):
            tensors.append(value)
        elif _method_for(type(value)) == "unknown":
            return _tensors_outside_dynamo(obj)
        elif fields_suffice and _shows_only_fields(type(value)):
            pending.extend([getattr(value, field.name) for field in dataclasses.fields(value)][::-1])
        else:
            pending.extend(parts_of(value)[3][::-1])
    return tensors


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _shows_only_fields(cls: type) -> bool:
    is_unregistered_dataclass = dataclasses.is_dataclass(cls) and _method_for(cls) == "attributes"
    return is_unregistered_dataclass and not torch_dynamo.LISTS_ATTRIBUTES


@torch_dynamo.never_compiled
def _tensors_outside_dynamo(obj: object) -> list[Tensor]:
    return flatten(obj)[0]


def position_of(obj: object, objects: list[Any]) -> int | None:
    for position, other in enumerate(objects):
        if type(other) is type(obj) and other is obj:
            return position
    return None


def split(obj: Any, tensors: list[Tensor], met: list[object], *, may_share: bool) -> Shape:
    """Append the tensor in each place of `obj` to `tensors`, and return the rest."""
    if isinstance(obj, Tensor):
        tensors.append(obj)
        return None
    if isinstance(obj, _LEAVES):
        return (obj,)
    is_mutable = not isinstance(obj, tuple)
    if is_mutable:
        if position_of(obj, met) is not None:
            give_up()
        met.append(obj)
    before = len(tensors)
    how, context, keys, children = parts_of(obj)
    shapes = [split(child, tensors, met, may_share=may_share) for child in children]
    if is_mutable and (may_share or len(tensors) == before):
        met.pop()
    return (obj,) if len(tensors) == before else (how, type(obj), context, tuple(keys), tuple(shapes))


@torch_dynamo.never_compiled
def give_up() -> NoReturn:
    """Dynamo cannot trace this call, and so runs the whole of its caller in eager mode instead."""
    raise StructureError(
        "This structure cannot be compiled, and Dynamo has resumed in the middle of it. "
        "Call the Function from one that is decorated with torch.compiler.disable."
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _method_for(cls: type) -> str:
    if not has_known_layout(cls) and codecs.codec_of(cls) is None:
        return "unknown"
    if cls in (tuple, list):
        return "sequence"
    if cls in (dict, OrderedDict):
        return "mapping"
    if codecs.codec_of(cls) is not None and cls not in CONTAINERS:
        return "ours" if codecs.is_registered_here(cls) else "torch's"
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__:
        return "named tuple"
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    if dataclasses.is_dataclass(cls) and native_base(cls) is object and not cls.__dictoffset__:
        return "fields"
    if native_base(cls) in (object, types.SimpleNamespace) and not has_slots:
        return "attributes"
    return "unknown"


def parts_of(obj: Any) -> tuple[str, object, list[object], list[object]]:
    """How `obj` comes apart, its context, and the keys and values of its children."""
    how = _method_for(type(obj))
    if how in ("sequence", "named tuple"):
        return how, None, list(range(len(obj))), list(obj)
    if how == "mapping":
        return how, None, list(obj.keys()), list(obj.values())
    if how in ("ours", "torch's"):
        parts, context = _codec(how, type(obj))[0](obj)
        children = list(parts)
        if _leaves_out_attributes(obj, how, children, context):
            give_up()
        return how, context, list(obj.keys() if isinstance(obj, dict) else range(len(children))), children
    if how == "unknown":
        give_up()
    names: list[Any] = [f.name for f in dataclasses.fields(obj)] if how == "fields" else list(vars(obj))
    return how, None, names, [getattr(obj, name) for name in names]


def _leaves_out_attributes(obj: Any, how: str, children: list[object], context: object) -> bool:
    if not _has_attributes(type(obj)):
        return False
    others = [name for name, value in vars(obj).items() if position_of(value, children) is None]
    rebuilt = _codec(how, type(obj))[1](list(children), context) if others else None
    return not all(hasattr(rebuilt, name) for name in others)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_attributes(cls: type) -> bool:
    return bool(cls.__dictoffset__)


def _codec(how: str, cls: type) -> Any:
    return codecs.codec_of(cls) if how == "ours" else torch_pytree.pytree_codec(cls)


def join(shape: Shape, tensors: list[Any]) -> Any:
    """The inverse of `split`. It takes the tensors that it uses off the front of the list."""
    if shape is None:
        return tensors.pop(0)
    if len(shape) == 1:
        return shape[0]
    how, cls, context, keys, shapes = shape
    children = [join(child, tensors) for child in shapes]
    if how == "sequence":
        return cls(children)
    if how == "named tuple":
        return cls._make(children)
    if how == "mapping":
        return cls(zip(keys, children, strict=True))
    if how in ("ours", "torch's"):
        return _codec(how, cls)[1](children, context)
    if cls is types.SimpleNamespace:
        return cls(**dict(zip(keys, children, strict=True)))
    obj = object.__new__(cls)
    for name, child in zip(keys, children, strict=True):
        object.__setattr__(obj, name, child)
    return obj
