"""Temporary replacements of attributes that every thread shares."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fxstruct._compat import torch_autograd, torch_dynamo, torch_modes

_ABSENT = object()


class SharedPatch:
    """Replaces `owner.name` while any thread is inside. The replacement must suit other threads too."""

    def __init__(self, owner: Callable[[], Any], name: str, replace: Callable[[Any], Any]) -> None:
        self._owner, self._name, self._replace = owner, name, replace
        self._lock = threading.Lock()
        self._users = 0
        self._original: Any = _ABSENT

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                owner = self._owner()
                self._original = vars(owner).get(self._name, _ABSENT)
                setattr(owner, self._name, self._replace(getattr(owner, self._name)))
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
            if self._original is _ABSENT:
                delattr(self._owner(), self._name)
            else:
                setattr(self._owner(), self._name, self._original)


def notifying(
    owner: Callable[[], Any], name: str, notify: Callable[..., None], *, after: bool = False
) -> SharedPatch:
    """A patch that calls `notify` with the positional arguments of `owner.name`, before it or `after` it."""

    def replace(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not after:
                notify(*args)
            result = original(*args, **kwargs)
            if after:
                notify(*args)
            return result

        return call

    return SharedPatch(owner, name, replace)


# Called with the Function, torch's own `apply` for it, and the arguments.
Interceptor = Callable[[Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_thread = threading.local()


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    apply = super(torch_autograd.FunctionBase, cls).apply
    interceptor = getattr(_thread, "interceptor", None)
    if interceptor is None or torch_modes.functorch_is_active():
        return apply(*args, **kwargs)
    _thread.interceptor = None  # a Function is one step, whatever it calls
    try:
        return interceptor(cls, apply, args, kwargs)
    finally:
        _thread.interceptor = interceptor


_APPLY = SharedPatch(torch_autograd.owner_of_apply, "apply", lambda _: classmethod(_apply))


@contextlib.contextmanager
def intercepting_functions(interceptor: Interceptor | None) -> Iterator[None]:
    """Route this thread's calls of custom autograd Functions through `interceptor`."""
    torch_dynamo.hide_from_dynamo(_apply)
    outer = getattr(_thread, "interceptor", None)
    try:
        _thread.interceptor = interceptor
        with _APPLY:
            yield
    finally:
        _thread.interceptor = outer


def around_hook_bans(begin: Callable[[], None], end: Callable[[], None]) -> tuple[SharedPatch, SharedPatch]:
    """torch.func's gradient transforms refuse to start under saved-tensor hooks, on every release.

    `begin` is called just before one forbids hooks, and `end` just after it allows them again.
    """
    return (
        notifying(lambda: torch_autograd.autograd_c, "_saved_tensors_hooks_disable", lambda *_: begin()),
        notifying(lambda: torch_autograd.autograd_c, "_saved_tensors_hooks_enable", end, after=True),
    )
