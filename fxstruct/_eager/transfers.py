"""Which results of an eager step are better fetched from the host than recomputed, and at what cost."""

from collections.abc import Set

import torch

from fxstruct._eager.operator_trace import Entry, OperatorTrace
from fxstruct._ir import cost
from fxstruct._ir.step import OperatorCost
from fxstruct._tape.offload import WORTH_MOVING_BYTES

LINK_BYTES_PER_SECOND = 2e10  # PCIe 4.0 with pinned memory, each way
EXPOSED_SHARE = 0.05  # of a transfer's time, while there is computation to hide it behind


def offload_costs(journal: OperatorTrace, fixed: Set[int], device: torch.device) -> dict[int, OperatorCost]:
    """By entry. The link takes the cuts first, and then what is dearest to recompute, until it is full."""
    if not journal.offloads:
        return {}
    rates = cost.rates_for(device)

    def size(entry: Entry) -> int:
        return sum(journal.sizes[buffer] for buffer in entry.writes)

    def seconds(entry: Entry) -> float:
        moved = size(entry) + sum(journal.sizes[buffer] for buffer in entry.reads)
        return cost.seconds(rates, entry.cost.flops, entry.cost.half, sum(entry.cost.arithmetic), moved)

    def priority(index: int) -> tuple[bool, float]:
        entry = journal.entries[index]
        return not journal.kept.isdisjoint(entry.writes), seconds(entry) / size(entry)

    candidates = [
        index
        for index, entry in enumerate(journal.entries)
        if entry.repeatable and size(entry) >= WORTH_MOVING_BYTES and fixed.isdisjoint(entry.writes)
    ]
    room, costs = sum(map(seconds, journal.entries)), {}
    for index in sorted(candidates, key=priority, reverse=True):
        entry, is_cut = journal.entries[index], priority(index)[0]
        transfer = size(entry) / LINK_BYTES_PER_SECOND
        exposed = transfer * (EXPOSED_SHARE if transfer <= room else 1)
        if is_cut or (exposed < seconds(entry) and not journal.saved.isdisjoint(entry.writes)):
            costs[index] = OperatorCost(input_bytes=(int(exposed * rates.bandwidth),))
            room -= transfer
    return costs
