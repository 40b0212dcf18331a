"""What the Python stack says about the modules that are running."""

import sys
import traceback

from torch import nn


def outermost_module() -> nn.Module | None:
    """The model that this thread has called. Torch keeps no record of it, on any release."""
    found = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is nn.Module._call_impl.__code__:
            found = frame.f_locals.get("self")
    return found
