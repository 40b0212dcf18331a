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
from fxstruct._eager.limiter import Limiter

_LIMITER = "_fxstruct_limiter"
_UNLIMITED_CLASS = "_fxstruct_unlimited_class"
_UNLIMITED_FORWARD = "_fxstruct_unlimited_forward"


def limiter_of(module: nn.Module) -> Limiter | None:
    found: Limiter | None = vars(module).get(_LIMITER)
    return found


def install(module: nn.Module, limiter: Limiter) -> None:
    remove(module)
    vars(module)[_LIMITER] = limiter
    if not hasattr(type(module), _UNLIMITED_CLASS):
        module.__class__ = _limited_class(type(module))
    if "forward" in vars(module):  # another library has replaced it
        vars(module)["forward"] = _limited_forward(module, module.forward)


def remove(module: nn.Module) -> None:
    """Where another library has subclassed the class since, that stays, and does nothing more."""
    own = vars(module)
    if own.pop(_LIMITER, None) is None:
        return
    forward = own.get("forward")
    if isinstance(forward, functools.partial) and forward.func is _call_unbound:
        own["forward"] = forward.args[1]
    elif inspect.ismethod(forward) and getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__:
        own["forward"] = types.MethodType(cast(Any, forward).__wrapped__, module)
    restore_class(module)


def restore_class(module: nn.Module) -> None:
    if _UNLIMITED_CLASS in vars(type(module)):
        module.__class__ = vars(type(module))[_UNLIMITED_CLASS]


def _run(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Dynamo leaves this frame alone, and compiles `function` if it has been asked to."""
    with contextlib.ExitStack() as stack:
        follow = _enter(stack, module, (args, kwargs), torch_callers.dynamo_is_watching())
        try:
            output = function(*args, **kwargs)
            follow(output)
        except BaseException as error:
            _leave(stack, error)
            raise
        _leave(stack, None)
        return output


@torch_dynamo.never_compiled
def _enter(stack: contextlib.ExitStack, module: nn.Module, arguments: Any, is_compiled: bool) -> Any:
    limiter = vars(module)[_LIMITER]
    limiter.thread.is_inside = True
    stack.callback(setattr, limiter.thread, "is_inside", False)
    is_compiled = is_compiled or any(map(torch_callers.is_compiled, module.modules()))
    return torch_dynamo.never_compiled(stack.enter_context(limiter.calling(module, arguments, is_compiled)))


@torch_dynamo.never_compiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(type(error) if error else None, error, None)


_run_outside_the_graph = torch.compiler.disable(
    _run, recursive=False, reason="fxstruct.limit runs around the model. Compile the limited model itself."
)


def _call(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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


def _limited_method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, function, (self, *args), kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo caches by code object, and limits each
    functools.update_wrapper(method, function)
    setattr(method, _UNLIMITED_FORWARD, method)
    return method


def _limited_training_step(function: Callable[..., Any]) -> Callable[..., Any]:
    limited = _limited_method(function)

    @functools.wraps(function)
    def training_step(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_one_forward = getattr(self, "automatic_optimization", True)  # or else it runs whole steps itself
        return (limited if is_one_forward else function)(self, *args, **kwargs)

    return training_step


def _limited_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.ismethod(forward) and forward.__self__ is module:
        is_limited = getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__
        return forward if is_limited else types.MethodType(_limited_method(forward.__func__), module)
    return functools.update_wrapper(functools.partial(_call_unbound, module, forward), forward, updated=())


def _limited_class(cls: type[nn.Module]) -> type[nn.Module]:
    for known in cls.__subclasses__():
        if vars(known).get(_UNLIMITED_CLASS) is cls:
            return known

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, cls.__call__, (self, *args), kwargs)

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        covers = name == "forward" and callable(value) and limiter_of(self)
        if covers:
            value = _limited_forward(self, value)
        cls.__setattr__(self, name, value)

    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one's name belongs to `cls`.
        make, args, *rest = cast(tuple[Any, ...], cls.__reduce_ex__(self, protocol))
        if args and args[0] is type(self):
            make, args = object.__new__, (cls,)
        return (_new_limited, (make, args), *rest)

    torch_callers.skip_frames_of(__call__, _call, _run, _call_unbound, torch_callers.dynamo_is_watching)
    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__call__": __call__,
        "__setattr__": __setattr__,
        "__reduce_ex__": __reduce_ex__,
        "forward": _limited_method(cls.forward),
        _LIMITER: None,
        _UNLIMITED_CLASS: cls,
    }
    if callable(training_step := getattr(cls, "training_step", None)):  # Lightning need not call `forward`
        namespace["training_step"] = _limited_training_step(training_step)
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(namespace))


def _new_limited(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    """Pickles of limited modules name this function, so it keeps its name and its place."""
    module = make(*args)
    object.__setattr__(module, "__class__", _limited_class(type(module)))
    return module
