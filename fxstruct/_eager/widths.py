"""Which results of an eager step to defer, and how large their tiles are."""

from typing import NamedTuple

from fxstruct._eager.operator_trace import OperatorTrace

MIB = 2**20
WIDE_SHARE = 0.1  # of the budget. Several copies of so wide a result are alive at once, so it is deferred
TIGHT_SHARE = 0.05  # the same for a first step, which may need every byte
TIGHT_FROM = 64 * MIB  # for smaller results, that is not worth a second careful step
COPIES = 5  # of a block's wide result that are alive at once, if it is not deferred
HEAD_SHARE = 0.02  # a head is deferred much sooner, as its tiles take no more time than the whole
TILE_SHARE, LARGEST_TILE = 0.25, 2048 * MIB
LEAST_BUDGET = 8 * MIB  # below it, tiles would be too small to pay
DRIFT = 1.5


class Widths(NamedTuple):
    wide: int
    tile: int

    @staticmethod
    def for_budget(
        budget: int, journal: OperatorTrace | None = None, peak: int = 0, scale: float = 1
    ) -> "Widths":
        """`journal` and `peak` are of a careful step that is `scale` times smaller."""
        budget = max(budget, LEAST_BUDGET)
        tile = min(int(TILE_SHARE * budget), LARGEST_TILE)
        if journal is None:
            return Widths(int(max(TIGHT_SHARE * budget, min(WIDE_SHARE * budget, TIGHT_FROM))), tile)
        wide = WIDE_SHARE * budget
        if (head := _head_bytes(journal) * scale) >= HEAD_SHARE * budget:
            wide = min(wide, head)
        is_deferred = len(journal.deferred) > 2
        block = (min(journal.deferred) if is_deferred else _widest_in_blocks(journal)) * scale
        if peak * scale + COPIES * block * is_deferred >= budget and block >= HEAD_SHARE * budget:
            wide = min(wide, 0.9 * block)
        return Widths(int(wide), tile)

    def would_change(self, journal: OperatorTrace, used: "Widths") -> bool:
        """Whether the step of `journal`, which `used` other widths, would have gone much differently."""
        defers_more = self.wide * DRIFT < used.wide and max(journal.sizes, default=0) >= self.wide
        defers_more |= self.wide <= _widest_in_blocks(journal) < used.wide
        defers_less = any(size * DRIFT < self.wide for size in journal.deferred)
        return defers_more or defers_less or (bool(journal.deferred) and self.tile * DRIFT < used.tile)


def _head_bytes(journal: OperatorTrace) -> int:
    """A little under the width of a result that is far wider than any in a block, or 0 if none is."""
    if len(journal.deferred) in (1, 2):
        return max(journal.deferred) * 9 // 10
    in_blocks = max((entry.nbytes for entry in journal.entries if journal.sections[entry.section]), default=0)
    products = (entry.nbytes for entry in journal.entries if entry.cost.flops)
    widest = max(products, default=0)
    return widest * 9 // 10 if widest > 2 * in_blocks > 0 else 0


def _widest_in_blocks(journal: OperatorTrace) -> int:
    """The widest product in a block, if it is wider than others there, as an MLP's is."""
    sizes = {e.nbytes for e in journal.entries if e.cost.flops and journal.sections[e.section]}
    return max(sizes) if sizes and max(sizes) >= 2 * min(sizes) else 0
