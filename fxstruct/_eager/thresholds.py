"""Which results of an eager step are deferred, which blocks are tiled, and how large their tiles start.

Deferring changes the operators, so other thresholds need another profiling step. The planner's result for
one profile says whether that is likely to pay.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from fxstruct import _config
from fxstruct._deferred.policy import Start, WholeChain
from fxstruct._eager.operator_trace import OperatorTrace


class Outlook(NamedTuple):
    """What is known of a step that was profiled with certain thresholds."""

    budget: int
    fits: bool
    profiled_peak: int
    price: float  # the seconds that its plan pays for each byte that it saves
    untiled_bytes: int  # that the narrowest loops would add if they ran whole


class Thresholds(NamedTuple):
    wide: int  # the bytes from which a result that widens is deferred
    tile: int  # the bytes that one tile may take
    hidden: int  # the bytes of its input from which a whole block is tiled
    changes: int = 0  # made so far for speed alone
    has_undone: bool = False  # a deferral, by its measured cost, so no estimate brings it back
    wasted: Mapping[Start, WholeChain] = {}  # chains that would only be made whole, and so are not started

    @staticmethod
    def first(budget: int) -> "Thresholds":
        """For a step of which nothing is known."""
        budget = max(budget, _config.LEAST_TILING_BUDGET)
        tile = min(int(_config.TILE_SHARE * budget), _config.LARGEST_FIRST_TILE)
        hidden = max(budget // _config.BLOCK_COPIES, _config.SMALLEST_TILED_BLOCK)
        return Thresholds(int(_config.WIDE_SHARE * budget), tile, hidden)

    def at(self, scale: float) -> "Thresholds":
        """The thresholds that tile the same results and blocks in a step on `scale` times as much data."""
        if not math.isfinite(scale):
            return self
        return self._replace(wide=int(self.wide * scale), hidden=int(self.hidden * scale))

    def tightened(self, other: "Thresholds") -> "Thresholds":
        """Also tile whatever `other` does."""
        return self._replace(wide=min(self.wide, other.wide), hidden=min(self.hidden, other.hidden))

    def revised(self, trace: OperatorTrace, outlook: Outlook) -> "Thresholds":
        """Defer the next narrower results too, and after those tile whole blocks. Or undo one of these."""
        budget, fits, profiled_peak, price, whole = outlook
        tile = Thresholds.first(budget).tile
        if trace.deferred and not fits and 2 * tile <= self.tile:
            return self._replace(tile=tile)
        if self.wasted and not fits:  # the call that needed one whole may not come in every step
            return self._replace(wasted={})
        may_change = self.changes < _config.MAX_RETILINGS
        if fits and may_change and trace.wasted:
            return self._replace(wasted={**self.wasted, **trace.wasted}, changes=self.changes + 1)
        # Tiles keep a chain's input and result whole, so only what is wider than those gains.
        hidden = max((trace.sizes[buffer] for boundary in trace.boundaries for buffer in boundary), default=0)
        least = max(2 * hidden, _config.NARROWEST_SHARE * max(budget, _config.LEAST_TILING_BUDGET))
        sizes = {entry.nbytes for entry in trace.entries}
        if width := max((width for width in trace.declined & sizes if width >= least), default=0):
            again = sum(entry.seconds for entry in trace.entries if entry.nbytes == width)
            may_pay = not self.has_undone and _config.WIDE_COPIES * width * price > again
            if not fits or (may_change and may_pay):
                changes = self.changes + (1 if fits else 0)
                return self._replace(wide=width * 9 // 10, tile=min(tile, self.tile), changes=changes)
        if not fits and trace.tiled.declined >= _config.SMALLEST_TILED_BLOCK:
            return self._replace(hidden=trace.tiled.declined * 9 // 10)
        if (
            fits
            and may_change
            and 0 < (block := max(trace.tiled.inputs, default=0)) * _config.BLOCK_COPIES < budget
        ):
            return self._replace(hidden=block * 11 // 10, changes=self.changes + 1)
        if fits and may_change and (width := min(trace.deferred, default=0)):
            again = sum(entry.seconds for entry in trace.entries if entry.loop and entry.loop.recomputes)
            if profiled_peak + whole <= budget and whole * price < again:
                return self._replace(
                    wide=width * 11 // 10, tile=tile, changes=self.changes + 1, has_undone=True
                )
        return self
