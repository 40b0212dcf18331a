"""The step that is under way: its one budget, whoever spends it, and the word on how it went."""

import contextlib
import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._budget import format_bytes
from fxstruct._errors import warn_once
from fxstruct._report.plan import Plan
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.monitor import Measurement, MemoryMonitor, in_forward
from fxstruct._runtime.trace import now

_thread = threading.local()


class Step:
    """A limited model and the backend's graphs each add a listener, and say what the plan is."""

    def __init__(
        self, allowance: MemoryBudget, device: torch.device, weights: Callable[[], Iterable[Tensor]]
    ) -> None:
        self.allowance, self.device = allowance, device
        self.budget, self.resident = allowance.for_step(device, weights)
        self.budget_bytes = self.budget if isinstance(self.budget, int) else None
        self.listeners: list[Callable[[Measurement], None]] = []
        self.planned: Callable[[], Plan] | None = None
        self.is_careful = False  # nothing is known of it, so it keeps as little as is simple
        self.is_lowest = False  # no plan for it has a lower peak
        self.is_limited = False  # a limit began it, and not a graph
        self.may_defer = False
        self.has_graphs = False
        self.spans_in_graphs: list[tuple[float, float]] = []
        self.measured_peak: int | None = None  # or that of the latest step with its plan that had one
        self._calls: list[tuple[float, float]] = []

    def begin(self, needs_trace: bool) -> None:
        enough = 0 if self.measured_peak is None else self.budget_bytes or math.inf
        self.watch = MemoryMonitor(self.device, self._finish, needs_trace, enough)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Around each call of the model, or of a graph."""
        outer, start = limited_step(), now()
        try:
            _thread.step = self if self.is_limited else outer
            with in_forward():
                yield
        except BaseException:
            self.watch.close()
            raise
        finally:
            _thread.step = outer
            self._calls.append((start, now()))
            self.watch.note_busy(start)

    def plan(self) -> Plan | None:
        if self.planned is None:
            return None
        return dataclasses.replace(
            self.planned(),
            budget_bytes=self.budget_bytes,
            measured_peak_bytes=self.measured_peak,
            resident=self.resident,
        )

    def _finish(self, measurement: Measurement) -> None:
        self.measured_peak = measurement.peak or self.measured_peak
        self.allowance.note_end_of_step()
        for listener in self.listeners:
            listener(measurement)
        self.check(measurement)

    def check(self, measurement: Measurement) -> None:
        peak = measurement.peak or (measurement.trace.peak if measurement.trace else 0)
        if self.budget_bytes is not None and peak > self.budget_bytes:
            warn_once(self.allowance.warned, "over", self._overrun(peak, self.budget_bytes, measurement))

    def _overrun(self, peak: int, budget: int, measurement: Measurement) -> str:
        text = f"a step peaked at {format_bytes(peak)}, over the budget of {format_bytes(budget)}"
        if self.resident.between_steps:
            text += f" that was left beside {format_bytes(self.resident.between_steps)} of weights and state"
        trace = measurement.trace
        if trace is not None:
            moment = trace.moment_of_peak
            in_graph = any(start <= moment <= end for start, end in self.spans_in_graphs)
            if self.has_graphs and not (in_graph or self.is_limited):
                text += ". The peak was outside the compiled graphs, where only fxstruct.limit can recompute"
            elif any(start <= moment <= end for start, end in self._calls):
                text += ". The peak was in forward"
            elif moment > measurement.start_of_backward:
                text += f". The peak was in backward, which leaves {format_bytes(trace.level(now()))} behind"
                text += " and retains the graph" * measurement.retains_graph
            else:
                added = peak - trace.level(max((end for _, end in self._calls if end < moment), default=0))
                text += f". Code outside the model, such as a loss or a teacher, added {format_bytes(added)}"
        if self.is_lowest:
            return f"{text}. No plan found needs less. Use a smaller batch, or raise the budget."
        cause = (
            "It was the first of its kind"
            if self.is_careful
            else "It took more than those that it was planned from"
        )
        return (
            f"{text}. {cause}, and the next is planned from what it took. If fxstruct.plan_of(model) "
            "stays over, use a smaller batch, or raise the budget."
        )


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
