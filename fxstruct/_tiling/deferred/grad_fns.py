"""A deferred tensor's place in autograd's graph.

C++ reads a grad_fn without asking the tensor, so a wrapper has one that is right. Results that are computed
in tiles go around it, and are noted here, since the tensor's own gradient then lacks their part.
"""

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from fxstruct._compat import patches, torch_autograd
from fxstruct._errors import Error
from fxstruct._tiling.deferred.expression import LazyExpression, evaluate
from fxstruct._tiling.terms import Term


class _Defer(torch.autograd.Function):
    """Gives a wrapper a grad_fn, which sends its gradient to the sources."""

    @staticmethod
    def forward(ctx: Any, box: list[Tensor], expression: LazyExpression, *inputs: Tensor) -> Tensor:
        ctx.expression = expression
        ctx.set_materialize_grads(False)
        return box[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        expr: LazyExpression = ctx.expression
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():  # aliases, so that a source which is made from another does not count twice
            aliases = {term: source.read()[...] for term, source in expr.sources.items()}
            whole = evaluate([expr.term], aliases.__getitem__, {})[expr.term]
        wanted = {term: alias for term, alias in aliases.items() if alias.requires_grad}
        found = torch.autograd.grad(
            whole, [*wanted.values()], gradient, create_graph=create_graph, allow_unused=True
        )
        return None, None, *map(dict(zip(wanted, found, strict=True)).get, expr.sources)


def attach(wrapper: Tensor, expr: LazyExpression) -> None:
    patches.apply_unobserved(_Defer, [wrapper], expr, *(source.tensor for source in expr.sources.values()))


class Bypass:
    """A gradient that goes around `terms`. It is pending until backward frees it, or it is dropped."""

    def __init__(self, terms: frozenset[Term]) -> None:
        self.terms = terms
        _pending[id(self)] = self

    def __call__(self, gradients: object) -> None:
        if not torch_autograd.backward_keeps_graph():
            _pending.pop(id(self), None)


_pending: "weakref.WeakValueDictionary[int, Bypass]" = weakref.WeakValueDictionary()


def is_bypassed(term: Term) -> bool:
    return any((bypass := reference()) and term in bypass.terms for reference in _pending.valuerefs())


def refuse_to_watch(*_: object) -> NoReturn:
    raise Error(
        "This tensor was deferred, and a result has been computed from it in tiles, so its own gradient "
        "is never whole. Ask for the gradient before the tensor is used, or pass defer=False."
    )


class BypassedNode:
    """The grad_fn of a tensor that a gradient goes around. It takes no hook."""

    register_hook = register_prehook = refuse_to_watch

    def __init__(self, node: object) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __repr__(self) -> str:
        return repr(self._node)
