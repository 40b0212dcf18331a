"""Temporary replacements of attributes that every thread shares."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from fxstruct._compat import torch_autograd, torch_dynamo, torch_modes
from fxstruct._context import context

_ABSENT = object()


class SharedPatch:
    """Replaces `owner.name` while anything holds it. The replacement must suit other threads too.

    One that another library has patched in turn stays under that patch. It may then be called while this is
    off, and from within a later replacement.
    """

    def __init__(self, owner: Callable[[], Any], name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace
        self._lock = threading.RLock()  # a holder may be collected while it is taken
        self._holders: dict[int, list[weakref.ref[object]]] = {}
        self.replacement: Any = None  # while it is on
        self._placed: dict[int, tuple[object, object]] = {}  # by id: each replacement, and what it replaced

    def hold(self, holder: object) -> None:
        """Keep the patch on for as long as `holder` is alive."""
        key = id(holder)
        with self._lock:
            # Python drops an interrupt that lands in a callback, so a second one follows it.
            self._holders[key] = [weakref.ref(holder, lambda _: self._release(key)) for _ in range(2)]
            self._update()

    def _release(self, key: int, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # modules have lost their globals by now
            return
        with self._lock:
            self._holders.pop(key, None)
            self._update()

    def _update(self) -> None:
        owner, name = self._owner(), self._name
        is_wanted = bool(self._holders)
        if is_wanted and self.replacement is not None:
            return
        self.replacement = None
        while (key := id(vars(owner).get(name))) in self._placed:  # nobody else's patch is on top
            if (original := self._placed[key][1]) is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
            self._placed.pop(key, None)
        if is_wanted:
            placed = self._replace(getattr(owner, name)), vars(owner).get(name, _ABSENT)
            if self.replacement is None:  # a collection may have come between
                self.replacement, self._placed[id(placed[0])] = placed[0], placed
                setattr(owner, name, placed[0])


class PatchHolder:
    """Keeps `patches` on until it is dropped."""

    def __init__(self, *patches: SharedPatch) -> None:
        for patch in patches:
            patch.hold(self)


@contextlib.contextmanager
def holding(*patches: SharedPatch, **fields: object) -> Iterator[None]:
    """Keep `patches` on, with these `fields` of the context set for them to read."""
    holder = PatchHolder(*patches)
    try:
        with context.setting(**fields):
            yield
    finally:
        del holder  # a traceback may keep this frame


def shared_holder(patches: Callable[[], Iterable[SharedPatch]]) -> Callable[[], object]:
    """Return a function that gives one holder to all its callers. Its `patches` are made on first use."""
    made, holders = functools.cache(lambda: [*patches()]), weakref.WeakValueDictionary[None, PatchHolder]()
    return lambda: holders.get(None) or holders.setdefault(None, PatchHolder(*made()))


def notifying(
    owner: Callable[[], Any], name: str, notify: Callable[..., None], *, after: bool = False
) -> SharedPatch:
    """A patch that calls `notify` with the arguments of `owner.name`, before it or `after` it."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            is_on = patch.replacement is call
            if is_on and not after:
                notify(*args, *kwargs.values())
            result = original(*args, **kwargs)
            if is_on and after:
                notify(*args, *kwargs.values())
            return result

        return call

    patch = SharedPatch(owner, name, replace)
    return patch


# Called with the patched class, the method that it had, and the arguments, of which the object is the first.
Override = Callable[[type, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def overriding(cls: Any, name: str, override: Override) -> SharedPatch:
    """A patch that sends the calls of one method of `cls` through `override`, for every instance.

    No instance changes, so each keeps its type, and its copies and replicas call their own method.
    """

    def hold_while_compiling() -> None:
        """Dynamo fails if the patch goes before the guards are made, or if a covered one comes back."""
        if patch.replacement is not None:
            patch.hold(torch_dynamo.TracingContext.get())

    torch.compiler.assume_constant_result(hold_while_compiling)

    @functools.cache  # Dynamo guards on the function
    def replacement(own: Callable[..., Any] | None) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                hold_while_compiling()
            return override(cls, own or getattr(super(cls, cls), name), args, kwargs)

        method.__code__ = method.__code__.replace(co_name=name)  # Dynamo counts recompiles by code
        return functools.update_wrapper(method, getattr(cls, name))

    patch = SharedPatch(lambda: cls, name, lambda found: replacement(found if name in vars(cls) else None))
    return patch


# Called with the Function, torch's own `apply` for it, and the arguments.
Interceptor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_observers: list[Callable[[Any, tuple[Any, ...]], None]] = []


def apply_unobserved(cls: Any, *args: Any) -> Any:
    """Call a custom Function that runs no operator, unseen by any interceptor."""
    with context.setting(interceptor=None):
        return super(torch_autograd.FunctionBase, cls).apply(*args)


def _intercepted(_: object) -> object:
    tables = map(vars, torch_autograd.owner_of_apply().__mro__)
    below = next(table["apply"] for table in tables if "apply" in table)  # not yet bound to a class

    def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # through an alias that was made under this patch
            return cls.apply(*args, **kwargs)
        apply = below.__get__(None, cls)
        for observe in _observers:
            observe(cls, (*args, *kwargs.values()))
        interceptor = context.interceptor
        if interceptor is None or torch_modes.functorch_is_active():
            return apply(*args, **kwargs)
        try:
            context.interceptor = None  # a Function is one step, whatever it calls
            return interceptor(cls, apply, args, kwargs)
        finally:
            context.interceptor = interceptor

    torch_dynamo.hide_from_dynamo(_apply)
    return classmethod(_apply)


_APPLY = SharedPatch(torch_autograd.owner_of_apply, "apply", _intercepted)


def _note_aliased_call(ctx: Any) -> None:
    """From torch 2.14 on, `f = MyFunction.apply` goes past `_APPLY`. Such a call makes its `ctx` first."""
    recording = None if torch_modes.functorch_is_active() else context.recording
    if recording and context.interceptor == recording.call_function:
        patch = overriding(torch_autograd.function_of(ctx), "forward", _aliased)
        context.aliased_call = ctx, PatchHolder(patch)


def _aliased(cls: type, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ctx, context.aliased_call = context.aliased_call and context.aliased_call[0], None
    if ctx is None or context.recording is None:
        return forward(*args, **kwargs)
    given = [ctx] if args and args[0] is ctx else []
    run = torch.no_grad()(lambda *args, **kwargs: forward(*given, *args, **kwargs))
    with context.setting(interceptor=None), torch.set_grad_enabled(any(ctx.needs_input_grad)):
        return context.recording.call_function(cls, run, args[len(given) :], kwargs, ctx)


ALIASED_CALLS = notifying(lambda: torch.autograd.function.BackwardCFunction, "__init__", _note_aliased_call)


def observing_functions(observe: Callable[[Any, tuple[Any, ...]], None]) -> SharedPatch:
    """Return a patch under which `observe` sees each custom Function and its arguments first."""
    _observers.append(observe)
    return _APPLY


def intercepting_functions(interceptor: Interceptor | None) -> contextlib.AbstractContextManager[None]:
    """Route this thread's calls of custom autograd Functions through `interceptor`."""
    return holding(_APPLY, interceptor=interceptor)


def around_hook_bans(begin: Callable[[], None], end: Callable[[], None]) -> tuple[SharedPatch, SharedPatch]:
    """torch.func's gradient transforms refuse to start under saved-tensor hooks, on every release.

    `begin` is called just before one forbids hooks, and `end` just after it allows them again.
    """
    return (
        notifying(lambda: torch_autograd.autograd_c, "_saved_tensors_hooks_disable", lambda *_: begin()),
        notifying(lambda: torch_autograd.autograd_c, "_saved_tensors_hooks_enable", end, after=True),
    )
