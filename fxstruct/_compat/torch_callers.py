"""Who is calling a model or a compiled graph, and how. No supported release has a public way to ask."""

import sys
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn

from fxstruct._compat import torch_dynamo


def outermost_caller() -> object | None:
    """The outermost module being called on this thread, or the context of a compiled function around it."""
    files = (torch.nn.modules.module.__file__, torch_dynamo.eval_frame.__file__)
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename in files and code.co_name in ("_wrapped_call_impl", "compile_wrapper"):
            frames.append(frame)
        frame = frame.f_back
    return frames[-1].f_locals.get("self") if frames else None


def dynamo_is_watching() -> bool:
    """Whether Dynamo would compile a function that is called now."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def skip_frames_of(*functions: Callable[..., object]) -> None:
    """Dynamo never starts a graph in these, but still compiles what they call."""
    frames = torch_dynamo.eval_frame
    for function in functions:
        strategy = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_replica(module: nn.Module) -> bool:
    """Whether `DataParallel` made it, for one call on a thread of its own."""
    return hasattr(module, "_is_replica")


def shards_parameters() -> bool:
    """Whether an engine that frees parameters between forward and backward may be at work."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    return bool(states) or "deepspeed" in sys.modules
