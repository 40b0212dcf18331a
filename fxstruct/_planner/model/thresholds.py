"""Which results of a step are deferred, which blocks are tiled, and how large their tiles are.

Deferring changes the operators, so other thresholds need another profiling step. The planner's result for
one profile says whether that is likely to pay.
"""

import math
import sys
from collections.abc import Mapping
from typing import NamedTuple

from fxstruct import _config
from fxstruct._planner.model.operator_trace import OperatorTrace
from fxstruct._tiling.deferred.policy import Start, WholeChain

_MAX_RETILINGS = 3  # extra profiling steps that may be spent on trying other thresholds for speed
_BLOCK_SHARE = 0.8  # of the budget: what a whole block and the boundaries may take in a first step
_MOST_SHRINKING = 16  # times smaller than the usual tiles, at which they stop shrinking


class Outlook(NamedTuple):
    """What is known of a step that was profiled with certain thresholds."""

    budget: int
    fits: bool
    peaks_in_loop: bool
    profiled_peak: int
    price: float  # the seconds that its plan pays for each byte that it saves
    untiled_bytes: int  # that the narrowest loops would add if they ran whole


class Thresholds(NamedTuple):
    wide: int  # the bytes from which a result that widens is deferred
    tile: int  # the bytes that one tile may take
    hidden: int  # the bytes of its input from which a whole block is tiled
    block_room: int = 0  # the bytes up to which such a block stays whole, once its graph shows its needs
    changes: int = 0  # made so far for speed alone
    has_undone: bool = False  # a deferral, by its measured cost, so no estimate brings it back
    wasted: Mapping[Start, WholeChain] = {}  # chains that would only be made whole, and so are not started

    @staticmethod
    def first(budget: int) -> "Thresholds":
        """For a step of which nothing is known."""
        budget = max(budget, _config.LEAST_TILING_BUDGET)
        tile = min(int(_config.TILE_SHARE * budget), _config.LARGEST_TILE)
        hidden = max(budget // _config.BLOCK_COPIES, _config.SMALLEST_TILED_BLOCK)
        return Thresholds(int(_config.WIDE_SHARE * budget), tile, hidden, int(_BLOCK_SHARE * budget))

    def untiled(self) -> "Thresholds":
        return self._replace(wide=sys.maxsize, hidden=sys.maxsize, block_room=sys.maxsize)

    def at(self, scale: float) -> "Thresholds":
        """The thresholds that tile the same results and blocks in a step on `scale` times as much data."""
        if not math.isfinite(scale):
            return self
        wide, hidden, room = (int(size * scale) for size in (self.wide, self.hidden, self.block_room))
        return self._replace(wide=wide, hidden=hidden, block_room=room)

    def tightened(self, other: "Thresholds") -> "Thresholds":
        """Also tile whatever `other` does."""
        wide, hidden = min(self.wide, other.wide), min(self.hidden, other.hidden)
        return self._replace(wide=wide, hidden=hidden, block_room=min(self.block_room, other.block_room))

    def tighter(self, trace: OperatorTrace, budget: int, peaks_in_loop: bool) -> "Thresholds":
        """For a step that does not fit: smaller tiles, the next narrower results, and then whole blocks."""
        tile = Thresholds.first(budget).tile
        if trace.deferred and 2 * tile <= self.tile:
            return self._replace(tile=tile)
        if peaks_in_loop and self.tile > tile // _MOST_SHRINKING:
            return self._replace(tile=self.tile // 4)
        if self.wasted:  # the call that needed one whole may not come in every step
            return self._replace(wasted={})
        if width := _next_width(trace, budget):
            return self._replace(wide=width * 9 // 10, tile=min(tile, self.tile))
        if trace.tiled.declined >= _config.SMALLEST_TILED_BLOCK:
            blocks = self._replace(hidden=min(self.hidden, trace.tiled.declined * 9 // 10), block_room=0)
            return self if blocks == self else blocks._replace(tile=tile)  # small tiles were not enough
        return self

    def revised(self, trace: OperatorTrace, outlook: Outlook) -> "Thresholds":
        """Tile more if the step does not fit. If it does, tile more or less where that is likely faster."""
        budget, fits, peaks_in_loop, profiled_peak, price, whole = outlook
        if not fits:
            return self.tighter(trace, budget, peaks_in_loop)
        if self.changes >= _MAX_RETILINGS:
            return self
        changed, tile = self._replace(changes=self.changes + 1), Thresholds.first(budget).tile
        if trace.wasted:
            return changed._replace(wasted={**self.wasted, **trace.wasted})
        if (width := _next_width(trace, budget)) and not self.has_undone:
            again = sum(entry.seconds for entry in trace.entries if entry.nbytes == width)
            if _config.WIDE_COPIES * width * price > again:
                return changed._replace(wide=width * 9 // 10, tile=min(tile, self.tile))
        if 0 < (block := max(trace.tiled.inputs, default=0)) * _config.BLOCK_COPIES < budget:
            return changed._replace(hidden=block * 11 // 10)
        if trace.deferred and profiled_peak + whole <= budget and whole * price < trace.repeated_seconds:
            return changed._replace(wide=min(trace.deferred) * 11 // 10, tile=tile, has_undone=True)
        return self


def _next_width(trace: OperatorTrace, budget: int) -> int:
    """The bytes of the widest results that were not deferred and could gain from it, or 0."""
    # Tiles keep a chain's input and result whole, so only what is wider than those gains.
    hidden = max((trace.sizes[buffer] for boundary in trace.boundaries for buffer in boundary), default=0)
    least = max(2 * hidden, _config.NARROWEST_SHARE * max(budget, _config.LEAST_TILING_BUDGET))
    sizes = {entry.nbytes for entry in trace.entries}
    return max((width for width in trace.declined & sizes if width >= least), default=0)
