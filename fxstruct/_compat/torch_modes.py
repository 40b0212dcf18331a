"""The thread's dispatch and function modes."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # its documented home

from fxstruct._compat import torch_autograd
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "eager regions",
    no_python_dispatch="torch._C:_DisableTorchDispatch",
    below_autograd="torch._C:_AutoDispatchBelowADInplaceOrView",
    with_dispatch_keys="torch._C:_ForceDispatchKeyGuard",
    included_keys="torch._C:_dispatch_tls_local_include_set",
    excluded_keys="torch._C:_dispatch_tls_local_exclude_set",
    mode_count="torch._C:_len_torch_dispatch_stack",
    no_functorch="torch._C:_DisableFuncTorch",
    no_autocast="torch._C:_DisableAutocast",
    functorch_is_active="torch._C:_are_functorch_transforms_active",
    dispatch_modes="torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    push_dispatch_mode="torch.utils._python_dispatch:_push_mode",
    pop_dispatch_mode="torch.utils._python_dispatch:_pop_mode",
    function_modes="torch.overrides:_get_current_function_mode_stack",
    push_function_mode="torch._C:_push_on_torch_function_stack",
    pop_function_mode="torch._C:_pop_torch_function_stack",
    no_modes="torch.utils._python_dispatch:_disable_current_modes",
)
_this = sys.modules[__name__]


def dispatch_keys() -> tuple[Any, Any]:
    """The thread's included and excluded keys, for `with_dispatch_keys`."""
    return _this.included_keys(), _this.excluded_keys()


def is_tracing() -> bool:
    """Whether one of torch's own dispatch modes is active: fake, proxy or functional."""
    return any(mode.is_infra_mode() for mode in _this.dispatch_modes())


class QuietMode(TorchDispatchMode):
    """A mode that neither stops compiled code from running nor is compiled itself."""

    supports_higher_order_operators = True

    def __init__(self) -> None:  # pushed by hand, so the base's process-wide flags stay as they are
        pass

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the base would wrap every call; `hide_from_dynamo` does the same for free


def restack(modes: list[Any]) -> None:
    """Replace the thread's stack of dispatch modes. The first is the last to see each operator."""
    for _ in range(_this.mode_count()):
        _this.pop_dispatch_mode()
    for mode in modes:
        _this.push_dispatch_mode(mode)


def restack_function_modes(modes: list[Any]) -> None:
    for _ in _this.function_modes():
        _this.pop_function_mode()
    for mode in modes:
        _this.push_function_mode(mode)


@contextlib.contextmanager
def only_function_modes(modes: list[Any]) -> Iterator[None]:
    before = _this.function_modes()
    try:
        restack_function_modes(modes)
        yield
    finally:
        restack_function_modes(before)


def is_in_custom_function() -> bool:
    """Only the forward of a custom Function, and inference mode, turn forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transforming() -> bool:
    """Whether vmap, `torch.func.grad` or forward-mode differentiation is under way."""
    return bool(_this.functorch_is_active()) or torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Within a kernel, have autograd see operators again."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def recording_gradients() -> torch.inference_mode:
    """Leaving inference mode also turns gradients on, and does both in one step."""
    return torch.inference_mode(False)


# A guard of torch's that ends late brings these back as they were when it began.
_GUARDED_KEYS = (
    "Python PythonTLSSnapshot ADInplaceOrView AutogradFunctionality AutogradOther AutogradNestedTensor"
)


class RestoredOnInterrupt:
    """Puts the thread's modes and hooks back after a Ctrl-C, which can land inside any cleanup.

    On the normal path it has nothing to do, so an interrupt inside it does no harm.
    """

    def __enter__(self) -> None:
        self._modes = _this.dispatch_modes(), _this.function_modes()
        self._hooks, self._has_grad = torch_autograd.top_hooks(True), torch.is_grad_enabled()
        self._keys = dispatch_keys()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: Any) -> None:
        if kind is None or issubclass(kind, Exception):
            return
        # Contexts that were left half way end now, and not whenever the exception is dropped.
        for frame, _ in reversed(list(traceback.walk_tb(trace))):
            if frame.f_globals.get("__name__", "").partition(".")[0] in ("contextlib", "fxstruct", "torch"):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        restack(self._modes[0])
        restack_function_modes(self._modes[1])
        while torch_autograd.top_hooks(True) not in (None, self._hooks):
            torch_autograd.pop_hooks()
        torch.set_grad_enabled(self._has_grad)
        for key in (getattr(torch._C.DispatchKey, name) for name in _GUARDED_KEYS.split()):
            torch._C._dispatch_tls_set_dispatch_key_included(key, self._keys[0].has(key))
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, self._keys[1].has(key))
