"""What a recording tells whoever plans it, and asks of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fxstruct._compat import patches, torch_dynamo, torch_entries, torch_modes
from fxstruct._regions.policy import SavePolicy
from fxstruct._tape.operators import facts_of


class OpCall(NamedTuple):
    """One call of an operator, or of a custom Function that is one operation."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: Sequence[Tensor]
    results: Sequence[Tensor]
    written: Sequence[Tensor]
    repeatable: bool  # if not, its results are stored whatever the executor says


class Executor(Protocol):
    """Chooses, as forward runs, the results that are stored. It is shown only ordinary tensors."""

    def will_store(self, op: Any) -> bool:
        """Whether the results of this next call are sure to be stored, so that it needs no record."""

    def ran(self, call: OpCall) -> SavePolicy:
        """After each call that touches data."""

    def recorded(self) -> None:
        """After each `ran`, once the recording knows the results, so that they can be kept or offloaded."""

    def in_region(self) -> AbstractContextManager[object]:
        """Entered around a marked region, whose results are recomputed whatever the budget."""

    def end_unit(self) -> None:
        """A sharding engine is about to free weights. Store what is alive, since no replay can make it."""

    def make_room(self) -> bool:
        """An operator or a replay has run out of memory. Return whether any was freed."""

    def saved(self, tensor: Tensor) -> object:
        """Autograd has saved `tensor`. The token that is returned lives as long as that saved tensor."""

    def unpacking(self, token: Any) -> AbstractContextManager[object]:
        """Entered while backward gets the tensor of a token, replay included."""


def surviving(executor: Executor | None, run: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Make a call with no side effects, and make it again if it ran out of memory and some is freed."""
    try:
        return run(*args, **kwargs)
    except torch.OutOfMemoryError:
        if executor is None or not executor.make_room():
            raise
    return run(*args, **kwargs)  # outside the handler, whose traceback holds the first try's tensors


class Surviving(torch_modes.QuietMode):
    """Does the same for each operator of a backward."""

    def __init__(self, executor: Executor) -> None:
        torch_dynamo.hide_from_dynamo(Surviving.__torch_dispatch__)
        self._executor, self._patch = executor, patches.PatchHolder(torch_entries.CONSTRUCTING_SUBCLASSES)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_pure = not ((facts := facts_of(op)).writes or facts.has_effects)
        return surviving(self._executor if is_pure else None, op, args, kwargs or {})
