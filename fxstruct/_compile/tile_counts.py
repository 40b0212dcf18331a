"""Choosing how many tiles each loop runs, together with what to recompute.

Fewer tiles are faster, and leave less room for activations. The number changes only the loop's own
memory and time, so one trace serves them all.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fxstruct._compile.cache import decided
from fxstruct._ir.cost import ample_tiles
from fxstruct._ir.loops import retiled, tile_workspace
from fxstruct._ir.planning import Decision, Goal, posed
from fxstruct._ir.step import StepModel
from fxstruct._planner.graph import Lifetimes
from fxstruct._sizes import evaluator
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.operator import TILES, Phase

COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
SHARES = (3, 8)  # the parts of the budget that a tile is first tried at
LOWEST_SLACK = 0.005  # of the lowest peak: what fewer tiles may add to it


class Counted(NamedTuple):
    tiles: Mapping[str, int]  # by a loop's key
    model: StepModel
    decision: Decision


def total_seconds(model: StepModel, decision: Decision) -> float:
    return sum(op.cost for op in model.graph(decision.dims).ops) + decision.extra_seconds


def choose_counts(model: StepModel, goal: Goal, headroom: int = 0) -> Counted:
    """`goal` has a budget in bytes, or "min"."""
    counts = _Counts(model, goal)
    found = []
    if isinstance(goal.budget, int):
        for tiles in counts.distinct(goal.budget // share for share in SHARES):
            found.append(counts.plan(tiles, headroom))
            if found[-1].decision.fits and not found[-1].decision.extra_seconds:
                break
    if not any(counted.decision.fits for counted in found) and counts.most not in [c.tiles for c in found]:
        found.append(counts.plan(counts.most, headroom))
    if fitting := [counts.fewer(counted, headroom) for counted in found if counted.decision.fits]:
        return min(fitting, key=lambda counted: total_seconds(counted.model, counted.decision))
    return min(found, key=lambda counted: counted.decision.peak)


class _Counts:
    def __init__(self, model: StepModel, goal: Goal) -> None:
        self.model, self.goal = model, goal
        self.evaluate = evaluator(model.all_dims(goal.dims))
        self.phases: list[Phase] = list(dict.fromkeys(op.loop for op in model.ops if op.loop))
        self.choices = {phase[0]: self._choices(TILES[phase].loop) for phase in self.phases}
        self.most = {key: choices[-1] for key, choices in self.choices.items()}

    def _choices(self, loop: Loop) -> list[int]:
        rows = self.evaluate(loop.length)
        ample = ample_tiles(rows, self.evaluate(loop.widest_bytes), self.model.device)
        fewest = max((n for n in COUNTS if n <= ample), default=0)
        return [n for n in COUNTS if fewest <= n <= max(2, rows)]

    def workspace(self, key: str, tiles: int) -> int:
        return max(self.evaluate(tile_workspace(phase, tiles)) for phase in self.phases if phase[0] == key)

    def distinct(self, rooms: Iterator[int]) -> list[dict[str, int]]:
        """For each room, the fewest tiles that fit it."""
        found = [
            {
                key: next((tiles for tiles in choices if self.workspace(key, tiles) <= room), choices[-1])
                for key, choices in self.choices.items()
            }
            for room in rooms
        ]
        return [tiles for index, tiles in enumerate(found) if tiles not in found[:index]]

    def plan(self, tiles: Mapping[str, int], headroom: int) -> Counted:
        model = retiled(self.model, tiles)
        return Counted(tiles, model, decided(model, self.goal, headroom))

    def fewer(self, counted: Counted, headroom: int) -> Counted:
        """Let each loop's tiles grow into the room that the schedule leaves at its steps."""
        decision = counted.decision
        limit = int(decision.peak * (1 + LOWEST_SLACK))
        if decision.limit is not None:
            limit = max(decision.peak, decision.limit - max(headroom, int(decision.limit * LOWEST_SLACK)))
        for key, choices in self.choices.items():
            for tiles in reversed([tiles for tiles in choices if tiles < counted.tiles[key]]):
                model = retiled(self.model, trial := {**counted.tiles, key: tiles})
                problem = posed(model, self.goal, decision.holds_outputs)
                if (peak := Lifetimes(problem, decision.schedule).peak) > limit:
                    break
                extra = problem.extra_cost(decision.schedule)
                counted = Counted(trial, model, decision._replace(peak=peak, extra_seconds=extra))
        return counted
