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
from fxstruct._compile.ledger import Ledger
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.live import reachable

_ledgers = WeakIdKeyDictionary()  # for each owner, a ledger for each budget
_thread = threading.local()


def ledger_of_limit(allowance: MemoryBudget) -> Ledger:
    """All the graphs of a limited model draw on its one budget."""
    if allowance.ledger is None:
        allowance.ledger = Ledger(allowance)
    assert isinstance(allowance.ledger, Ledger)
    return allowance.ledger


def ledger_for(allowance: MemoryBudget, args: Sequence[object]) -> Ledger:
    """The ledger of the model that is running, or of the model whose results are being carried on with."""
    key = repr((allowance.budget, allowance.total))  # 1 and 1.0 are different budgets
    caller = outermost_caller()  # a compiled module raises if its truth is tested
    own: dict[str, Ledger] = _ledgers.setdefault(threading.current_thread() if caller is None else caller, {})
    ledger = own.get(key) or own.setdefault(key, Ledger(copy.copy(allowance)))
    latest: weakref.WeakValueDictionary[str, Ledger] = vars(_thread).setdefault(
        "latest", weakref.WeakValueDictionary()
    )
    previous = latest.get(key, ledger)
    if previous is not ledger and not allowance.is_unlimited and _continues(previous, args):
        return previous
    latest[key] = ledger
    return ledger


def _continues(ledger: Ledger, args: Sequence[object]) -> bool:
    """Whether `args` were computed from a call of the ledger's current step."""
    nodes = {entry.node() for entry in ledger.pending()}
    history = reachable([arg.grad_fn for arg in args if isinstance(arg, Tensor)])
    return bool(nodes) and any(node in nodes for node in history)
