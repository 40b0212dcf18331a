"""When a size deserves a plan of its own. A plan that fits a size serves the smaller ones too."""

import math
from collections import deque
from collections.abc import Hashable

RECENT_STEPS = 16
USUAL_SHARE = 0.3  # of the recent steps
RUNG = 0.6  # a plan serves well down to this share of its size
ROOM_WORTH_A_PLAN = 1.15  # times the bytes that a plan was made for


def rung_for(scale: float) -> float:
    """The size to plan for, where 1 is the largest that has been seen."""
    return float(RUNG ** math.floor(math.log(min(max(scale, 1e-9), 1), RUNG)))


class Patience:
    """Each further plan waits for twice as many steps that lacked it, so n steps make at most log2(n + 1)."""

    def __init__(self) -> None:
        self._recent: deque[Hashable] = deque(maxlen=RECENT_STEPS)
        self._poorly_served = 0

    def note(self, size: Hashable) -> None:
        self._recent.append(size)

    def is_usual(self, size: Hashable) -> bool:
        return self._recent.count(size) >= max(2, USUAL_SHARE * len(self._recent))

    def calls_for_a_plan(self, size: Hashable, fill: float, plans: int) -> bool:
        """`fill` is `size` as a share of what its best plan was made for, or 0 if it has none."""
        if fill >= (0.97 if self.is_usual(size) else RUNG):
            return False
        self._poorly_served += 1
        if self._poorly_served < 2**plans:
            return False
        self._poorly_served = 0
        return True
