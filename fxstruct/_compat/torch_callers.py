"""Who is calling a model or a compiled graph, and how. No supported release has a public way to ask."""

import sys
import traceback
from types import FrameType

import torch
from torch import nn

from fxstruct._compat import torch_dynamo

# Packages that look at a tensor's grad_fn and hang nothing on it.
GRAD_FN_READERS = (
    "deepspeed.runtime.utils",
    "torch.distributed.",
    "torch.nn.parallel.",
    "torch._dynamo.",
    "torch._subclasses.",
    "fxstruct.",
)
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__


def enters_compiled_code(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals is vars(torch_dynamo.eval_frame)


def outermost_caller(*, or_compiled: bool = True) -> object | None:
    """The outermost module being called on this thread, or the context of a compiled function around it."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code is _MODULE_CALL or (or_compiled and enters_compiled_code(frame)):
            found = frame
    return found and found.f_locals.get("self")


def dynamo_is_watching() -> bool:
    """Whether Dynamo would compile a function that is called now."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def compiled_attribute(module: nn.Module) -> str | None:
    """The attribute through which a call of `module` enters `torch.compile`, if there is one."""
    if module._compiled_call_impl is not None:
        return "_compiled_call_impl"
    return "forward" if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable") else None


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it, for one call on a thread of its own."""
    return hasattr(module, "_is_replica")


def calling_module() -> str:
    """The module whose code made the torch call that is being overridden."""
    between = ("fxstruct._tiling.deferred", __name__, "torch._dynamo.eval_frame", "torch.overrides")
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name: str = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name != "__torch_function__" and not name.startswith(between):
            return name
    return ""
