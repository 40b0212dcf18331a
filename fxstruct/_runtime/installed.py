"""Putting a limiter between a model and its callers.

The module gets a subclass of its class with the same name, as a marked one does. Both `__call__` and
`forward` are covered: `module.compile()` replaces what is between them, and PEFT calls `forward` itself.

A trainer or a method may call the model's parts instead, so the blocks and the modules around them get
a `__call__` too. Single layers keep their class, since other code tests for it. That class's own is wrapped
instead: for a layer that is a block, and once a part has been called, for the others too.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import fx, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._compat import (
    patches,
    torch_callers,
    torch_checkpoint,
    torch_dynamo,
    torch_modes,
    torch_modules,
    torch_tensors,
)
from fxstruct._context import context
from fxstruct._runtime import monitor
from fxstruct._runtime.blocks import compiled
from fxstruct._runtime.forward_only import signature_of
from fxstruct._runtime.limiter import Limiter
from fxstruct._structure.class_swap import restore_class, swap_class, wrapping
from fxstruct._tape.writes import watch_optimizers

_LIMITER = "_fxstruct_limiter"
_PATH = "_fxstruct_path"
_UNLIMITED_FORWARD = "_fxstruct_unlimited_forward"
_layers = WeakIdKeyDictionary()  # the limiter of each, its path, and what keeps its class overridden


def limiter_of(module: nn.Module) -> Limiter | None:
    found: Limiter | None = vars(module).get(_LIMITER)
    return found


def install(module: nn.Module, limiter: Limiter) -> None:
    remove(module)
    watch_optimizers()  # now, since the first call may come inside an optimizer's closure
    vars(module)[_LIMITER] = limiter
    swap_class(module, _limited_members)
    if "forward" in vars(module):  # another library has replaced it
        vars(module)["forward"] = _limited_forward(module, module.forward)
    _install_on_parts(module, limiter)


def _install_on_parts(model: nn.Module, limiter: Limiter) -> None:
    limiter.model = weakref.ref(model)
    for path, part in _parts(model, "", frozenset(limiter.blocks)):
        if limiter_of(part) is not None or not _can_be_swapped(part):
            continue
        if torch_modules.children_table(part):
            vars(part).update({_LIMITER: limiter, _PATH: path})
            swap_class(part, _part_members)
        elif limiter.covers_layers or path in limiter.blocks:
            cls: Any = type(part)
            _layers[part] = limiter, path, patches.PatchHolder(patches.overriding(cls, "__call__", _layer))


def _place_of(module: nn.Module) -> tuple[Limiter, str]:
    own = vars(module)
    return (own[_LIMITER], own.get(_PATH, "")) if _LIMITER in own else _layers[module][:2]


def _layer(cls: type, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or context.step is not None or args[0] not in _layers:
        return call(*args, **kwargs)
    return _call(args[0], _layers[args[0]][0], call, args, kwargs)


def _parts(module: nn.Module, prefix: str, blocks: frozenset[str]) -> Iterator[tuple[str, nn.Module]]:
    """The modules with weights, down to the blocks."""
    for name, child in module.named_children():
        if next(child.parameters(), None) is not None:
            yield prefix + name, child
            if prefix + name not in blocks:
                yield from _parts(child, f"{prefix}{name}.", blocks)


def _can_be_swapped(part: nn.Module) -> bool:
    """Not if it is never called, or if torch manages its class."""
    return not (
        type(part).forward is nn.Module.forward
        or isinstance(part, (torch.jit.ScriptModule, fx.GraphModule, nn.modules.lazy.LazyModuleMixin))
        or parametrize.is_parametrized(part)
    )


def remove(module: nn.Module) -> None:
    """Take the limiter off. A class that another library has subclassed since stays, and has no effect."""
    restore_class(module, _limited_members)
    restore_class(module, _part_members)
    own = vars(module)
    own.pop(_LIMITER, None)
    own.pop(_PATH, None)
    _layers.pop(module, None)
    forward = own.get("forward")
    if isinstance(forward, functools.partial) and forward.func is _call_unbound:
        own["forward"] = forward.args[1]
    elif inspect.ismethod(forward) and getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__:
        own["forward"] = types.MethodType(cast(Any, forward).__wrapped__, module)


def _run(module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` under the limiter. Dynamo skips this frame, and may still compile `function`."""
    with torch_modes.RestoredOnInterrupt(), contextlib.ExitStack() as stack:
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
    limiter, path = _place_of(module)
    stack.callback(setattr, limiter.thread, "is_inside", False)
    limiter.thread.is_inside = True
    if path and not limiter.covers_layers and (model := limiter.model()) is not None:
        limiter.covers_layers = True
        _install_on_parts(model, limiter)
    call = limiter.call_of(module, path, arguments, is_compiled)
    if call.backend is not None and torch.is_grad_enabled() and not (limiter.blocks or call.is_traced):
        function, call.is_traced = compiled(function, type(module), call.backend), True
    follow = stack.enter_context(limiter.calling(call, torch.is_grad_enabled()))
    return function, torch_dynamo.never_compiled(follow)


@torch_dynamo.never_compiled
def _leave(stack: contextlib.ExitStack, error: BaseException | None) -> None:
    stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)


_run_outside_the_graph = torch.compiler.disable(
    _run, recursive=False, reason="fxstruct.limit runs around the model. Compile the limited model itself."
)


def _call(
    module: nn.Module, limiter: Limiter | None, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, under the limiter unless that is off or already active on this thread."""
    if limiter is None or getattr(limiter.thread, "is_inside", False):
        return function(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        if torch_checkpoint.is_exporting() or not torch.is_grad_enabled():  # inference keeps its one graph
            return function(*args, **kwargs)
        return _run_outside_the_graph(module, function, args, kwargs)
    if torch.is_grad_enabled() or not _is_small(module, limiter, args, kwargs):
        return _run(module, function, args, kwargs)
    monitor.drop_stale_steps()
    try:
        limiter.thread.is_inside = True
        return function(*args, **kwargs)
    finally:
        limiter.thread.is_inside = False


def _is_small(module: nn.Module, limiter: Limiter, args: Any, kwargs: Any) -> bool:
    with torch_tensors.no_torch_function():
        return limiter.forward_calls.is_small(signature_of(_place_of(module)[1], args, kwargs))


def _call_unbound(module: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _call(module, getattr(module, _LIMITER), function, args, kwargs)


def _limited_method(owner: object, name: str) -> Callable[..., Any]:
    """Limit the function `owner.name`. It is looked up for each call, since kernel libraries patch it."""

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, getattr(self, _LIMITER), getattr(owner, name), (self, *args), kwargs)

    wrapping(method, getattr(owner, name), updated=("__dict__",))
    setattr(method, _UNLIMITED_FORWARD, method)
    return method


def _limited_forward(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Limit a `forward` that another library has set on the instance."""
    if inspect.ismethod(forward) and forward.__self__ is module:
        is_limited = getattr(forward, _UNLIMITED_FORWARD, None) is forward.__func__
        return forward if is_limited else types.MethodType(_limited_method(forward, "__func__"), module)
    return functools.update_wrapper(functools.partial(_call_unbound, module, forward), forward, updated=())


def _part_members(cls: Any) -> dict[str, Any]:
    """What the class of a limited model's part overrides. Pickles name this function."""

    def __call__(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        limiter = getattr(self, _LIMITER)
        if limiter is None or getattr(limiter.thread, "is_inside", False):  # the usual case, for a part
            return cls.__call__(self, *args, **kwargs)
        return _call(self, limiter, cls.__call__, (self, *args), kwargs)

    helpers = _call, _run, _call_unbound, _layer, torch_callers.dynamo_is_watching
    torch_dynamo.hide_from_dynamo(__call__, *helpers, recursive=False)
    guard = torch_modes.RestoredOnInterrupt
    torch_dynamo.hide_from_dynamo(_is_small, guard.__enter__, guard.__exit__)
    return {"__call__": __call__, _LIMITER: None}


def _limited_members(cls: Any) -> dict[str, Any]:
    """What a limited module's class overrides. Pickles name this function."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        cls.__setstate__(self, state)
        if (limiter := limiter_of(self)) and limiter.model() is None:
            _install_on_parts(self, limiter)

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and callable(value) and limiter_of(self):
            value = _limited_forward(self, value)
        cls.__setattr__(self, name, value)

    members = _part_members(cls) | {"__setstate__": __setstate__, "__setattr__": __setattr__}
    members["forward"] = _limited_method(cls, "forward")
    if callable(getattr(cls, "training_step", None)):  # Lightning need not call `forward`
        limited = _limited_method(cls, "training_step")

        @functools.wraps(cls.training_step)
        def training_step(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_one_forward = getattr(self, "automatic_optimization", True)  # or else it runs whole steps
            return (limited if is_one_forward else cls.training_step)(self, *args, **kwargs)

        members["training_step"] = training_step
    return members
