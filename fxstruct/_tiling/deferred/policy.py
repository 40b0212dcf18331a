"""What one call of a model defers, and what became of its chains."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from fxstruct._tiling.function import EagerLauncher

# A kind of call that starts a chain. It is the same in every layer, and at every batch size.
Start = Hashable


class WholeChain(NamedTuple):
    """Why a deferred tensor was computed whole."""

    nbytes: int
    operator: str
    line: str  # the user's

    def __str__(self) -> str:
        return f"A wide result could not be tiled, because {self.operator} at {self.line} needs it whole"


@dataclasses.dataclass(eq=False)
class Policy:
    """What to defer, and how finely to tile it."""

    wide_bytes: int
    launcher: EagerLauncher
    is_active: bool = False  # the forward is still running, and its writes are seen
    skipped: frozenset[Start] = frozenset()  # these start no chain
    follow: Callable[[list[Tensor]], None] | None = None  # is shown what is computed after forward
    widths: list[int] = dataclasses.field(default_factory=list)  # the bytes of each chain that it started
    declined: set[int] = dataclasses.field(default_factory=set)  # the bytes of results that were too small
    made_whole: dict[Start, WholeChain] = dataclasses.field(default_factory=dict)
    useful: set[Start] = dataclasses.field(default_factory=set)  # narrowed in tiles, or returned deferred
    interception: object = dataclasses.field(default_factory=object)  # keeps patches on during forward

    def wasted(self) -> dict[Start, WholeChain]:
        """Return the starts whose chains were made whole, and never saved anything."""
        return {start: chain for start, chain in self.made_whole.items() if start not in self.useful}
