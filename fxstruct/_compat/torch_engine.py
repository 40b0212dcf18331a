"""The engine that runs a backward pass."""

import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "budgets",
    autograd_engine="torch.autograd:Variable._execution_engine",
)


def backward_roots(thread: int) -> list[Any]:
    """The nodes that `thread` started the running backward from. The engine itself will not say."""
    frame: Any = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    outputs = frame.f_locals.get("t_outputs", ()) if frame is not None else ()
    return [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]


gradient_layouts: Callable[[Any], Any] = operator.attrgetter("_input_metadata")

sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
