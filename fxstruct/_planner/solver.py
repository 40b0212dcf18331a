"""The search for a compiled graph: the cheapest schedule under a limit on the true peak.

The search starts from keeping everything and from checkpointing each kind of block, evicts until the
schedule fits, and then restores whatever there is room for.
"""

from collections.abc import Iterator

from fxstruct._config import MAX_FORWARD_REPEATS, MAX_PASSES, POLISH_DEPTHS, POLISH_WORK, STALE_PASSES
from fxstruct._planner.checkpoints import checkpointed, narrow_cuts
from fxstruct._planner.graph import Lifetimes, Schedule, StepGraph
from fxstruct._planner.moves import evict, restore


def regions_only(graph: StepGraph) -> Schedule:
    """Recompute the marked regions, and nothing else."""
    return checkpointed(graph, graph.segmentations[0] if graph.segmentations else [None] * graph.boundary)


def cheapest(graph: StepGraph, limit: int) -> Schedule:
    """The cheapest schedule found that fits `limit`. If none does, the one with the lowest peak."""
    starts = list(_starts(graph))
    if starts[0].peak <= limit and not graph.must_recompute:
        return starts[0].schedule
    shrunk = [_shrink(graph, start, limit) for start in starts]
    fitting = [lives for lives in shrunk if lives.peak <= limit]
    if not fitting:
        floor = _lowest(graph, starts)
        return (floor if floor.peak > limit else _relax(graph, floor, limit)).schedule
    relaxed = (_relax(graph, lives, limit) for lives in fitting)
    best = min(relaxed, key=lambda lives: graph.extra_cost(lives.schedule))
    for depth in POLISH_DEPTHS[: POLISH_WORK // len(graph.ops)]:
        # Evicting too much and restoring again trades a poor early choice for a better one.
        trial = _relax(graph, _shrink(graph, best, int(limit * depth)), limit)
        if trial.peak <= limit and graph.extra_cost(trial.schedule) < graph.extra_cost(best.schedule):
            best = trial
    return best.schedule


def lowest(graph: StepGraph) -> Schedule:
    """The schedule with the lowest peak found, with no repeat that this peak does not call for."""
    return _lowest(graph, list(_starts(graph))).schedule


def _lowest(graph: StepGraph, starts: list[Lifetimes]) -> Lifetimes:
    best = min((_shrink(graph, start, 0) for start in starts), key=lambda lives: lives.peak)
    for _ in range(min(3, POLISH_WORK // len(graph.ops))):
        best = _relax(graph, best, best.peak)
        if (trial := _shrink(graph, best, 0)).peak >= best.peak:
            return best
        best = trial
    return _relax(graph, best, best.peak)


def _starts(graph: StepGraph) -> Iterator[Lifetimes]:
    blocks = [*graph.segmentations[1:], narrow_cuts(graph)]
    seen = []
    for schedule in (regions_only(graph), *(checkpointed(graph, labels) for labels in blocks)):
        if schedule not in seen:
            seen.append(schedule)
            yield Lifetimes(graph, schedule)


def _shrink(graph: StepGraph, lives: Lifetimes, limit: int) -> Lifetimes:
    """Evict until the peak is within `limit`. Returns the lowest peak met on the way."""
    allowance = MAX_FORWARD_REPEATS * sum(op.cost for op in graph.ops[: graph.boundary])
    best, stale = lives, 0
    for _ in range(MAX_PASSES):
        if best.peak <= limit or stale > STALE_PASSES or (schedule := evict(graph, lives, limit)) is None:
            break
        repeats = len(schedule) - len(graph.ops)
        if graph.extra_cost(schedule) > allowance or repeats > MAX_FORWARD_REPEATS * graph.boundary:
            break
        lives = Lifetimes(graph, schedule)
        best, stale = (lives, 0) if lives.peak < best.peak else (best, stale + 1)
    return best


def _relax(graph: StepGraph, lives: Lifetimes, limit: int) -> Lifetimes:
    """Restore until nothing more fits."""
    margin = 0
    for _ in range(MAX_PASSES):
        if (schedule := restore(graph, lives, limit - margin)) is None:
            break
        trial = Lifetimes(graph, schedule)
        if trial.peak <= max(limit, lives.peak):
            lives = trial
        else:  # a longer life has cost a step its chance to work in place
            margin = max(2 * margin, trial.peak - limit)
    return lives
