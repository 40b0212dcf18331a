"""What the planner returns, and what it knows of the machine."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from fxstruct._planner.graph import Schedule


class Machine(NamedTuple):
    margin: float = 0.0  # the share of a budget that plans leave free
    link: float = math.inf  # bytes per second, to the host or back
    host_bytes: int = 0  # the most that may be offloaded

    def limit_of(self, budget: int) -> int:
        """The highest peak that fits `budget`."""
        return int(budget * (1 - self.margin))

    def budget_for(self, peak: int) -> int:
        """The lowest budget that `peak` fits."""
        return math.ceil(peak / (1 - self.margin))


@dataclasses.dataclass(frozen=True, slots=True)
class Offload:
    """Start copying a buffer to the host."""

    buffer: int


@dataclasses.dataclass(frozen=True, slots=True)
class Prefetch:
    """Allocate a buffer on the device again, and start copying it back."""

    buffer: int


@dataclasses.dataclass(frozen=True, slots=True)
class Wait:
    """Wait for a buffer's copy. After an `Offload`, this frees its device memory."""

    buffer: int


Transfer = Offload | Prefetch | Wait


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """How to run one step, with its predicted peak and the seconds that recomputing and waiting add."""

    schedule: Schedule
    peak: int
    seconds: float
    transfers: Sequence[tuple[int, Transfer]] = ()  # in order, each before a step of the schedule
    host_bytes: int = 0
    dropped: frozenset[int] = frozenset()  # the buffers that a tape replays and does not store

    def absences(self) -> dict[int, range]:
        """For each offloaded buffer, the steps during which it takes no device memory."""
        freed = {move.buffer: step for step, move in reversed(self.transfers) if isinstance(move, Wait)}
        fetches = ((step, move.buffer) for step, move in self.transfers if isinstance(move, Prefetch))
        return {buffer: range(freed[buffer], step) for step, buffer in fetches}

    def rank(self, limit: int) -> tuple[int, float]:
        """Sorts plans best first: those that fit by their time, and then the others by their peak."""
        return max(self.peak, limit), self.seconds
