"""Running a model's limits and backends afresh for a while, so that their own plans stay as they are."""

import contextlib
import copy
from collections.abc import Iterator

from torch import nn

from fxstruct._budget import Budget
from fxstruct._context import context
from fxstruct._runtime import installed
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.dry.sizing import GraphSizes
from fxstruct._runtime.limiter import Limiter
from fxstruct._runtime.step import Step


class Rehearsal:
    """Has a fresh stand-in for each limiter, with `budget` in place of its own if that is given."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = None if budget is None else MemoryBudget(budget, None)
        self._stand_ins: dict[Limiter, Limiter] = {}
        self.sizes: dict[GraphSizes, GraphSizes] = {}

    def stand_in(self, limiter: Limiter) -> Limiter:
        if limiter not in self._stand_ins:
            swaps = {id(limiter.runtime.budget): copy.deepcopy(self._budget)} if self._budget else {}
            self._stand_ins[limiter] = copy.deepcopy(limiter, swaps)
        return self._stand_ins[limiter]

    @property
    def steps(self) -> list[Step]:
        """The latest of each stand-in that has run one."""
        return [step for limiter in self._stand_ins.values() if (step := limiter.runtime.latest)]

    @contextlib.contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        limiters = filter(None, dict.fromkeys(map(installed.limiter_of, model.modules())))
        with contextlib.ExitStack() as stack, context.setting(rehearsal=self):
            for limiter in list(limiters):
                if (owner := limiter.model()) is not None:
                    stack.callback(_replace, owner, self.stand_in(limiter), limiter)
                    _replace(owner, limiter, self.stand_in(limiter))
            yield


def rehearsed(limiter: Limiter, sizes: GraphSizes) -> tuple[Limiter, GraphSizes]:
    """What a graph runs with: these, or during a rehearsal their stand-ins."""
    if (rehearsal := context.rehearsal) is None:
        return limiter, sizes
    return rehearsal.stand_in(limiter), rehearsal.sizes.setdefault(sizes, copy.copy(sizes))


def _replace(owner: nn.Module, old: Limiter, new: Limiter) -> None:
    for module in owner.modules():
        if installed.limiter_of(module) is old:
            installed.remove(module)
    installed.install(owner, new)
