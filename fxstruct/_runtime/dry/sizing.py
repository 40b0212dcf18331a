"""Finding out on fake tensors how a first step must run to fit, and refusing a budget that none fits."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from fxstruct._budget import Parsed
from fxstruct._config import GUESSED_BUDGET, SMALL_CALL_SHARE
from fxstruct._errors import BudgetError, OptionError, logger, near_matches
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._planner.report.plan import infeasible
from fxstruct._planner.report.progress import progress
from fxstruct._runtime.call import Call
from fxstruct._runtime.profile import StepProfile

# Share of the budget that is left for what fakes do not show, such as the copies of small inputs.
_DRY_MARGIN = 0.02
_COMPILERS = ("inductor", "eager")


class Trial(NamedTuple):
    """How a profiling step runs."""

    thresholds: Thresholds
    budget: float = math.inf  # that it places checkpoints by. An infinite one keeps the fewest
    host_bytes: int = 0
    is_plain: bool = False  # it recomputes only marked regions
    defers_outputs: bool = True


class Sizing(NamedTuple):
    """A first step that fits."""

    trial: Trial
    profile: StepProfile
    budget_bytes: int | None

    @property
    def needs(self) -> int:
        """The lowest budget that it fits."""
        return math.ceil(self.profile.as_profiled().needs / (1 - _DRY_MARGIN))

    @property
    def fits(self) -> bool:
        return self.budget_bytes is not None and self.needs <= self.budget_bytes


@dataclasses.dataclass(frozen=True)
class Sizer:
    """Sizes the first step of one call."""

    run: Callable[[Trial], StepProfile]  # on fakes
    defer: bool | None  # whether outputs may be deferred: with None, only if the step does not fit otherwise
    is_whole_step: bool  # if not, the step keeps little, for the sake of code that has not been seen

    def size(self, budget: Parsed, host_bytes: int) -> Sizing:
        """Return the first step that tiles least and fits. Raise `BudgetError` if none does."""
        first = Thresholds.first(budget if isinstance(budget, int) else GUESSED_BUDGET)
        may_defer = bool(self.defer) or (self.defer is None and budget != "min")
        trial = Trial(first.untiled(), math.inf, host_bytes, False, may_defer)
        if isinstance(budget, float):
            budget = int(budget * self.run(trial).baseline_peak)
        if budget == "min":
            return self.lowest(trial._replace(thresholds=first), None)
        first = Thresholds.first(budget)
        thresholds = trial.thresholds._replace(tile=first.tile)
        found = self._tried(trial._replace(thresholds=thresholds, budget=budget), budget)
        trace = found.profile.trace
        returned = max((trace.sizes[buffer] for buffer in trace.fixed), default=0)
        if not self.is_whole_step and returned >= first.wide:  # the code that reads it takes as much again
            found = self._tried(found.trial._replace(thresholds=first), budget)
        if self.is_whole_step and found.profile.baseline_peak <= SMALL_CALL_SHARE * budget:
            plain = found.trial._replace(is_plain=True, defers_outputs=bool(self.defer))
            return found._replace(trial=plain)
        while not found.fits and (tighter := self._tighter(found, budget)):
            found = tighter
        if not found.fits:
            thresholds = found.trial.thresholds.tightened(first)
            found = self.lowest(found.trial._replace(thresholds=thresholds, budget=math.inf), budget)
        if not found.fits:
            raise infeasible(found.profile.as_profiled().report, budget, found.needs)
        if self.defer is None:
            whole = found._replace(trial=found.trial._replace(defers_outputs=False))
            whole = self._tried(whole.trial, budget) if found.profile.trace.returns_deferred else whole
            return whole if whole.fits else found
        return found

    def _tried(self, trial: Trial, budget: int | None) -> Sizing:
        return Sizing(trial, self.run(trial), budget)

    def _tighter(self, found: Sizing, room: int) -> Sizing | None:
        traced = found.profile.traced
        peaks_in_loop = traced.peaks_in_loop(traced.tape.profiled)
        thresholds = found.trial.thresholds.tighter(traced.trace, room, peaks_in_loop)
        if thresholds == found.trial.thresholds:
            return None
        return self._tried(found.trial._replace(thresholds=thresholds), found.budget_bytes)

    def lowest(self, trial: Trial, budget: int | None) -> Sizing:
        """Tile more and more from `trial`, until the step fits or nothing is left to tile."""
        found = self._tried(trial, budget)
        while not found.fits and (tighter := self._tighter(found, found.needs)):
            found = tighter
        return found


class GraphSizes:
    """Sizes the steps of one graph, and remembers the latest, since a step may call the graph many times."""

    def __init__(self, defer: bool | None) -> None:
        self.defers_outputs = bool(defer)  # once a step has needed that, plans count on it
        self._defer, self._latest = defer, dict[Hashable, Sizing | None]()

    def sized(self, call: Call, run: Callable[[Trial], StepProfile], is_whole_step: bool) -> Call:
        """Return `call` with the means to size it."""

        def size(budget: Parsed, host_bytes: int) -> Sizing | None:
            has_gradients = any(weight.is_leaf and weight.grad is not None for weight in call.weights)
            if (key := (call.shapes, repr(budget), is_whole_step, has_gradients)) not in self._latest:
                self._latest = {key: self._size(Sizer(run, self._defer, is_whole_step), budget, host_bytes)}
            return self._latest[key]

        return dataclasses.replace(call, size=size)

    def _size(self, sizer: Sizer, budget: Parsed, host_bytes: int) -> Sizing | None:
        found = None
        try:
            if sizer.is_whole_step or not isinstance(budget, float):  # a share is of all the step's graphs
                with progress("sizing a step on fake tensors"):
                    found = sizer.size(budget, host_bytes)
        except BudgetError:
            raise
        except Exception as error:  # the real step will do, or say what is wrong
            logger.info("a step was not sized, because it does not run on fake tensors: %r", error)
        is_needed = found.trial.defers_outputs if found else isinstance(budget, int)
        self.defers_outputs |= self._defer is None and is_needed
        return found


def check_options(compiler: object, tile: object, defer: object) -> None:
    """Those that the backend and `explain` share."""
    if compiler not in _COMPILERS:
        raise OptionError(f"There is no compiler {compiler!r}. {near_matches(str(compiler), _COMPILERS)}")
    if not isinstance(tile, bool):
        raise OptionError(f"tile={tile!r} must be True or False. The planner chooses how many tiles.")
    if defer is not None and not isinstance(defer, bool):
        raise OptionError(f"defer={defer!r} must be True, False or None.")
    if defer and not tile:
        raise OptionError("defer=True needs tiling, which tile=False forbids. Leave one of them out.")
