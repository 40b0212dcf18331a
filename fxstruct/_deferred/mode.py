"""Starting chains in eager code: a call that would widen far enough gives a deferred tensor instead."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxstruct._compat import torch_autograd, torch_dynamo, torch_modes, torch_pytree
from fxstruct._deferred.expression import Policy
from fxstruct._deferred.sources import before_write
from fxstruct._deferred.starts import ELEMENTS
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


@contextlib.contextmanager
def not_deferring() -> Iterator[None]:
    """Take the mode off the stack, where Dynamo would trace it and guard on it."""
    modes = torch_modes.function_modes()
    try:
        torch_modes.restack_function_modes([mode for mode in modes if not isinstance(mode, _Deferring)])
        yield
    finally:
        torch_modes.restack_function_modes(modes)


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
        elements = None if DeferredTensor in types else ELEMENTS.get(function)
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
