"""The description of a graph of objects: a table with one row for each object."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

from fxstruct._walking import reached


class Kind(Enum):
    ATOM = "atom"  # an immutable value; it is the context
    OPAQUE = "opaque"  # an object that is not taken apart; it is the context
    TENSOR = "tensor"  # context: a wrapper subclass's own state
    NATIVE = "native"  # context: the state of the built-in base, such as a deque's length limit
    REGISTERED = "registered"  # context: what the type's own flatten returned


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """One object. It names other objects by their rows, so sharing and cycles need nothing special."""

    kind: Kind
    cls: type
    context: Any = None
    children: Sequence[int] = ()  # its items, and then its attributes
    keys: Sequence[object] = ()  # one for each item
    names: Sequence[str] = ()  # one for each attribute
    mirrors: Mapping[str, int] | None = None  # attributes that repeat an item, with the item's position
    namespace: int | None = None  # the row whose dictionary is this object's `__dict__`
    original: object = None  # set where the object itself is handed back

    def label(self, position: int) -> str:
        """The Python that leads from this object to a child, such as `['loss']` or `.hidden`."""
        if position >= len(self.keys):
            return f".{self.names[position - len(self.keys)]}"
        key = self.keys[position]
        return f".{key}" if isinstance(key, Field) else f"[{key!r}]"

    def labelled(self) -> dict[str, int]:
        return {self.label(position): child for position, child in enumerate(self.children)}


class Field(str):
    """The key of an item that is read as an attribute, as those of a named tuple are."""


@dataclasses.dataclass(eq=False, repr=False)
class Spec:
    """Everything about an object but its tensors' data. The object itself is in row 0."""

    name: str
    nodes: list[Node]  # in the order in which a depth-first walk meets them
    finished: list[int]  # the rows that have children, in the order in which that walk leaves them
    tensor_rows: list[int]
    fresh: bool = False  # whether each rebuilding copies the opaque objects

    def __repr__(self) -> str:
        return f"Spec({self.nodes[0].cls.__name__}, {len(self.tensor_rows)} tensors)"

    @functools.cached_property
    def row_paths(self) -> list[str]:
        """Where each object is first met. The middle of a long path is left out."""
        paths = [self.name, *[""] * (len(self.nodes) - 1)]
        for row, node in enumerate(self.nodes):
            for position, child in enumerate(node.children):
                if child > row and not paths[child]:
                    paths[child] = shortened(paths[row] + node.label(position))
        return paths

    @property
    def paths(self) -> list[str]:
        """The path of each tensor."""
        return [self.row_paths[row] for row in self.tensor_rows]

    def opaque(self) -> dict[int, object]:
        """The objects that were not taken apart, by row."""
        return {row: node.context for row, node in enumerate(self.nodes) if node.kind is Kind.OPAQUE}

    def holders(self, rows: Iterable[int] | None = None) -> set[int]:
        """`rows`, by default those of the tensors, and every row that leads to one of them."""
        parents: list[list[int]] = [[] for _ in self.nodes]
        for row in self.finished:
            for child in self.nodes[row].children:
                parents[child].append(row)
        return reached(self.tensor_rows if rows is None else rows, parents.__getitem__)

    def below(self, rows: Iterable[int]) -> set[int]:
        """`rows`, and every row that they lead to."""
        return reached(rows, lambda row: self.nodes[row].children)


LONGEST_PATH = 160  # characters, so that the paths of a long chain of objects take linear time and room


def shortened(path: str) -> str:
    half = LONGEST_PATH // 2
    return path if len(path) <= LONGEST_PATH else f"{path[:half]}...{path[3 - half :]}"
