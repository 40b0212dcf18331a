"""Who called a compiled graph. No release of torch tells a backend, so the Python stack is read."""

import sys
from types import FrameType

import torch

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
