"""Putting a limiter between a module and its callers.

The module gets a subclass of its class with the same name, as a marked one does. Both `__call__` and
`forward` are covered: `module.compile()` replaces what is between them, and PEFT calls `forward` itself.
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from fxstruct._compat import torch_callers, torch_checkpoint, torch_dynamo
from fxstruct._eager.compiled_blocks import compiled, is_compiled_outside
from fxstruct._eager.limiter import Limiter
from fxstruct._structure.class_swap import new_swapped, restore_class, swap_class, wrapping

_LIMITER = "_fxstruct_limiter"
_UNLIMITED_FORWARD = "_fxstruct_unlimited_forward"


def limiter_of(module: nn.Module) -> Limiter | None:
    found: Limiter | None = vars(module).get(_LIMITER)
    return found


def install(module: nn.Module, limiter: Limiter) -> None:
    remove(module)
    vars(module)[_LIMITER] = limiter
    swap_class(module, _limited_members)
    if "forward" in vars(module):  # another library has replaced it
        vars(module)["forward"] = _limited_forward(module, module.forward)


def remove(module: nn.Module) -> None:
    """Take the limiter off. A class that another library has subclassed since stays, and has no effect."""
    restore_class(module, _limited_members)
    own = vars(module)
    own.pop(_LIMITER, None)
    forward = own.get("forward")
    if isinstance(forward, functools.partial) and forward.func is _call_unbound:
        own["forward"] = forward.args[1]
    elif inspect.ismethod(forward) and getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__:
        own["forward"] = types.MethodType(cast(Any, forward).__wrapped__, module)


def _run(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` under the limiter. Dynamo skips this frame, and may still compile `function`."""
    with contextlib.ExitStack() as stack:
        function, follow = _enter(stack, module, function, (args, kwargs), torch_callers.dynamo_is_watching())
        try:
            output = function(*args, **kwargs)
            follow(output)
        except BaseException as error:
            _leave(stack, error)
            raise
        _leave(stack, None)
        return output


@torch_dynamo.never_compiled
def _enter(
    stack: contextlib.ExitStack, module: nn.Module, function: Any, arguments: Any, is_compiled: bool
) -> Any:
    """Begin a call. Returns what to call in place of `function`, and what to hand its output to."""
    limiter = vars(module)[_LIMITER]
    limiter.thread.is_inside = True
    stack.callback(setattr, limiter.thread, "is_inside", False)
    blocks, backend = limiter.options.blocks, limiter.options.backend
    is_compiled = is_compiled or is_compiled_outside(module, blocks)
    if backend is not None and not (blocks or is_compiled):
        function, is_compiled = compiled(function, type(module), backend), True
    follow = stack.enter_context(limiter.calling(module, arguments, is_compiled))
    return function, torch_dynamo.never_compiled(follow)


@torch_dynamo.never_compiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(type(error) if error else None, error, None)


_run_outside_the_graph = torch.compiler.disable(
    _run, recursive=False, reason="fxstruct.limit runs around the model. Compile the limited model itself."
)


def _call(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function`, under the limiter unless that is off or already active on this thread."""
    limiter = getattr(module, _LIMITER)
    if limiter is None or not torch.is_grad_enabled() or getattr(limiter.thread, "is_inside", False):
        return function(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        return _run(module, function, args, kwargs)
    if torch_checkpoint.is_exporting():
        return function(*args, **kwargs)
    return _run_outside_the_graph(module, function, args, kwargs)


def _call_unbound(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call(module, function, args, kwargs)


def _limited_method(owner: object, name: str) -> Callable[..., Any]:
    """Limit the function `owner.name`. It is looked up for each call, since kernel libraries patch it."""

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, getattr(owner, name), (self, *args), kwargs)

    wrapping(method, getattr(owner, name), updated=("__dict__",))
    setattr(method, _UNLIMITED_FORWARD, method)
    return method


def _limited_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Limit a `forward` that another library has set on the instance."""
    if inspect.ismethod(forward) and forward.__self__ is module:
        is_limited = getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__
        return forward if is_limited else types.MethodType(_limited_method(forward, "__func__"), module)
    return functools.update_wrapper(functools.partial(_call_unbound, module, forward), forward, updated=())


def _limited_members(cls: Any) -> dict[str, Any]:
    """What a limited module's class overrides. Pickles name this function."""

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, cls.__call__, (self, *args), kwargs)

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and callable(value) and limiter_of(self):
            value = _limited_forward(self, value)
        cls.__setattr__(self, name, value)

    helpers = _call, _run, _call_unbound, torch_callers.dynamo_is_watching
    torch_dynamo.hide_from_dynamo(__call__, *helpers, recursive=False)
    members = {"__call__": __call__, "__setattr__": __setattr__, "forward": _limited_method(cls, "forward")}
    if callable(getattr(cls, "training_step", None)):  # Lightning need not call `forward`
        limited = _limited_method(cls, "training_step")

        @functools.wraps(cls.training_step)
        def training_step(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_one_forward = getattr(self, "automatic_optimization", True)  # or else it runs whole steps
            return (limited if is_one_forward else cls.training_step)(self, *args, **kwargs)

        members["training_step"] = training_step
    return {**members, _LIMITER: None}


def _new_limited(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> Any:
    """Released pickles name this function."""
    return new_swapped(_limited_members, make, args)
