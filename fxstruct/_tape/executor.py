"""What a recording tells whoever plans it, and asks of them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from fxstruct._regions.policy import SavePolicy


class Executor(Protocol):
    """Chooses, as forward runs, the results that are stored. It is shown only ordinary tensors."""

    def ran(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        reads: list[Tensor],
        results: list[Tensor],
        written: list[Tensor],
        repeatable: bool,
    ) -> SavePolicy:
        """After each operator that touches data, and each custom Function that becomes one operation.

        Results that are not `repeatable` are stored whatever the answer.
        """

    def recorded(self) -> None:
        """After each `ran`, once the recording knows the results, so that they can be kept or offloaded."""

    def end_unit(self) -> None:
        """A sharding engine is about to free weights. Store what is alive, since no replay can make it."""

    def make_room(self) -> bool:
        """An operator has run out of memory. Returns whether any was freed, so that it may run again."""

    def saved(self, tensor: Tensor) -> object:
        """Autograd has saved `tensor`. The token that is returned lives as long as that saved tensor."""

    def unpacking(self, token: Any) -> AbstractContextManager[object]:
        """Entered while backward gets the tensor of a token other than None, replay included."""
