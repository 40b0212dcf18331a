"""The planner's entry point, and the choice of tile counts around either search."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Literal

from fxstruct._config import LOWEST_SLACK, TILE_ROOMS
from fxstruct._planner import solver, tape_search
from fxstruct._planner.actions import Machine, MemoryPlan
from fxstruct._planner.graph import Lifetimes, RestOfStep, Schedule, StepGraph


def plan(graph: StepGraph, budget: int | Literal["min"] | None, machine: Machine) -> MemoryPlan:
    """The fastest plan found that fits `budget`. If none does, the one with the lowest peak.

    With no budget, only the marked regions are recomputed. Effort is counted in steps of the search and
    not in seconds, so every run and every rank gets the same answer.
    """
    if budget is None:
        return _plan_of(graph, solver.regions_only(graph))
    limit = 0 if budget == "min" else machine.limit_of(budget)
    found: list[MemoryPlan] = []
    for tiles in _starting_tiles(graph, limit):
        found.append(dataclasses.replace(_search(graph.with_tiles(tiles), limit, machine), tiles=tiles))
        if found[-1].peak <= limit and (graph.tape or not found[-1].seconds):
            break
    if limit and not any(plan.peak <= limit for plan in found):
        return min(found, key=lambda plan: plan.peak)
    grown = [_with_larger_tiles(graph, plan, limit, machine) for plan in found if not 0 < limit < plan.peak]
    return min(grown, key=lambda plan: _step_seconds(graph, plan))


def _starting_tiles(graph: StepGraph, limit: int) -> Iterator[Mapping[str, int]]:
    """For each of a few shares of the limit, the fewest tiles that fit in it."""
    seen = []
    for share in TILE_ROOMS[graph.tape is not None :]:
        tiles = {
            key: min((o.tiles for o in options if o.workspace <= share * limit), default=options[0].tiles)
            for key, options in graph.scopes.items()
        }
        if tiles not in seen:
            seen.append(tiles)
            yield tiles


def _search(graph: StepGraph, limit: int, machine: Machine) -> MemoryPlan:
    if graph.tape:
        return tape_search.TapeSearch(graph, limit, machine).best()
    schedule = solver.cheapest(graph, limit) if limit else solver.lowest(graph)
    if graph.rest_is_unknown:  # suppose that the rest needs as much again while this part waits
        waiting = RestOfStep(boundary=Lifetimes(graph, schedule).peak)
        schedule = solver.lowest(dataclasses.replace(graph, rest_of_step=waiting))
    return _plan_of(graph, schedule)


def _plan_of(graph: StepGraph, schedule: Schedule) -> MemoryPlan:
    return MemoryPlan(schedule, Lifetimes(graph, schedule).peak, graph.extra_cost(schedule))


def _with_larger_tiles(graph: StepGraph, best: MemoryPlan, limit: int, machine: Machine) -> MemoryPlan:
    """Let each scope's tiles grow into the room that the plan leaves for them."""
    limit = limit or int(best.peak * (1 + LOWEST_SLACK))
    for key, options in graph.scopes.items():
        for count in [option.tiles for option in options if option.tiles < best.tiles[key]]:
            tiled = graph.with_tiles(tiles := {**best.tiles, key: count})
            if graph.tape:
                trial = tape_search.evaluate(tiled, best.dropped, limit, machine)
            else:
                trial = _plan_of(tiled, best.schedule)
            trial = dataclasses.replace(trial, tiles=tiles)
            if trial.peak > limit or _step_seconds(graph, trial) > _step_seconds(graph, best):
                break
            best = trial
    return best


def _step_seconds(graph: StepGraph, plan: MemoryPlan) -> float:
    return sum(op.cost for op in graph.with_tiles(plan.tiles).ops) + plan.seconds
