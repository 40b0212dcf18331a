"""Starting chains in eager code: a call that would widen far enough gives a deferred tensor instead."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxstruct._compat import sharding, torch_dynamo, torch_modes
from fxstruct._structure import listed_tensors
from fxstruct._tape import writes
from fxstruct._tiling.deferred import sources
from fxstruct._tiling.deferred.engines import DeferringWatcher
from fxstruct._tiling.deferred.policy import Policy, Start
from fxstruct._tiling.deferred.starts import ELEMENTS
from fxstruct._tiling.deferred.tensor import DeferredTensor, defer, end_forward, may_defer
from fxstruct._tiling.function import EagerLauncher

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING_METHODS = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS)})


@contextlib.contextmanager
def deferring(
    wide_bytes: int, launcher: EagerLauncher, skipped: frozenset[Start] = frozenset()
) -> Iterator[Policy]:
    """Defer each widening result of at least `wide_bytes`. `launcher` tiles whatever narrows one."""
    writes.watch_optimizers()
    policy = Policy(wide_bytes, launcher, is_active=True, skipped=skipped)
    try:
        with _Deferring(policy), sharding.watching_units(DeferringWatcher()):
            yield policy
    finally:
        policy.is_active, policy.interception = False, None
        end_forward(policy)


def not_deferring() -> contextlib.AbstractContextManager[None]:
    """Take the mode off the stack, where Dynamo would trace it and guard on it."""
    others = [mode for mode in torch_modes.function_modes() if not isinstance(mode, _Deferring)]
    return torch_modes.only_function_modes(others)


def only_deferring() -> contextlib.AbstractContextManager[None]:
    """Take the other modes off the stack, for a graph that has what they do in it already."""
    own = [mode for mode in torch_modes.function_modes() if isinstance(mode, _Deferring)]
    return torch_modes.only_function_modes(own)


def active_policy() -> Policy | None:
    """What a call would defer now."""
    modes = (mode for mode in reversed(torch_modes.function_modes()) if isinstance(mode, _Deferring))
    return next((mode.policy for mode in modes if may_defer()), None)


class _Deferring(TorchFunctionMode):
    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, policy = kwargs or {}, self.policy
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        if sources.any_live():
            _announce_writes(function, args, kwargs)
        elements = None if DeferredTensor in types else ELEMENTS.get(function)
        width = width_of(elements, args, kwargs) if elements else 0
        if width and (start := _start(function, args)) not in policy.skipped:
            if width < policy.wide_bytes:
                policy.declined.add(width)
            elif may_defer() and not torch_modes.is_in_custom_function():
                result = _defer(function, (args, kwargs), policy, start)
                if result is not NotImplemented:
                    return result
        return function(*args, **kwargs)


_defer = torch_dynamo.never_compiled(defer)


def width_of(elements: Callable[..., int], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Return a bound on the bytes of the result, or 0 if the call does not widen."""
    try:
        count = int(elements(*args, **kwargs))
        sizes = (arg.element_size() for arg in args if isinstance(arg, Tensor))
        return count and count * max(sizes, default=(kwargs.get("dtype") or torch.float32).itemsize)
    except Exception:  # an operand was passed by name, or the call itself will say what is wrong
        return 0


def _start(function: object, args: Sequence[Any]) -> Start:
    """Tell calls apart by their weights' shapes, which stay the same when the batch changes."""
    return function, *(arg.shape if isinstance(arg, torch.nn.Parameter) else None for arg in args)


def _announce_writes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    name = getattr(function, "__name__", "")
    if name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        if name != "requires_grad_" and (name != "__set__" or function.__self__.__name__ == "data"):
            writes.announce(listed_tensors([*args, *kwargs.values()][:1]))
    elif kwargs.get("out") is not None:
        writes.announce(listed_tensors(kwargs["out"]))
    elif kwargs.get("max_norm") is not None:  # a lookup that rescales rows of its weight
        writes.announce(args[1:2])
