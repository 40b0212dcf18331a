"""Running a few operators on fake tensors, unseen by whatever is recording or compiling."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_autograd, torch_dynamo, torch_fakes, torch_modes, torch_tensors
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "tiling",
    HigherOrderOperator="torch._ops:HigherOrderOperator",
    python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
)
_this = sys.modules[__name__]

Subclass = TypeVar("Subclass", bound=Tensor)


def symbolic_fake_mode() -> Any:
    return torch_fakes.FakeTensorMode(shape_env=torch_fakes.ShapeEnv(), allow_non_fake_inputs=True)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    hidden = []
    while (hooks := torch_autograd.top_hooks(True)) is not None:
        hidden.append(hooks)
        torch_autograd.pop_hooks()
    try:
        yield
    finally:
        for hooks in reversed(hidden):
            torch_autograd.push_hooks(*hooks)


@contextlib.contextmanager
def rehearsing(fake_mode: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in (without_saved_tensor_hooks, torch_modes.no_modes):
            stack.enter_context(context())
        if fake_mode.shape_env is not None:
            stack.enter_context(torch_dynamo.tracing(None))
            stack.enter_context(_this.python_dispatcher())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(fake_mode)
        yield


def has_hooks(module: nn.Module) -> bool:
    kinds = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(kinds)


def is_in_custom_function() -> bool:
    """Only the forward of a custom Function, and inference mode, turn forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_transforming() -> bool:
    """Whether vmap, `torch.func.grad` or forward-mode differentiation is under way."""
    return bool(torch_modes.functorch_is_active()) or torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def above_autograd() -> Iterator[None]:
    """Within a kernel, have autograd see operators again."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def without_data(cls: type[Subclass], like: Any) -> Subclass:
    """An instance of a wrapper subclass. A kernel that asks for its address raises, and does not get null."""
    tensor: Subclass = torch_tensors.hollow(cls, like.shape, like.stride(), 0, like.dtype, like.fake_device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


codegen_of: Callable[[fx.Graph], Any] = operator.attrgetter("_codegen")
