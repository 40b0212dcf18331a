"""Measuring a step from its first forward to the end of the backward that reaches it.

The user's profiler always comes first, and the allocator's peak statistics are read but never reset.
"""

import contextlib
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fxstruct._compat import main_thread, patches, torch_engine, torch_modes, torch_profiler, torch_tensors
from fxstruct._config import MAX_WAITING_REPORTS, POLL_SECONDS
from fxstruct._runtime import device_memory
from fxstruct._runtime.trace import Trace, now
from fxstruct._structure.storages import StorageLog

ANOTHER_THREAD = "its backward does not run through backward() or grad() on the thread of its forward"


class Measurement(NamedTuple):
    peak: int | None  # None if the allocator could not be read
    trace: Trace | None
    retains_graph: bool
    start_of_backward: float


class Listener(Protocol):
    """The step that a monitor reports to."""

    budget_bytes: int | None

    def check(self, measurement: Measurement) -> None:
        """The step may go on, or this may be its end."""

    def finish(self, measurement: Measurement) -> None:
        """A backward has ended the step."""

    def run_out_of_memory(self) -> None: ...

    def go_unmeasured(self, cause: str) -> None: ...


@dataclasses.dataclass
class _ThreadState:
    monitors: list["MemoryMonitor"] = dataclasses.field(default_factory=list)
    profiling: contextlib.ExitStack | None = None
    depth: int = 0  # of forwards, backwards and changes to this state that are under way
    has_timer: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_thread = _Thread()


class BackwardHook:
    """Tells a monitor that backward has reached its step. Only that step's autograd graph holds it."""

    def __init__(self, monitor: "MemoryMonitor") -> None:
        self._monitor = weakref.ref(monitor)

    def __call__(self, *gradients: object) -> None:
        if (monitor := self._monitor()) and not monitor.reached and torch_engine.in_backward():
            monitor._note_reached()


class MemoryMonitor:
    """Measures one step on one thread, and tells it the result after each backward that reaches it.

    Without `needs_trace`, the profiler stays off if the device's own statistics can show that the step
    took no more than `enough` bytes.
    """

    def __init__(self, device: torch.device, step: Listener, needs_trace: bool, enough: float) -> None:
        self.device, self._step, self._owner = device, step, _thread.state
        self.reached = False
        self.is_open = True
        self.has_ended = False
        self._obstacle: str | None = None  # why it gave the step up
        self._passes: set[float] = set()  # the start of each backward that has reached it
        self._others: list[tuple[float, float, set[float]]] = []  # other steps' spans and passes
        self._link: weakref.ref[BackwardHook] | None = None
        logged: list[tuple[float, int]] = []
        self._logged, self.log = logged, StorageLog(device, lambda size: logged.append((now(), size)))
        self._report_count = self._count_when_active = self._reported_bytes = 0
        with _profiler_stopped():
            is_taken = torch_profiler.is_taken()
            traceable = not is_taken and torch_profiler.gets_reports(device)
            self._gets_no_reports = not (is_taken or traceable)
            self._start, self._record = device_memory.allocated(device)
            has_statistics = not needs_trace and 0 < self._record <= self._start + enough
            self._reports: list[Any] | None = [] if traceable and not has_statistics else None
            self._is_logged = needs_trace and not traceable
            self._owner.monitors.append(self)
            self._patch: object = patches.PatchHolder(_AROUND_BACKWARD)  # no interrupt can leave this one on
            if self._is_logged:
                self.log.open()

    def note_busy(self, start: float) -> None:
        """Have other open steps leave out the time since `start`, which went to this one."""
        for other in self._owner.monitors if self._hook or self.has_ended else ():
            if other is not self:
                other._others.append((start, now(), self._passes))

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Count as the step's own what it allocated before its monitor opened."""
        for storage in storages:
            self._start -= storage.nbytes()
            if self.device.type == "cpu" or self._reports is None:
                self.log.add(storage)  # this allocator will not report the release
            else:
                self._logged.append((now(), storage.nbytes()))

    @property
    def _hook(self) -> BackwardHook | None:
        return None if self._link is None else self._link()

    def link(self) -> BackwardHook:
        if (hook := self._hook) is None:
            hook = BackwardHook(self)
            self._link = weakref.ref(hook, _close_unawaited)
        return hook

    def follow(self, outputs: Iterable[Tensor]) -> None:
        """Wait for a backward through any of `outputs`."""
        with torch_tensors.no_torch_function():
            for node in {output.grad_fn for output in outputs}:
                if node is not None:
                    node.register_prehook(self.link())

    def _note_reached(self) -> None:
        if self.is_open and not self._owner.depth:
            self._obstacle = self._obstacle or ANOTHER_THREAD
        self.reached = True
        if self._obstacle and not self.has_ended:
            self._step.go_unmeasured(self._obstacle)

    @property
    def is_awaited(self) -> bool:
        """Whether a backward can still reach the step, and be measured."""
        return self.is_open and self._hook is not None and self._obstacle is None

    @property
    def takes_more_calls(self) -> bool:
        return self.is_awaited and not self.has_ended

    def close(self, obstacle: str | None = None) -> None:
        """Stop measuring. With an `obstacle`, a backward that still comes is reported as unmeasured."""
        if self.is_open:
            with _profiler_stopped():
                self._patch = None
                self.is_open, self._obstacle = False, self._obstacle or obstacle
                self._owner.monitors.remove(self)
                if self.log.is_open:
                    self.log.close()

    def level(self) -> int | None:
        """The bytes that have been added since the step began, or None if they cannot be read."""
        if allocated := device_memory.allocated(self.device).now:
            return allocated - self._start
        if self._reports is None:
            return sum(size for _, size in self._logged) if self._is_logged else None
        _collect_reports()
        return self._reported_bytes

    def measurement(self, retains_graph: bool = False, start_of_backward: float = math.inf) -> Measurement:
        """Return what the step has taken so far."""
        if self.is_open:
            _collect_reports()
        # Another model's step has a budget of its own, unless one backward runs through both.
        foreign = [(start, end) for start, end, passes in self._others if passes.isdisjoint(self._passes)]
        if self._reports is not None:
            trace = Trace(*self._reports, self._logged, without=foreign)
            return Measurement(trace.peak, trace, retains_graph, start_of_backward)
        record = device_memory.allocated(self.device).most
        peak = record - self._start if record > self._record and not foreign else None
        if self._is_logged:
            trace = Trace(self._logged, without=foreign, is_exact=False)
            return Measurement(peak, trace, retains_graph, start_of_backward)
        is_within_budget = 0 < record <= self._start + (self._step.budget_bytes or math.inf)
        if peak is None and self._gets_no_reports and not is_within_budget:
            self._step.go_unmeasured(
                f"the allocator of {self.device} reports neither allocations nor its peak"
            )
        return Measurement(peak, None, retains_graph, start_of_backward)


@contextlib.contextmanager
def running(*monitors: MemoryMonitor) -> Iterator[None]:
    """A context for a forward or backward of the steps of `monitors`, in which no step ends."""
    state = _thread.state
    state.depth += 1
    try:
        yield
    finally:
        state.depth -= 1
        _poll(monitors)


def _poll(active: Iterable[MemoryMonitor] = ()) -> None:
    """Give up the steps that have waited too long for a backward, and arrange to look again.

    The profiler's list of reports grows until its own thread empties it. Nothing calls fxstruct while an
    output is merely kept, so a timer has the main thread call this.
    """
    state = _thread.state
    if state.depth or torch_engine.in_backward():
        return
    _collect_reports()
    for monitor in state.monitors:
        count = monitor._report_count + len(monitor._logged)
        if monitor in active:
            monitor._count_when_active = count
        is_in_operator = monitor.log.is_open and monitor.log not in torch_modes.dispatch_modes()
        if count - monitor._count_when_active > MAX_WAITING_REPORTS and not is_in_operator:
            monitor._obstacle = "so much else ran between its forward and its backward"
    _close_unawaited()
    is_growing = state.profiling or any(monitor.log.is_open for monitor in state.monitors)
    if is_growing and not state.has_timer and threading.current_thread() is threading.main_thread():
        state.has_timer = True
        _TIMER.start(POLL_SECONDS)


def _on_timer() -> None:
    _thread.state.has_timer = False
    _poll()


def _close_unawaited(_: object = None) -> None:
    if not _thread.state.depth and not torch_engine.in_backward():
        for monitor in [monitor for monitor in _thread.state.monitors if not monitor.is_awaited]:
            monitor.close()


def _after_fork() -> None:
    _thread.state.has_timer = False
    for monitor in list(_thread.state.monitors):
        monitor.close("the process forked between its forward and its backward")


@contextlib.contextmanager
def _profiler_stopped() -> Iterator[None]:
    """Hand the reports so far to the monitors. On leaving, profile if any monitor still takes reports."""
    state = _thread.state
    state.depth += 1
    try:
        if state.profiling is not None:
            with state.profiling:
                reports, state.profiling = torch_profiler.stop(), None
            for monitor in state.monitors:
                if monitor._reports is not None and len(new := reports(monitor.device.type)):
                    monitor._reports.append(new)
                    monitor._report_count += len(new)
                    monitor._reported_bytes += int(new[:, 1].sum())
        yield
        if any(monitor._reports is not None for monitor in state.monitors):
            state.profiling = contextlib.ExitStack()
            for context in (*_YIELDING_TO_THE_USER, torch_profiler.quiet()):
                state.profiling.enter_context(context)
            torch_profiler.start()
    finally:
        state.depth -= 1


def _collect_reports() -> None:
    if _thread.state.profiling is not None:
        with _profiler_stopped():
            pass


def _give_the_profiler_up(*_: object) -> None:
    with _profiler_stopped():
        for monitor in _thread.state.monitors:
            monitor._reports = None


def _run_backward(backward: torch_engine.BackwardPass) -> Any:
    """Run a backward pass, and then finish each step that it reached."""
    state = _thread.state
    if state.depth or torch_engine.in_backward():
        return backward.run()
    start = now()
    is_part_of_forward = backward.builds_graph and not backward.accumulates  # as a gradient penalty is
    with running():
        try:
            result = backward.run()
        except torch.OutOfMemoryError:
            # A step that backward has yet to reach holds its activations all the same.
            for monitor in [m for m in state.monitors if m.reached or m.takes_more_calls]:
                monitor.close()
                monitor._step.run_out_of_memory()
            raise
        finally:
            reached = [monitor for monitor in state.monitors if monitor.reached and not monitor._obstacle]
            if reached:
                _collect_reports()
            for monitor in reached:
                monitor.reached = False
                monitor._count_when_active = monitor._report_count + len(monitor._logged)
                if not is_part_of_forward:
                    monitor.has_ended = True
                    monitor._passes.add(start)
                    monitor.note_busy(start)
                    if not backward.retains_graph:
                        monitor.close()
    for monitor in reached:
        if is_part_of_forward:  # the backward of a gradient need not pass through the model's outputs
            monitor.follow(gradient for gradient in result if gradient is not None)
        tell = monitor._step.check if is_part_of_forward else monitor._step.finish
        tell(monitor.measurement(backward.retains_graph, start))
    return result


_YIELDING_TO_THE_USER = torch_profiler.before_any_start(_give_the_profiler_up)
_AROUND_BACKWARD = torch_engine.around_backward(_run_backward)
_TIMER = main_thread.Timer(_on_timer)
if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork)
