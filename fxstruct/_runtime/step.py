"""The step that is under way: its budget, its executor, and its way back to the controller."""

import contextlib
import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._budget import format_bytes
from fxstruct._config import WORSE_OVERRUN
from fxstruct._errors import warn, warn_once
from fxstruct._report.plan import Plan
from fxstruct._runtime.budget import MemoryBudget, StepBudget
from fxstruct._runtime.controller import (
    CachedPlan,
    Controller,
    OutOfMemory,
    OverBudget,
    Result,
    StepSignature,
)
from fxstruct._runtime.monitor import Measurement, MemoryMonitor, running
from fxstruct._runtime.trace import now


class StepExecutor(Protocol):
    """Carries out one step's plan: eagerly, or by compiled graphs."""

    @property
    def needs_trace(self) -> bool:
        """Whether it will make a profile from the allocator's reports."""

    @property
    def known_peak(self) -> int | None:
        """What the latest step that ran in the same way was measured at."""

    def report(self) -> Plan | None: ...

    def result(self, measurement: Measurement) -> Result: ...

    def explain_peak(self, moment: float) -> str | None:
        """A sentence about a peak at `moment`, if the executor knows better than the step."""

    def refuse_if_infeasible(self, measurement: Measurement) -> None: ...


E = TypeVar("E", bound=StepExecutor)


class Runtime:
    """What lasts from one step to the next, for one limited model or one backend."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget, self.controller = budget, Controller()
        self.lock = threading.RLock()  # replicas plan one at a time
        self.worst_overrun = 0  # of those that were reported, in bytes over the budget
        self.latest: Step | None = None  # lives on for `plan_of`, even if its thread has ended
        self._thread = threading.local()

    def open_step(self) -> "Step | None":
        """This thread's step, if it has not had its backward yet."""
        step: Step | None = getattr(self._thread, "step", None)
        return step if step and step.executors and step.monitor.takes_more_calls else None

    def new_step(self, device: torch.device, budget: StepBudget) -> "Step":
        if (previous := getattr(self._thread, "step", None)) and previous.executors:
            previous.monitor.close()
        self.latest = self._thread.step = step = Step(self, device, budget)
        return step


class Step:
    """The calls of a model up to the end of their backward. The latest executor to join holds the plan."""

    monitor: MemoryMonitor  # these four are set when an executor joins
    budget_bytes: int | None
    aim: int | None  # the budget less any headroom, for an executor that has no plan
    _signature: StepSignature

    def __init__(self, runtime: Runtime, device: torch.device, budget: StepBudget) -> None:
        self.runtime, self.device = runtime, device
        self.budget, self.resident, self._is_promised = budget
        self.executors: list[StepExecutor] = []
        self.cached_plan: CachedPlan | None = None
        self.measured_peak: int | None = None  # or that of the latest step with its plan that had one
        self._calls: list[tuple[float, float]] = []

    def join(self, signature: StepSignature, make_executor: Callable[["Step"], E]) -> E:
        """Get a plan from the controller, make the executor for it, and start measuring."""
        controller, self._signature = self.runtime.controller, signature
        with self.runtime.lock:
            self.budget_bytes = controller.budget_bytes(signature, self.budget)
            self.aim = self.budget_bytes and max(1, self.budget_bytes - controller.headroom(signature))
            self.cached_plan = controller.begin(signature, self.budget_bytes)
            executor = make_executor(self)
        self.measured_peak = executor.known_peak
        if not self.executors:
            enough = 0 if self.measured_peak is None else self.budget_bytes or math.inf
            self.monitor = MemoryMonitor(self.device, self, executor.needs_trace, enough)
        self.executors.append(executor)
        return executor

    def executor(self, kind: type[E]) -> E | None:
        return next((executor for executor in self.executors if isinstance(executor, kind)), None)

    @contextlib.contextmanager
    def calling(self, *, is_limited: bool = False) -> Iterator[None]:
        """Around each call of a limited model, or of a graph."""
        outer, start = limited_step(), now()
        try:
            _thread.step = self if is_limited else outer
            with running(self.monitor):
                yield
        except BaseException as error:
            self.monitor.close()
            if isinstance(error, torch.OutOfMemoryError) and outer is not self:
                self.run_out_of_memory()
            raise
        finally:
            _thread.step = outer
            self._calls.append((start, now()))
            self.monitor.note_busy(start)

    def plan(self) -> Plan | None:
        if not self.executors or (report := self.executors[-1].report()) is None:
            return None
        return dataclasses.replace(
            report,
            budget_bytes=self.budget_bytes or report.budget_bytes,
            measured_peak_bytes=self.measured_peak,
            resident=self.resident,
        )

    def overrun(self, measurement: Measurement) -> OverBudget | None:
        """The result of a step that went over, although a plan with more headroom could have fitted."""
        plan, peak, budget = self.cached_plan, measurement.peak, self.budget_bytes
        return (
            OverBudget(peak, budget)
            if plan and peak and budget and peak > budget and not plan.is_lowest
            else None
        )

    def finish(self, measurement: Measurement) -> None:
        executor = self.executors[-1]
        self.measured_peak = measurement.peak or self.measured_peak
        if self.cached_plan:
            self.cached_plan.measured_peak = self.measured_peak
        self.runtime.budget.note_end_of_step()
        self._end(executor.result(measurement))
        executor.refuse_if_infeasible(measurement)
        self.check(measurement)

    def run_out_of_memory(self) -> None:
        if self.budget_bytes:
            self._end(OutOfMemory(self.budget_bytes))

    def go_unmeasured(self, cause: str) -> None:
        if not self.runtime.budget.is_unlimited:
            message = (
                f"a step cannot be measured, because {cause}. Such steps may go over the budget with no "
                "warning, and recompute more than they need to."
            )
            warn_once(self.runtime.budget.warned, cause, message)

    def _end(self, result: Result) -> None:
        with self.runtime.lock:
            self.runtime.controller.end(self._signature, self.cached_plan, result)

    def check(self, measurement: Measurement) -> None:
        """Warn of the first step that goes over, and of any that goes much further over."""
        peak = measurement.peak or (measurement.trace.peak if measurement.trace else 0)
        runtime, budget = self.runtime, self.budget_bytes
        if budget is not None and self._is_promised and peak - budget > WORSE_OVERRUN * runtime.worst_overrun:
            runtime.worst_overrun = peak - budget
            text = f"a step peaked at {format_bytes(peak)}, over the budget of {format_bytes(budget)}"
            if self.resident.between_steps:
                text += (
                    f" that was left beside {format_bytes(self.resident.between_steps)} of weights and state"
                )
            sentences = (text, self._place_of_peak(peak, measurement), self._advice())
            warn(". ".join(filter(None, sentences)))

    def _place_of_peak(self, peak: int, measurement: Measurement) -> str | None:
        if (trace := measurement.trace) is None:
            return None
        moment = trace.moment_of_peak
        if known := self.executors[0].explain_peak(moment):
            return known
        if any(start <= moment <= end for start, end in self._calls):
            return "The peak was in forward"
        if moment > measurement.start_of_backward:
            retained = " and retains the graph" if measurement.retains_graph else ""
            return (
                f"The peak was in backward, which leaves {format_bytes(trace.level(now()))} behind{retained}"
            )
        added = peak - trace.level(max((end for _, end in self._calls if end < moment), default=0))
        return f"Code outside the model, such as a loss or a teacher, added {format_bytes(added)}"

    def _advice(self) -> str:
        if not self.monitor.has_ended:  # it has no backward, so there is nothing to plan
            return "Use a smaller batch, or raise the budget."
        if self.cached_plan and self.cached_plan.is_lowest:
            return "No plan found needs less. Use a smaller batch, or raise the budget."
        cause = (
            "took more than those that it was planned from" if self.cached_plan else "was a profiling step"
        )
        return (
            f"It {cause}, and the next is planned from what it took. If fxstruct.plan_of(model) "
            "stays over, use a smaller batch, or raise the budget."
        )


_thread = threading.local()


def limited_step() -> Step | None:
    """The step of the limited model that is running on this thread."""
    step: Step | None = getattr(_thread, "step", None)
    return step


_latest = WeakIdKeyDictionary()  # by module or parameter: the order in which its step began, and the step
_order = itertools.count()


def note_use(step: Step, *owners: object) -> None:
    for owner in owners:
        _latest[owner] = next(_order), weakref.ref(step)


def latest_step(owners: Iterable[object]) -> Step | None:
    steps = (step() for _, step in sorted(filter(None, map(_latest.get, owners)), reverse=True))
    return next(filter(None, steps), None)
