"""Bytes in use over the time of one step."""

from collections.abc import Sequence

import numpy as np

from fxstruct._compat.torch_profiler import Reports
from fxstruct._compat.torch_profiler import now as now


class Trace:
    """Levels count from the start of the step, and moments are readings of `now`."""

    def __init__(
        self,
        *reports: Reports | Sequence[tuple[float, int]],
        without: Sequence[tuple[float, float]] = (),
        is_exact: bool = True,
    ) -> None:
        self.is_exact = is_exact  # if not, it lacks replays, compiled graphs and the scratch inside kernels
        table = np.concatenate([np.zeros((1, 2)), *(np.reshape(rows, (-1, 2)) for rows in reports)])
        for start, end in without:
            table = table[(table[:, 0] < start) | (table[:, 0] > end)]
        table = table[table[:, 0].argsort(kind="stable")]
        self._moments, self._levels = table[:, 0], table[:, 1].astype(np.int64).cumsum()
        self.largest_allocation = int(table[:, 1].max())
        self.peak = int(self._levels.max())
        self.moment_of_peak = float(self._moments[self._levels.argmax()])

    def _index(self, moment: float) -> int:
        return int(self._moments.searchsorted(moment, "right")) - 1

    def level(self, moment: float) -> int:
        return int(self._levels[self._index(moment)])

    def highest(self, start: float, end: float) -> int:
        first = self._index(start)
        return int(self._levels[first : max(first, self._index(end)) + 1].max())

    def scratch(self, start: float, end: float) -> int:
        """The bytes that were taken after `start` and given back by `end`, at their most."""
        levels = self._levels[self._index(start) : self._index(end) + 1]
        rises = np.flatnonzero(np.diff(levels) > 0)
        return int(levels[rises[0] + 1 :].max() - levels[-1]) if rises.size else 0
