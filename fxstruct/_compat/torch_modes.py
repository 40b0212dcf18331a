"""The thread's dispatch and function modes."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # its documented home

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


def dispatch_keys() -> tuple[object, object]:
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
