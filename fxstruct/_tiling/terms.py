"""The one vocabulary of tiling: a tensor as the ATen operator that makes it from other tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_ops
from fxstruct._sizes import Size, expression
from fxstruct._walking import reached

Arguments = dict[str, Any]  # by the names in the operator's schema; lists are tuples

_numbers = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """One tensor. With no operator it is a leaf, which tiling takes as given."""

    example: Tensor  # a fake
    op: Any = None
    arguments: Arguments = dataclasses.field(default_factory=dict)
    part: int | None = None  # which result, if the operator has several
    requires_grad: bool = False
    is_batched: bool = False  # its operator has no rule, but treats each item of its batch alike and apart

    def __post_init__(self) -> None:
        self.number = next(_numbers)  # operands have lower numbers
        self.shape: tuple[Size, ...] = tuple(map(expression, self.example.shape))
        self.operands: list[Term] = [value for value in flat(self.arguments) if isinstance(value, Term)]
        self.elements = math.prod(map(torch_fakes.hint, self.example.shape))
        self.is_view = self.op is not None and (self.op.is_view or self.name == "_unsafe_view")
        # Fewer than `elements` in a broadcast.
        self.distinct: int = min(self.elements, self.operands[0].distinct) if self.is_view else self.elements

    @property
    def name(self) -> str:
        return "input" if self.op is None else str(self.op.overloadpacket.__name__)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in getattr(self.op, "tags", ()) and not self.is_batched

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.example.element_size()

    def get(self, name: str) -> Any:
        """An argument, or its default. None if the operator has no such argument."""
        if name in self.arguments:
            return self.arguments[name]
        declared = torch_ops.schema(self.op).arguments
        return next((argument.default_value for argument in declared if argument.name == name), None)

    def __repr__(self) -> str:
        return f"{self.name}{list(self.shape)}"


def leaf(example: Tensor) -> Term:
    return Term(example, requires_grad=example.requires_grad)


def detached(term: Term) -> Term:
    return Term(term.example, torch.ops.aten.detach.default, {"self": term}) if term.requires_grad else term


def flat(arguments: Arguments) -> Iterator[Any]:
    for value in arguments.values():
        yield from value if type(value) is tuple else (value,)


def mapped(arguments: Arguments, function: Callable[[Any], Any]) -> Arguments:
    return {
        name: tuple(map(function, value)) if type(value) is tuple else function(value)
        for name, value in arguments.items()
    }


def ancestry(terms: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> list[Term]:
    """`terms` and all that they are made from, operands first. What `stop` picks is not looked into."""
    found = reached(terms, lambda term: () if stop(term) else term.operands)
    return sorted(found, key=lambda term: term.number)


def gradient_path(terms: Iterable[Term]) -> frozenset[Term]:
    """Return the terms that the gradients of `terms` pass through."""
    return frozenset(term for term in ancestry(terms, lambda t: not t.requires_grad) if term.requires_grad)
