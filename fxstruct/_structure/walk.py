"""The one walk over a graph of objects: any object to its tensors and a spec.

`unflatten(*flatten(obj))` has the exact types of `obj`, with its shared references and cycles. Each object
is visited once and nothing recurses, so the cost is linear at any depth. A type in torch's pytree registry
comes apart by its own flatten. Any other is read as items and attributes, and no constructor runs again.
"""

import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._compat import torch_modes, torch_tensors
from fxstruct._errors import StructureError
from fxstruct._structure import codecs, objects, subclass
from fxstruct._structure.codecs import Codec
from fxstruct._structure.objects import (
    CONTAINERS,
    PLAIN_ATOMS,
    SHARED,
    attributes_of,
    hidden_tensors,
    is_atom,
)
from fxstruct._structure.spec import Field, Kind, Node, Spec, shortened

Whole = Callable[[Any], bool]
_Opened = tuple[Node, Sequence[object]]  # a node, and the objects that are to be its children


def flatten(
    obj: object,
    name: str = "value",
    whole: Whole | None = None,
    *,
    fresh: bool = False,
    closures: bool = False,
) -> tuple[list[Any], Spec]:
    """The distinct tensors in `obj`, and a spec.

    An object that satisfies `whole` is listed with the tensors and is not looked into. An object that
    holds no tensor and is not a built-in container is rebuilt as itself, or as a new one with `fresh`.
    """
    found, spec = walk(obj, name, whole, fresh=fresh, closures=closures)
    return [found[row] for row in spec.tensor_rows], spec


def walk(
    obj: object,
    name: str = "value",
    whole: Whole | None = None,
    *,
    fresh: bool = False,
    closures: bool = False,
) -> tuple[list[Any], Spec]:
    """Like `flatten`, but lists the object in every row of the spec.

    With `closures`, a function that captures a tensor is taken apart too.
    """
    walker = _Walker(Spec(name, [], [], [], fresh), whole, closures)
    with torch_tensors.no_torch_function():
        walker.visit(obj)
    walker.link_weak_references()
    if walker.namespaces:
        walker.link_namespaces()
    if walker.has_instances and not fresh:
        walker.keep_originals()
    return walker.found, walker.spec


class _Walker:
    def __init__(self, spec: Spec, whole: Whole | None, closures: bool) -> None:
        self.spec, self.whole, self.closures = spec, whole, closures
        self.found: list[object] = []  # holding the objects keeps their ids unique
        self.rows: dict[int, int] = {}
        self.stack: list[tuple[int, list[int], Iterator[object]]] = []
        self.namespaces: list[tuple[int, dict[str, Any]]] = []
        self.weak_rows: list[int] = []
        self.has_instances = False

    def visit(self, root: object) -> None:
        nodes, rows, stack = self.spec.nodes, self.rows, self.stack
        stack.append((-1, [], iter((root,))))
        while stack:
            parent, children, remaining = stack[-1]
            for obj in remaining:
                row = rows.get(id(obj))
                if row is not None:
                    children.append(row)
                    continue
                row = len(nodes)
                node, inside = self._open(obj)
                nodes.append(node)
                self.found.append(obj)
                children.append(row)
                if node.kind is not Kind.ATOM:
                    rows[id(obj)] = row
                if inside:
                    own: list[int] = []
                    node.children = own
                    stack.append((row, own, iter(inside)))
                    break
            else:
                stack.pop()
                if stack:
                    self.spec.finished.append(parent)

    def _open(self, obj: Any) -> _Opened:
        """Return the node for one object and its children, without visiting them."""
        cls = type(obj)
        if cls in PLAIN_ATOMS:
            return Node(Kind.ATOM, cls, obj), ()
        if self.whole is not None and self.whole(obj):
            self.spec.tensor_rows.append(len(self.found))
            return Node(Kind.TENSOR, Tensor), ()
        if isinstance(obj, Tensor):
            self.spec.tensor_rows.append(len(self.found))
            if cls is Tensor and not obj.__dict__:
                return Node(Kind.TENSOR, cls), ()
            cls, state, attributes = subclass.python_state(obj)
            return Node(Kind.TENSOR, cls, state, names=list(attributes)), list(attributes.values())
        if cls is tuple or cls is list:
            return Node(Kind.NATIVE, cls, keys=range(len(obj))), obj
        if cls in CONTAINERS and not codecs.is_registered_here(cls):
            return self._open_native(obj)
        self.has_instances = True
        if cls is weakref.ref:
            self.weak_rows.append(len(self.found))
            return Node(Kind.OPAQUE, cls, obj), ()
        if not self._is_code(obj) and (codec := codecs.codec_of(cls)):
            return self._open_registered(obj, codec)
        if is_atom(obj):
            return Node(Kind.ATOM, cls, obj), ()
        if objects.has_known_layout(cls) and not isinstance(obj, SHARED):
            return self._open_native(obj)
        if not isinstance(obj, SHARED) and _holds_tensors(obj):
            raise StructureError(
                f"{self._path()} is a {cls.__name__} that holds tensors and cannot be rebuilt. Use a list, "
                f"dict or plain class, or call fxstruct.register({cls.__name__}, flatten, unflatten)."
            )
        return Node(Kind.OPAQUE, cls, obj), ()

    def _is_code(self, obj: Any) -> bool:
        if isinstance(obj, types.FunctionType):
            return not (self.closures and objects.has_full_cells(obj) and _holds_tensors(obj))
        # A function written in C has the same type as a method of a list or of a tensor.
        is_builtin = isinstance(obj, types.BuiltinFunctionType)
        return is_builtin and not isinstance(obj.__self__, (Tensor, *CONTAINERS))

    def _open_native(self, obj: object) -> _Opened:
        keys, values, state = objects.items_of(obj)
        node = Node(Kind.NATIVE, type(obj), state, keys=keys)
        if isinstance(obj, dict) and any(type(key) is not str and _holds_tensors(key) for key in keys):
            raise StructureError(
                f"{self._path()} has a tensor as a key, or inside one, which cannot be rebuilt. "
                "Key it by a name."
            )
        if (namespace := objects.namespace_of(obj)) is not None:
            self.namespaces.append((len(self.found), namespace))
        if attributes := attributes_of(obj):
            if isinstance(obj, dict):
                node.mirrors = _mirrored_keys(keys, values, attributes)
            node.names = [name for name in attributes if name not in (node.mirrors or ())]
            values += (attributes[name] for name in node.names)
        return node, values

    def _open_registered(self, obj: Any, codec: Codec) -> _Opened:
        """Take `obj` apart by its own flatten, and add the attributes that its unflatten would lose."""
        parts, context = codec.flatten(obj)
        children = list(parts)
        attributes = attributes_of(obj)
        if not codecs.is_registered_here(type(obj)) and _says_nothing_new(obj, children, attributes):
            return self._open_native(obj)
        mirrors = _mirrored_children(children, attributes)
        keys: list[object] = list(obj.keys()) if isinstance(obj, Mapping) else []
        if len(keys) != len(children):
            fields = {position: Field(name) for name, position in reversed(mirrors.items())}
            keys = [fields.get(position, position) for position in range(len(children))]
        others = {name: value for name, value in attributes.items() if name not in mirrors}
        names = _left_out(type(obj), others, lambda: codec.unflatten(list(children), context))
        node = Node(Kind.REGISTERED, type(obj), context, keys=keys, names=names, mirrors=mirrors)
        return node, [*children, *(others[name] for name in names)]

    def _path(self) -> str:
        """The way to the object that is being opened."""
        last = self.stack[-1][0]  # the others have already listed the child that the walk is in
        steps = (self.spec.nodes[row].label(len(met) - (row != last)) for row, met, _ in self.stack[1:])
        return shortened(self.spec.name + "".join(steps))

    def link_weak_references(self) -> None:
        """Have a weak reference to a part of the structure, such as a parent, follow that part."""
        for row in self.weak_rows:
            reference = self.spec.nodes[row].context
            target = None if reference.__callback__ else self.rows.get(id(reference()))
            if target is not None and self.spec.nodes[target].kind is not Kind.OPAQUE:
                self.spec.nodes[row] = Node(Kind.REGISTERED, weakref.ref, children=[target], keys=[0])
                self.spec.finished.append(row)

    def link_namespaces(self) -> None:
        """Note each `__dict__` that is also met as a dictionary, or as the `__dict__` of another object."""
        owners: dict[int, int] = {}
        for row, namespace in self.namespaces:
            if id(namespace) in self.rows or id(namespace) in owners:
                self.spec.nodes[row].namespace = self.rows.get(id(namespace), owners.get(id(namespace)))
            owners.setdefault(id(namespace), row)

    def keep_originals(self) -> None:
        """Hand back the instances that hold no tensor, and with them whatever they hold."""
        spec, holders = self.spec, self.spec.holders()
        instances = {row for row, node in enumerate(spec.nodes) if not issubclass(node.cls, CONTAINERS)}
        for row in spec.below(instances - holders):
            spec.nodes[row].original = self.found[row]


def _holds_tensors(obj: object) -> bool:
    """A parameter as a key names a layer's weight, as in an optimizer's state, and is not data."""
    return not isinstance(obj, nn.Parameter) and bool(hidden_tensors(obj))


def _mirrored_keys(
    keys: Sequence[Any], values: Sequence[object], attributes: dict[str, Any]
) -> dict[str, int]:
    """The attributes that repeat the item of the same name, as the fields of a ModelOutput do."""
    return {
        key: position
        for position, (key, value) in enumerate(zip(keys, values, strict=True))
        if type(key) is str and key in attributes and attributes[key] is value
    }


def _mirrored_children(children: Sequence[object], attributes: dict[str, Any]) -> dict[str, int]:
    """The attributes that a type's own flatten lists as they are. Equal atoms may be a coincidence."""
    positions: dict[int, list[int]] = {}
    for position, child in enumerate(children):
        if not is_atom(child):
            positions.setdefault(id(child), []).append(position)
    return {
        name: places.pop(0) if places[1:] else places[0]
        for name, value in attributes.items()
        if (places := positions.get(id(value)))
    }


def _says_nothing_new(obj: object, children: Sequence[object], attributes: dict[str, Any]) -> bool:
    """Whether a container's flatten only lists its items, and its constructor has nothing to derive.

    It is then rebuilt like its base, which also takes cycles and keys that the constructor does not know.
    """
    if not isinstance(obj, CONTAINERS) or not objects.has_known_layout(type(obj)):
        return False
    keys, values, _ = objects.items_of(obj)
    mirrors = _mirrored_keys(keys, values, attributes)
    others = (value for name, value in attributes.items() if name not in mirrors and value is not None)
    return list(map(id, values)) == list(map(id, children)) and not any(map(is_atom, others))


_restored: dict[tuple[type, str], bool] = {}


def _left_out(cls: type, attributes: dict[str, Any], rebuild: Callable[[], object]) -> list[str]:
    """The attributes that a type's own unflatten does not bring back. One trial settles each name."""
    if unknown := [name for name in attributes if (cls, name) not in _restored]:
        with torch_modes.no_modes(), torch.no_grad():
            present = attributes_of(rebuild())
        _restored.update({(cls, name): name in present for name in unknown})
    return [name for name in attributes if not _restored[cls, name]]
