"""Searching for the cheapest schedule under a limit on the true peak.

The search starts from keeping everything and from checkpointing each kind of block, evicts until the
schedule fits, and then restores whatever there is room for. Its effort is counted in passes and not
in seconds, so a problem has the same answer on every run and on every rank.
"""

from collections.abc import Iterator

from fxstruct._search.moves import evict, restore
from fxstruct._search.problem import Lifetimes, Problem, Schedule
from fxstruct._search.segments import checkpointed, narrow_cuts

MAX_FORWARD_REPEATS = 4  # no schedule recomputes more than this many forwards
MAX_PASSES = 150
PATIENCE = 24  # passes of eviction without a new lowest peak
POLISH_WORK = 6000  # operators times rounds: small problems get more rounds
POLISH_DEPTHS = (0.9, 0.97, 0.8, 0.94, 0.7, 0.85, 0.6, 0.5)


def regions_only(problem: Problem) -> Schedule:
    """Recompute the marked regions, and nothing else."""
    return checkpointed(
        problem, problem.segmentations[0] if problem.segmentations else [None] * problem.boundary
    )


def cheapest(problem: Problem, limit: int) -> Schedule:
    """The cheapest schedule found that fits `limit`. If none does, the one with the lowest peak."""
    starts = list(_starts(problem))
    if starts[0].peak <= limit and not problem.must_recompute:
        return starts[0].schedule
    shrunk = [_shrink(problem, start, limit) for start in starts]
    fitting = [lives for lives in shrunk if lives.peak <= limit]
    if not fitting:
        floor = _lowest(problem, starts)
        return (floor if floor.peak > limit else _relax(problem, floor, limit)).schedule
    relaxed = (_relax(problem, lives, limit) for lives in fitting)
    best = min(relaxed, key=lambda lives: problem.extra_cost(lives.schedule))
    for depth in POLISH_DEPTHS[: POLISH_WORK // len(problem.ops)]:
        # Evicting too much and restoring again trades a poor early choice for a better one.
        trial = _relax(problem, _shrink(problem, best, int(limit * depth)), limit)
        if trial.peak <= limit and problem.extra_cost(trial.schedule) < problem.extra_cost(best.schedule):
            best = trial
    return best.schedule


def lowest(problem: Problem) -> Schedule:
    """The schedule with the lowest peak found, with no repeat that this peak does not call for."""
    return _lowest(problem, list(_starts(problem))).schedule


def _lowest(problem: Problem, starts: list[Lifetimes]) -> Lifetimes:
    best = min((_shrink(problem, start, 0) for start in starts), key=lambda lives: lives.peak)
    for _ in range(min(3, POLISH_WORK // len(problem.ops))):
        best = _relax(problem, best, best.peak)
        if (trial := _shrink(problem, best, 0)).peak >= best.peak:
            return best
        best = trial
    return _relax(problem, best, best.peak)


def _starts(problem: Problem) -> Iterator[Lifetimes]:
    blocks = [*problem.segmentations[1:], narrow_cuts(problem)]
    seen = []
    for schedule in (regions_only(problem), *(checkpointed(problem, labels) for labels in blocks)):
        if schedule not in seen:
            seen.append(schedule)
            yield Lifetimes(problem, schedule)


def _shrink(problem: Problem, lives: Lifetimes, limit: int) -> Lifetimes:
    """Evict until the peak is within `limit`. Returns the lowest peak met on the way."""
    allowance = MAX_FORWARD_REPEATS * sum(op.cost for op in problem.ops[: problem.boundary])
    best, stale = lives, 0
    for _ in range(MAX_PASSES):
        if best.peak <= limit or stale > PATIENCE or (schedule := evict(problem, lives, limit)) is None:
            break
        repeats = len(schedule) - len(problem.ops)
        if problem.extra_cost(schedule) > allowance or repeats > MAX_FORWARD_REPEATS * problem.boundary:
            break
        lives = Lifetimes(problem, schedule)
        best, stale = (lives, 0) if lives.peak < best.peak else (best, stale + 1)
    return best


def _relax(problem: Problem, lives: Lifetimes, limit: int) -> Lifetimes:
    """Restore until nothing more fits."""
    margin = 0
    for _ in range(MAX_PASSES):
        if (schedule := restore(problem, lives, limit - margin)) is None:
            break
        trial = Lifetimes(problem, schedule)
        if trial.peak <= max(limit, lives.peak):
            lives = trial
        else:  # a longer life has cost a step its chance to work in place
            margin = max(2 * margin, trial.peak - limit)
    return lives
