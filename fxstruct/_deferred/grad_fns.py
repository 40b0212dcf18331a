"""The autograd Functions that give a deferred tensor its grad_fn.

Custom Functions and C++ read a grad_fn without asking the tensor, so it must always be right.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_tensors
from fxstruct._deferred.expression import LazyExpression
from fxstruct._tiling.propagate import tile_terms


class _Defer(torch.autograd.Function):
    """Makes a wrapper of type `cls`, or takes `target`, and sends its gradient to the sources."""

    @staticmethod
    def forward(
        ctx: Any, cls: type[Tensor], target: Tensor | None, expression: LazyExpression, *inputs: Tensor
    ) -> Tensor:
        ctx.expression = expression
        ctx.set_materialize_grads(False)
        if target is not None:
            ctx.mark_dirty(target)
            return target
        wrapper: Tensor = torch_tensors.without_data(cls, expression.term.example)
        return wrapper

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        expression: LazyExpression = ctx.expression
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        tiled, create_graph = tile_terms([expression.term], ()), torch.is_grad_enabled()
        with torch.enable_grad():  # views, so that a source which is made from another does not count twice
            views = {term: (t := expression.sources[term].read(False)).view_as(t) for term in tiled.inputs}
        wanted = {term: view for term, view in views.items() if view.requires_grad}
        (whole,) = expression.run(tiled, list(views.values()))
        found = torch.autograd.grad(
            whole, [*wanted.values()], gradient, create_graph=create_graph, allow_unused=True
        )
        return None, None, None, *map(dict(zip(wanted, found, strict=True)).get, expression.sources)


class _Follows(torch.autograd.Function):
    """Sends the wrapper's gradient to the whole tensor, which has been written in place."""

    @staticmethod
    def forward(ctx: Any, wrapper: Tensor, whole: Tensor) -> Tensor:
        ctx.mark_dirty(wrapper)
        return wrapper

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class _ValueOf(torch.autograd.Function):
    """Returns the whole tensor's values, and sends their gradient to the wrapper."""

    @staticmethod
    def forward(ctx: Any, wrapper: Tensor, whole: list[Tensor]) -> Tensor:
        return whole[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


attach: Callable[..., Any] = _Defer.apply
follow: Callable[[Tensor, Tensor], Tensor] = _Follows.apply
value_of: Callable[[Tensor, list[Tensor]], Tensor] = _ValueOf.apply
