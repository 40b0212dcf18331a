"""Starting chains in eager code: a call that would widen far enough gives a deferred tensor instead."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxstruct._compat import torch_autograd, torch_dynamo, torch_modes, torch_pytree
from fxstruct._deferred.expression import Policy
from fxstruct._deferred.sources import before_write
from fxstruct._deferred.tensor import DeferredTensor, defer
from fxstruct._tiling.function import EagerLauncher

_WRITING_METHODS = frozenset(
    {"__setitem__", *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or"))}
)


@contextlib.contextmanager
def deferring(wide_bytes: int, launcher: EagerLauncher) -> Iterator[Policy]:
    """Defer each widening result of at least `wide_bytes`. `launcher` tiles whatever narrows one."""
    policy = Policy(wide_bytes, launcher, is_active=True)
    try:
        with _Deferring(policy):
            yield policy
    finally:
        policy.is_active = False


class _Deferring(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if self.policy.widths:
            _announce_writes(function, args, kwargs)
        elements = None if DeferredTensor in types else _ELEMENTS.get(function)
        if elements and self._would_be_wide(elements, args) and _may_start():
            result = _defer(function, (args, kwargs), self.policy)
            if result is not NotImplemented:
                return result
        return function(*args, **kwargs)

    def _would_be_wide(self, elements: Callable[..., int], args: Sequence[Any]) -> bool:
        try:
            count = elements(*args)
        except (TypeError, AttributeError, IndexError, ZeroDivisionError):  # the call itself will say why
            return False
        width = count * max((arg.element_size() for arg in args if isinstance(arg, Tensor)), default=8)
        if 0 < width < self.policy.wide_bytes:
            self.policy.declined.add(width)
        return width > 0 and width >= self.policy.wide_bytes


_defer = torch_dynamo.never_compiled(defer)


def _may_start() -> bool:
    """Stock checkpointing would run its function again without this mode, and see other operators."""
    hooks = torch_autograd.top_hooks(True)
    return not (
        (hooks and torch_autograd.is_stock_checkpoint_hook(hooks[0]))
        or torch_modes.is_in_custom_function()
        or torch_modes.is_transforming()
        or torch_modes.is_tracing()
    )


def _announce_writes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    name = getattr(function, "__name__", "")
    in_place = name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__"))
    targets = args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out")
    for target in torch_pytree.tree_leaves(targets) if targets is not None else ():
        if isinstance(target, Tensor):
            before_write(target)


# Upper bounds on the elements of a result, which spare almost every call a rehearsal.


def _linear(rows: Tensor, weight: Tensor, *_: object) -> int:
    widens = weight.shape[0] >= 2 * weight.shape[1]
    return rows.numel() // rows.shape[-1] * weight.shape[0] * widens


def _product(*args: Tensor) -> int:
    left, right = args[-2:]
    batch = _broadcast_elements(left.shape[:-2], right.shape[:-2])
    return batch * left.shape[-2] * right.shape[-1]


def _broadcast_elements(first: Sequence[int], second: Sequence[int]) -> int:
    rank = max(len(first), len(second))
    return math.prod(map(max, *((*[1] * (rank - len(shape)), *shape) for shape in (first, second))))


def _broadcast(first: Tensor, second: object) -> int:
    if not isinstance(second, Tensor) or first.shape == second.shape:
        return 0
    count = _broadcast_elements(first.shape, second.shape)
    return count if count >= 2 * max(first.numel(), second.numel()) else 0


def _einsum(equation: str, *operands: Any) -> int:
    tensors = operands[0] if len(operands) == 1 else operands
    terms, _, result = equation.replace(" ", "").partition("->")
    if "." in equation or not result:
        return math.prod(tensor.numel() for tensor in tensors)
    sizes = {
        k: n
        for term, t in zip(terms.split(","), tensors, strict=False)
        for k, n in zip(term, t.shape, strict=False)
    }
    return math.prod(sizes.get(label, 1) for label in result)


def _rows(source: Tensor, index: object) -> int:
    return index.numel() * (source.numel() // source.shape[0]) if isinstance(index, Tensor) else 0


_ELEMENTS: dict[object, Callable[..., int]] = {
    F.linear: _linear,
    torch.einsum: _einsum,
    Tensor.__getitem__: _rows,
    F.embedding: lambda index, weight, *_: _rows(weight, index),
    **dict.fromkeys(
        (torch.index_select, Tensor.index_select), lambda t, d, i: i.numel() * t.numel() // t.shape[d]
    ),
    **{
        getattr(owner, name): _product
        for owner in (torch, Tensor)
        for name in ("matmul", "mm", "bmm", "addmm")
    },
    **{getattr(owner, name): _broadcast for owner in (torch, Tensor) for name in ("add", "sub", "mul")},
    Tensor.__matmul__: _product,
}
