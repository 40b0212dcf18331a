"""Whose budget a call draws on, when the backend was asked for by name.

`torch.compile` then passes options and no object, and Dynamo gives models of one class the same compiled
graph. So the model is found at each call: it is the outermost module or compiled function that is running.
"""

import threading
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._budget import Parsed
from fxstruct._compat.torch_callers import outermost_caller
from fxstruct._compile.ledger import Ledger
from fxstruct._step.eager_code import reachable

_ledgers = WeakIdKeyDictionary()  # for each owner, a ledger for each budget
_thread = threading.local()


def ledger_for(budget: Parsed, args: Sequence[object]) -> Ledger:
    """The ledger of the model that is running, or of the model whose results are being carried on with."""
    key = repr(budget)  # 1 and 1.0 are different budgets
    own: dict[str, Ledger] = _ledgers.setdefault(outermost_caller() or threading.current_thread(), {})
    ledger = own.get(key) or own.setdefault(key, Ledger(budget))
    latest: weakref.WeakValueDictionary[str, Ledger] = vars(_thread).setdefault(
        "latest", weakref.WeakValueDictionary()
    )
    if (previous := latest.get(key, ledger)) is not ledger and _continues(previous, args):
        return previous
    latest[key] = ledger
    return ledger


def _continues(ledger: Ledger, args: Sequence[object]) -> bool:
    """Whether `args` were computed from a call of the ledger's current step."""
    nodes = {entry.node() for entry in ledger.pending()}
    history = reachable([arg.grad_fn for arg in args if isinstance(arg, Tensor)])
    return bool(nodes) and any(node in nodes for node in history)
