"""The thread's dispatch and function modes."""

import sys

from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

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
