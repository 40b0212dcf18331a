"""Whose budget a call draws on, when the backend was asked for by name.

`torch.compile` then passes options and no object, and Dynamo gives models of one class the same compiled
graph. So the model is found at each call: it is the outermost module or compiled function that is running.
"""

import copy
import threading
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._compat.torch_callers import outermost_caller
from fxstruct._compile.executor import pending_calls
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.live import reachable
from fxstruct._runtime.step import Runtime

_runtimes = WeakIdKeyDictionary()  # for each owner, a runtime for each budget
_thread = threading.local()


def runtime_for(budget: MemoryBudget, args: Sequence[object]) -> Runtime:
    """The runtime of the model that is running, or of the model whose results are being carried on with."""
    key = repr((budget.budget, budget.total))  # 1 and 1.0 are different budgets
    caller = outermost_caller()  # a compiled module raises if its truth is tested
    own: dict[str, Runtime] = _runtimes.setdefault(
        threading.current_thread() if caller is None else caller, {}
    )
    runtime = own.get(key) or own.setdefault(key, Runtime(copy.copy(budget)))
    latest: weakref.WeakValueDictionary[str, Runtime] = vars(_thread).setdefault(
        "latest", weakref.WeakValueDictionary()
    )
    previous = latest.get(key, runtime)
    if previous is not runtime and not budget.is_unlimited and _continues(previous, args):
        return previous
    latest[key] = runtime
    return runtime


def _continues(runtime: Runtime, args: Sequence[object]) -> bool:
    """Whether `args` were computed from a call of the runtime's current step."""
    nodes = {entry.node() for entry in pending_calls(runtime)}
    history = reachable([arg.grad_fn for arg in args if isinstance(arg, Tensor)])
    return bool(nodes) and any(node in nodes for node in history)
