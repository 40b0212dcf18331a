"""A spec and its tensors back to a graph of objects."""

import copy
import types
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_tensors
from fxstruct._errors import StructureError
from fxstruct._structure import objects, subclass
from fxstruct._structure.codecs import codec_of
from fxstruct._structure.generators import GENERATOR_TYPES
from fxstruct._structure.objects import MUTABLE, attributes_of, native_base, set_attribute
from fxstruct._structure.spec import Kind, Node, Spec

_UNBUILT = object()


def unflatten(tensors: Sequence[Any], spec: Spec, *, bare: bool = False, in_place: bool = False) -> Any:
    """The object that `spec` describes, around `tensors`.

    A tensor that lacks the type or the attributes of the one that it replaces gets them on an alias. With
    `bare` it stays as it is. With `in_place` it keeps its type, and gets the attributes itself.
    """
    if len(tensors) != len(spec.tensor_rows):
        raise StructureError(f"{spec} cannot be rebuilt from {len(tensors)} tensors.")
    builder = _Builder(spec)
    for row, tensor in zip(spec.tensor_rows, tensors, strict=True):
        builder.place(row, tensor, bare or not isinstance(tensor, Tensor), in_place)
    return builder.finish()


class _Builder:
    """Makes each mutable object empty first, so that its children can refer back to it."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.built: list[Any] = [self._start(row, node) for row, node in enumerate(spec.nodes)]
        self.unfilled = {row for row in spec.finished if spec.nodes[row].original is None}
        self.waiting: defaultdict[int, list[int]] = defaultdict(list)
        self.checked: dict[int, int] = {}  # for each waiting row, how many of its children exist
        for row, node in enumerate(spec.nodes):
            if node.namespace is not None and node.original is None:
                self._share_namespace(row, node.namespace)

    def _start(self, row: int, node: Node) -> object:
        if node.kind is Kind.ATOM:
            return node.context
        if node.kind is Kind.OPAQUE:
            return fresh_copy(node.context, self.spec, row) if self.spec.fresh else node.context
        if node.original is not None:
            return node.original
        if node.kind is Kind.NATIVE and (base := native_base(node.cls)) in MUTABLE:
            return base.__new__(node.cls)
        return _UNBUILT if node.children or node.kind is Kind.TENSOR else self._make(row, [])

    def _share_namespace(self, row: int, other_row: int) -> None:
        owner, other = self.built[row], self.built[other_row]
        if owner is _UNBUILT or other is _UNBUILT:
            raise StructureError(f"{self.spec.row_paths[row]} is a tuple that shares its __dict__.")
        shared = self.spec.nodes[other_row].namespace
        is_the_dictionary = isinstance(other, dict) and shared in (None, other_row)
        if isinstance(owner, types.SimpleNamespace):  # its `__dict__` cannot be replaced
            self.built[other_row] = vars(owner) if type(other) is dict else other
        else:
            object.__setattr__(owner, "__dict__", other if is_the_dictionary else vars(other))

    def place(self, row: int, tensor: Any, bare: bool, in_place: bool) -> None:
        """Put `tensor` in its row, with the type that the row had unless it is `bare` or `in_place`."""
        node = self.spec.nodes[row]
        if bare:
            self.unfilled.discard(row)
        elif not in_place and (node.children or node.cls is not Tensor):
            tensor = self._with_type(row, node, tensor)
        self.built[row] = tensor

    def _with_type(self, row: int, node: Node, tensor: Tensor) -> Tensor:
        """`tensor`, or an alias of it that has the right type and may be given attributes."""
        if subclass.is_opaque(tensor) or subclass.is_wrapper(tensor):
            return tensor
        if torch_tensors.defines_dispatch(node.cls):
            raise StructureError(
                f"{self.spec.row_paths[row]} is a {node.cls.__name__}, which holds its data in other "
                f"tensors, and a {type(tensor).__name__} cannot be turned into one. Compute it from a "
                f"{node.cls.__name__}."
            )
        present = attributes_of(tensor)
        wanted = zip(node.names, node.children, strict=True)
        if subclass.has_type(tensor, node.cls) and all(
            present.get(name, present) is self.built[child] for name, child in wanted
        ):
            return tensor
        # Only strided tensors have views. The caller's grad mode must not cut the alias off from autograd.
        with torch.enable_grad():
            return subclass.alias_as(tensor, node.cls) if tensor.layout is torch.strided else tensor.clone()

    def finish(self) -> Any:
        """Fill children before parents. In a cycle through an immutable object, wait until that exists."""
        for start in self.spec.finished:
            ready = [start] if start in self.unfilled else []
            while ready:
                row = ready.pop()
                node = self.spec.nodes[row]
                if self.built[row] is _UNBUILT:
                    if self._must_wait(row, len(node.keys)):
                        continue
                    items = node.children[: len(node.keys)]
                    self.built[row] = self._make(row, [self.built[child] for child in items])
                    ready += self.waiting.pop(row, ())
                if not self._must_wait(row, len(node.children)):
                    self._fill(row)
        if self.unfilled:
            raise self._inside_itself(min(row for row in self.unfilled if self.built[row] is _UNBUILT))
        return self.built[0]

    def _must_wait(self, row: int, count: int) -> bool:
        """Whether one of the first `count` children does not exist yet. If so, `row` is queued behind it."""
        children = self.spec.nodes[row].children
        for position in range(self.checked.get(row, 0), count):
            if self.built[children[position]] is _UNBUILT:
                self.checked[row] = position
                self.waiting[children[position]].append(row)
                return True
        return False

    def _fill(self, row: int) -> None:
        node = self.spec.nodes[row]
        values, count = [self.built[child] for child in node.children], len(node.keys)
        if node.kind is Kind.NATIVE:
            objects.fill(self.built[row], node.keys, values[:count], node.context)
        # A constructor that ran again may have copied or changed what it was given.
        for name, position in (node.mirrors or {}).items():
            set_attribute(self.built[row], name, values[position])
        for name, value in zip(node.names, values[count:], strict=True):
            set_attribute(self.built[row], name, value)
        self.unfilled.remove(row)

    def _make(self, row: int, items: list[object]) -> object:
        node = self.spec.nodes[row]
        if node.kind is Kind.NATIVE:
            return native_base(node.cls).__new__(node.cls, items)
        codec = codec_of(node.cls)
        if codec is None:
            raise StructureError(
                f"{node.cls.__name__} was registered when it was taken apart. Register it again."
            )
        if codec.reads_children and items:
            repaired = set((node.mirrors or {}).values())
            children = enumerate(node.children[: len(items)])
            if any(child in self.unfilled for position, child in children if position not in repaired):
                raise self._inside_itself(row)
        try:
            return codec.unflatten(items, node.context)
        except Exception as error:
            raise StructureError(
                f"{self.spec.row_paths[row]} is a {node.cls.__name__}, and its registered unflatten failed: "
                f"{error}"
            ) from error

    def _inside_itself(self, row: int) -> StructureError:
        return StructureError(
            f"{self.spec.row_paths[row]} is a {self.spec.nodes[row].cls.__name__} whose children refer back "
            "to it, and a registered type cannot be rebuilt inside itself. Leave the back reference out of "
            "them."
        )


def fresh_copy(obj: object, spec: Spec, row: int) -> object:
    """A copy of an opaque object, such as an array, if using it can change it."""
    if type(obj).__hash__ is not None and not isinstance(obj, (Iterator, BaseException, *GENERATOR_TYPES)):
        return obj
    try:
        return copy.deepcopy(obj)
    except TypeError as error:
        raise StructureError(
            f"{spec.row_paths[row]} is a {type(obj).__name__}, which cannot be made again for each call. "
            "Return a list, dict or plain class."
        ) from error
