"""Any object to (tensors, spec), and back.

`unflatten(*flatten(obj))` has the exact types of `obj`, with its shared references and cycles. No
constructor runs, so `__post_init__` is not repeated, and no type has to be registered. An object
that holds no tensor and is not a built-in container comes back as the very same object.
"""

import contextlib
import dataclasses
import functools
import gc
import logging
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_pytree, torch_tensors
from fxstruct._errors import OptionError, StructureError
from fxstruct._structure import subclass

MAX_DEPTH = 200

T = TypeVar("T")
Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
Unflatten = Callable[[list[Any], Any], Any]

ATOMS = (
    type(None), bool, int, float, complex, str, bytes, range, Enum, type, types.EllipsisType,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size,
)  # fmt: skip
# Code and services. Their identity matters, and any tensors in them are not the value's own.
SHARED = (
    types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType,
    nn.Module, logging.Logger,
)  # fmt: skip
_MAPPINGS = (dict, OrderedDict, defaultdict)
_MUTABLE = (*_MAPPINGS, list, set, deque, object, types.SimpleNamespace)
_CONTAINERS = (*_MAPPINGS, list, set, deque, tuple, frozenset)

_registry: dict[type, tuple[Flatten, Unflatten]] = {
    slice: (lambda s: ((s.start, s.stop, s.step), None), lambda parts, _: slice(*parts)),
    types.MappingProxyType: (lambda m: ((dict(m),), None), lambda parts, _: types.MappingProxyType(*parts)),
    functools.partial: (
        lambda p: ((p.func, p.args, p.keywords), None),
        lambda parts, _: functools.partial(parts[0], *parts[1], **parts[2]),
    ),
}


def register(
    cls: type[T],
    flatten: Callable[[T], tuple[Iterable[Any], Any]],
    unflatten: Callable[[list[Any], Any], T],
) -> None:
    """Teach fxstruct a type that it cannot take apart by itself, such as an extension type.

    `flatten(obj)` returns `(children, context)`, and `unflatten(children, context)` undoes it.
    The children are taken apart in turn. The context holds no tensors and is compared with `==`.
    """
    if not isinstance(cls, type) or not callable(flatten) or not callable(unflatten):
        raise OptionError(
            f"register takes a class and two functions, not {cls!r}, {flatten!r} and {unflatten!r}."
        )
    _registry[cls] = (flatten, unflatten)


def _by_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=1024)(function)


class Kind(Enum):
    LEAF = "leaf"  # context: the value
    TENSOR = "tensor"  # context: its position among the tensors
    NATIVE = "native"  # context: the built-in base's own state, such as a dict's keys
    CUSTOM = "custom"  # context: what the registered flatten returned


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """One object of a structure. Nodes are shared and cyclic where the objects were."""

    kind: Kind
    cls: type
    context: Any = None
    items: list[tuple[str, "Node"]] = dataclasses.field(default_factory=list)
    attributes: dict[str, "Node"] = dataclasses.field(default_factory=dict)
    holds_tensors: bool = True
    original: Any = None  # set where the object itself is handed back


class Spec(NamedTuple):
    """Everything about an object but its tensors' data."""

    root: Node
    paths: list[str]  # of the tensors
    leaves: list[tuple[str, Any]]  # the values that are neither atoms nor taken apart

    def __repr__(self) -> str:
        return f"Spec({self.root.cls.__name__}, {len(self.paths)} tensors)"


def flatten(
    obj: Any, name: str = "value", whole: Callable[[Any], bool] | None = None, *, every_place: bool = False
) -> tuple[list[Any], Spec]:
    """The distinct tensors in `obj`, and a spec. Objects that satisfy `whole` count as tensors.

    With `every_place`, a tensor is listed once for each place that holds it.
    """
    walk = _Flattener(whole, every_place)
    with torch_tensors.no_torch_function():
        root = walk.visit(obj, name, 0)
    return walk.tensors, Spec(root, walk.paths, walk.leaves)


def unflatten(tensors: Sequence[Any], spec: Spec, *, bare: bool = False) -> Any:
    """The object that `spec` describes, around `tensors`. `bare` leaves their types as they are."""
    if len(tensors) != len(spec.paths):
        raise StructureError(f"{spec} cannot be rebuilt from {len(tensors)} tensors.")
    return _Builder(tensors, bare).build(spec.root)


@_by_class
def native_base(cls: type) -> type:
    """The C type that lays out instances of `cls`."""
    return next(
        base
        for base in cls.__mro__
        if base in _CONTAINERS or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@_by_class
def _slots(cls: Any) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def attributes_of(obj: Any) -> dict[str, Any]:
    """The instance attributes of `obj`, slots included, read without running any of its code."""
    found = {}
    with contextlib.suppress(AttributeError):
        found.update(object.__getattribute__(obj, "__dict__"))
    for name, member in _slots(type(obj)).items():
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(obj)
    return found


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Set an attribute without running any of the object's code, even if it is frozen."""
    if member := _slots(type(obj)).get(name):
        member.__set__(obj, value)
    else:
        object.__getattribute__(obj, "__dict__")[name] = value


def hidden_tensors(obj: Any, depth: int = 3) -> Iterator[Tensor]:
    """Tensors that a closure, iterator or extension object refers to, as far as Python can see."""
    if isinstance(obj, Tensor):
        yield obj
    elif depth and not isinstance(obj, (*ATOMS, types.ModuleType, nn.Module)):
        if isinstance(obj, types.FunctionType):
            inside: list[Any] = [
                *gc.get_referents(*obj.__closure__ or ()),
                obj.__defaults__,
                obj.__kwdefaults__,
            ]
        elif isinstance(obj, np.ndarray):
            inside = list(obj.flat) if obj.dtype == object else []
        else:
            inside = [part for part in gc.get_referents(obj) if not _is_namespace(part)]
        for part in inside:
            yield from hidden_tensors(part, depth - 1)


def _is_namespace(obj: Any) -> bool:
    return isinstance(obj, dict) and "__builtins__" in obj


def _codec(cls: type) -> tuple[Flatten, Unflatten] | None:
    if cls in _registry:
        return _registry[cls]
    # A library's own unflatten calls the constructor, so it serves only types with no known layout.
    if issubclass(cls, _CONTAINERS) or dataclasses.is_dataclass(cls):
        return None
    return torch_pytree.pytree_codec(cls)


class _Flattener:
    def __init__(self, whole: Callable[[Any], bool] | None, every_place: bool) -> None:
        self.whole, self.every_place = whole, every_place
        self.tensors: list[Any] = []
        self.paths: list[str] = []
        self.leaves: list[tuple[str, Any]] = []
        self.seen: dict[int, tuple[Node, Any]] = {}  # holding the object keeps its id unique
        self.open_custom: set[Node] = set()

    def visit(self, obj: Any, path: str, depth: int) -> Node:
        cls = type(obj)
        if isinstance(obj, ATOMS) and cls not in _registry:
            return Node(Kind.LEAF, cls, obj, holds_tensors=False)
        if id(obj) in self.seen:
            node = self.seen[id(obj)][0]
            if node in self.open_custom:
                raise StructureError(
                    f"{path} refers back to the {cls.__name__} that holds it, and a registered type "
                    "cannot be rebuilt inside itself. Leave the back reference out of its children."
                )
            return node
        if depth > MAX_DEPTH:
            raise StructureError(
                f"{path[:60]}... is nested more than {MAX_DEPTH} deep. Use a flatter structure."
            )
        node, items, attributes = self._open(obj, path)
        self.seen[id(obj)] = node, obj
        for label, item in items:
            node.items.append((label, self.visit(item, path + label, depth + 1)))
        mirrored = dict(node.items) if isinstance(obj, dict) and attributes else {}
        for name, value in attributes.items():
            mirrors = mirrored and dict.get(obj, name, mirrored) is value  # as a ModelOutput's fields do
            node.attributes[name] = (
                mirrored[f"[{name!r}]"] if mirrors else self.visit(value, f"{path}.{name}", depth + 1)
            )
        if self.every_place and node.kind is Kind.TENSOR:
            del self.seen[id(obj)]
        self.open_custom.discard(node)
        if node.kind is not Kind.TENSOR:
            children = (*(child for _, child in node.items), *node.attributes.values())
            node.holds_tensors = any(child.holds_tensors for child in children)
            if not node.holds_tensors and not isinstance(obj, _CONTAINERS):
                node.original = obj
        return node

    def _open(self, obj: Any, path: str) -> tuple[Node, Iterable[tuple[str, Any]], dict[str, Any]]:
        cls = type(obj)
        if isinstance(obj, Tensor) or (self.whole and self.whole(obj)):
            self.tensors.append(obj)
            self.paths.append(path)
            if isinstance(obj, Tensor) and not isinstance(obj, nn.Parameter):
                return Node(Kind.TENSOR, cls, len(self.tensors) - 1), (), subclass.attributes(obj)
            return Node(Kind.TENSOR, Tensor, len(self.tensors) - 1), (), {}
        if codec := _codec(cls):
            children, context = codec[0](obj)
            node = Node(Kind.CUSTOM, cls, context)
            self.open_custom.add(node)
            names = list(obj.keys()) if hasattr(obj, "keys") else []
            children = list(children)
            return node, _label(children, names if len(names) == len(children) else None), {}
        base: Any = native_base(cls)
        if isinstance(obj, SHARED) or not (base in _MUTABLE or issubclass(base, (tuple, frozenset))):
            if not isinstance(obj, SHARED) and any(True for _ in hidden_tensors(obj)):
                raise StructureError(
                    f"{path} is a {cls.__name__} that holds tensors and cannot be rebuilt. Use a list, "
                    f"dict or plain class, or call fxstruct.register({cls.__name__}, flatten, unflatten)."
                )
            self.leaves.append((path, obj))
            return Node(Kind.LEAF, cls, obj), (), {}
        context, items = _native_contents(obj, base, path)
        return Node(Kind.NATIVE, cls, context), items, attributes_of(obj)


def _label(items: Iterable[Any], keys: Iterable[Any] | None = None) -> Iterable[tuple[str, Any]]:
    pairs = enumerate(items) if keys is None else zip(keys, items, strict=True)
    return ((f"[{key!r}]", item) for key, item in pairs)


def _native_contents(obj: Any, base: Any, path: str) -> tuple[Any, Iterable[tuple[str, Any]]]:
    if base in _MAPPINGS:
        keys = list(base.keys(obj))
        if any(isinstance(key, Tensor) and not isinstance(key, nn.Parameter) for key in keys):
            raise StructureError(f"{path} has a tensor as a key, which cannot be rebuilt. Key it by a name.")
        factory = obj.default_factory if base is defaultdict else None
        return (keys, factory), _label(base.values(obj), keys)
    if base in (object, types.SimpleNamespace):
        return None, ()
    items = list(base.__iter__(obj))
    fields = getattr(type(obj), "_fields", ()) if isinstance(obj, tuple) else ()
    if fields and len(fields) == len(items):
        return None, ((f".{field}", item) for field, item in zip(fields, items, strict=True))
    return obj.maxlen if base is deque else None, _label(items)


class _Builder:
    def __init__(self, tensors: Sequence[Any], bare: bool) -> None:
        self.tensors = tensors
        self.bare = bare
        self.built: dict[Node, Any] = {}

    def build(self, node: Node) -> Any:
        if node.kind is Kind.LEAF:
            return node.context
        if node.original is not None:
            return node.original
        if node in self.built:
            return self.built[node]
        if node.kind is Kind.TENSOR:
            return self._tensor(node)
        base: Any = native_base(node.cls)
        mutable = node.kind is Kind.NATIVE and base in _MUTABLE
        if mutable:  # exists before its children, so that they can refer back to it
            self.built[node] = base.__new__(node.cls)
        items = []
        for _, child in node.items:
            items.append(self.build(child))
        if mutable:
            _fill(self.built[node], base, node.context, items)
        elif node not in self.built:  # a cycle through a tuple has built it by now
            codec = _codec(node.cls) if node.kind is Kind.CUSTOM else None
            self.built[node] = codec[1](items, node.context) if codec else base.__new__(node.cls, items)
        for name, child in node.attributes.items():
            set_attribute(self.built[node], name, self.build(child))
        return self.built[node]

    def _tensor(self, node: Node) -> Any:
        tensor = self.built[node] = self.tensors[node.context]
        if isinstance(tensor, Tensor) and not self.bare:
            attrs = {name: self.build(child) for name, child in node.attributes.items()}
            self.built[node] = subclass.dress(tensor, node.cls, attrs)
        return self.built[node]


def _fill(obj: Any, base: Any, context: Any, items: list[Any]) -> None:
    if base in _MAPPINGS:
        keys, factory = context
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(obj, key, item)
        if base is defaultdict:
            vars(defaultdict)["default_factory"].__set__(obj, factory)
    elif base is deque:
        base.__init__(obj, items, context)
    elif base in (list, set):
        base.__init__(obj, items)
