"""Measuring a step from its first forward to the end of the backward that reaches it.

The user's profiler always comes first, and the allocator's peak statistics are read but never reset.
"""

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import patches, torch_engine, torch_profiler, torch_tensors
from fxstruct._context import context
from fxstruct._planner.model.memory_trace import Trace, now
from fxstruct._planner.model.scratch import scratch
from fxstruct._runtime import device_memory
from fxstruct._structure.storages import StorageLog, bytes_on

if TYPE_CHECKING:
    from fxstruct._runtime.step import Step

ANOTHER_THREAD = "its backward does not run through backward() or grad() on the thread of its forward"
# Allocations and releases after a forward, from which its backward is no longer waited for. An output that
# is merely kept must not leave the profiler on for good.
MAX_WAITING_REPORTS = 100_000


class Measurement(NamedTuple):
    peak: int | None  # None if the allocator could not be read
    trace: Trace | None
    retains_graph: bool
    start_of_backward: float
    accumulates: bool = True  # its backward wrote to `.grad`, as `backward()` does and `grad()` does not


class BackwardHook:
    """Tells a monitor that backward has reached its step. Only that step's autograd graph holds it."""

    def __init__(self, monitor: "MemoryMonitor") -> None:
        self._monitor = weakref.ref(monitor)

    def __call__(self, *gradients: object) -> None:
        if (monitor := self._monitor()) and not monitor.reached and torch_engine.in_backward():
            monitor.note_reached()


class MemoryMonitor:
    """Measures one step on one thread, and tells it the result after each backward that reaches it.

    Without `needs_trace`, the profiler stays off if the device's own statistics can show that the step
    took no more than `enough` bytes.
    """

    def __init__(self, device: torch.device, step: "Step", needs_trace: bool, enough: float) -> None:
        self.device, self.step, self._thread = device, step, _this_thread()
        self.reached = False
        self.is_open = True
        self.has_ended = False
        self.has_retained = False  # its graph, in any backward so far
        self.obstacle: str | None = None  # why it gave the step up
        self._passes: set[float] = set()  # the start of each backward that has reached it
        self._others: list[tuple[float, float, set[float]]] = []  # other steps' spans and passes
        self._link: weakref.ref[BackwardHook] | None = None
        logged: list[tuple[float, int]] = []
        self._logged = logged
        self.log = StorageLog(device, lambda size: logged.append((now(), size)), scratch)
        self._reported_bytes = self._unseen_bytes = 0
        self._idle_reports = self._logged_when_active = 0  # count what has run since the step last did
        with self._thread.profiler_stopped():
            is_taken = torch_profiler.is_taken()
            traceable = not is_taken and torch_profiler.gets_reports(device)
            self._gets_no_reports = not (is_taken or traceable)
            self._start, self._record = device_memory.allocated(device)
            has_statistics = not needs_trace and 0 < self._record <= self._start + enough
            self.takes_reports = traceable and not has_statistics
            self._reports: list[torch_profiler.Reports] = []
            self._is_logged = needs_trace and not traceable
            self._thread.open.append(self)
            self._patch: object = patches.PatchHolder(_AROUND_BACKWARD)  # no interrupt can leave this one on
            if self._is_logged:
                self.log.open()

    def note_busy(self, start: float) -> None:
        """Have other open steps leave out the time since `start`, which went to this one."""
        for other in self._thread.open if self._hook or self.has_ended else ():
            if other is not self:
                other._others.append((start, now(), self._passes))

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Count as the step's own what it allocated before its monitor opened."""
        for storage in storages:
            self._start -= storage.nbytes()
            if self.device.type == "cpu" or not self.takes_reports:
                self.log.add(storage)  # this allocator will not report the release
            else:
                self._logged.append((now(), storage.nbytes()))

    @property
    def _hook(self) -> BackwardHook | None:
        return None if self._link is None else self._link()

    def link(self) -> BackwardHook:
        if (hook := self._hook) is None:
            hook = BackwardHook(self)
            self._link = weakref.ref(hook, lambda _: _this_thread().close_unawaited())
        return hook

    def follow(self, outputs: Iterable[Tensor]) -> None:
        """Wait for a backward through any of `outputs`."""
        with torch_tensors.no_torch_function():
            for node in {output.grad_fn for output in outputs}:
                if node is not None:
                    node.register_prehook(self.link())

    def allow_for_reader(self, outputs: Iterable[object]) -> None:
        """Log a result as large as `outputs`. As `torch.compile` returns, it mutes a mode for one call."""
        if self._is_logged:
            self._logged.append((now(), (size := bytes_on(self.device, outputs)) - self._unseen_bytes))
            self._unseen_bytes = size

    def note_reached(self) -> None:
        self.allow_for_reader(())
        if self.is_open and not self._thread.depth:
            self.obstacle = self.obstacle or ANOTHER_THREAD
        self.reached = True
        if self.obstacle and not self.has_ended:
            self.step.go_unmeasured(self.obstacle)

    def add_reports(self, reports_for: Callable[[str], torch_profiler.Reports]) -> None:
        if self.takes_reports and len(new := reports_for(self.device.type)):
            self._reports.append(new)
            self._idle_reports += len(new)
            self._reported_bytes += int(new[:, 1].sum())

    def note_activity(self) -> None:
        self._idle_reports, self._logged_when_active = 0, len(self._logged)

    def give_up_if_stale(self) -> None:
        if self._idle_reports + len(self._logged) - self._logged_when_active > MAX_WAITING_REPORTS:
            self.obstacle = "so much else ran between its forward and its backward"

    def end_step(self, start_of_backward: float, retains_graph: bool) -> None:
        self.has_ended = True
        self.has_retained |= retains_graph
        self._passes.add(start_of_backward)
        self.note_busy(start_of_backward)
        if not retains_graph:
            self.close()

    @property
    def is_awaited(self) -> bool:
        """Whether a backward can still reach the step, and be measured."""
        return self.is_open and self._hook is not None and self.obstacle is None

    @property
    def takes_more_calls(self) -> bool:
        return self.is_awaited and not self.has_ended

    def close(self, obstacle: str | None = None) -> None:
        """Stop measuring. With an `obstacle`, a backward that still comes is reported as unmeasured."""
        if self.is_open:
            with self._thread.profiler_stopped():
                self._patch = None
                self.is_open, self.obstacle = False, self.obstacle or obstacle
                self._thread.open.remove(self)
                if self.log.is_open:
                    self.log.close()

    def level(self) -> int | None:
        """The bytes that have been added since the step began, or None if they cannot be read."""
        if allocated := device_memory.allocated(self.device).now:
            return allocated - self._start
        if not self.takes_reports:
            return sum(size for _, size in self._logged) if self._is_logged else None
        _this_thread().collect_reports()
        return self._reported_bytes

    def measurement(self, retains_graph: bool = False, start_of_backward: float = math.inf) -> Measurement:
        """Return what the step has taken so far."""
        if self.is_open:
            _this_thread().collect_reports()
        # Another model's step has a budget of its own, unless one backward runs through both.
        foreign = [(start, end) for start, end, passes in self._others if passes.isdisjoint(self._passes)]
        if self.takes_reports:
            trace = Trace(*self._reports, self._logged, without=foreign)
            return Measurement(trace.peak, trace, retains_graph, start_of_backward)
        record = device_memory.allocated(self.device).most
        peak = record - self._start if record > self._record and not foreign else None
        if self._is_logged:
            trace = Trace(self._logged, without=foreign, is_exact=False)
            return Measurement(peak, trace, retains_graph, start_of_backward)
        is_within_budget = 0 < record <= self._start + (self.step.budget_bytes or math.inf)
        if peak is None and self._gets_no_reports and not is_within_budget:
            cause = f"the allocator of {self.device} reports neither allocations nor its peak"
            self.step.go_unmeasured(cause)
        return Measurement(peak, None, retains_graph, start_of_backward)


class ThreadMonitors:
    """The open monitors of one thread, and the profiler that they share."""

    def __init__(self) -> None:
        self.open: list[MemoryMonitor] = []
        self.depth = 0  # of the forwards, backwards and changes to the profiler that are under way
        self._profiling: contextlib.ExitStack | None = None

    @property
    def is_busy(self) -> bool:
        return self.depth > 0 or torch_engine.in_backward()

    @contextlib.contextmanager
    def profiler_stopped(self) -> Iterator[None]:
        """Hand the reports so far to the monitors. On leaving, profile if any of them still takes reports."""
        self.depth += 1
        try:
            if self._profiling is not None:
                with self._profiling:
                    reports_for, self._profiling = torch_profiler.stop(), None
                for monitor in self.open:
                    monitor.add_reports(reports_for)
            yield
            if any(monitor.takes_reports for monitor in self.open):
                self._profiling = contextlib.ExitStack()
                self._profiling.enter_context(patches.holding(*_YIELDING_TO_THE_USER))
                self._profiling.enter_context(torch_profiler.quiet())
                torch_profiler.start()
        finally:
            self.depth -= 1

    def collect_reports(self) -> None:
        if self._profiling is not None:
            with self.profiler_stopped():
                pass

    def close_unawaited(self) -> None:
        if not self.is_busy:
            for monitor in [monitor for monitor in self.open if not monitor.is_awaited]:
                monitor.close()


def _this_thread() -> ThreadMonitors:
    if context.monitors is None:
        context.monitors = ThreadMonitors()
    return context.monitors


@contextlib.contextmanager
def running(*monitors: MemoryMonitor) -> Iterator[None]:
    """A context for a forward or backward of the steps of `monitors`, in which no step ends."""
    thread = _this_thread()
    thread.depth += 1
    try:
        yield
    finally:
        thread.depth -= 1
        drop_stale_steps(*monitors)


def drop_stale_steps(*active: MemoryMonitor) -> None:
    """Empty the profiler's list, and give up the steps that have waited too long for a backward."""
    if (thread := context.monitors) and thread.open and not thread.is_busy:
        thread.collect_reports()
        for monitor in active:
            monitor.note_activity()
        for monitor in thread.open:
            monitor.give_up_if_stale()
        thread.close_unawaited()


def _after_fork() -> None:
    for monitor in list(_this_thread().open):
        monitor.close("the process forked between its forward and its backward")


def _give_the_profiler_up(*_: object) -> None:
    with (thread := _this_thread()).profiler_stopped():
        for monitor in thread.open:
            monitor.takes_reports = False


def _run_backward(backward: torch_engine.BackwardPass) -> Any:
    """Run a backward pass, and then finish each step that it reached."""
    thread = _this_thread()
    if thread.is_busy:
        return backward.run()
    start = now()
    is_part_of_forward = backward.builds_graph and not backward.accumulates  # as a gradient penalty is
    awaited = [monitor.step for monitor in thread.open if monitor.takes_more_calls]
    with running():
        try:
            with awaited[-1].around_backward(is_part_of_forward) if awaited else contextlib.nullcontext():
                result = backward.run()
        except torch.OutOfMemoryError as error:
            # A step that backward has yet to reach holds its activations all the same.
            for monitor in [m for m in thread.open if m.reached or m.takes_more_calls]:
                monitor.close()
                monitor.step.run_out_of_memory(error)
            raise
        finally:
            reached = [monitor for monitor in thread.open if monitor.reached and not monitor.obstacle]
            if reached:
                thread.collect_reports()
            for monitor in reached:
                monitor.reached = False
                monitor.note_activity()
                if not is_part_of_forward:
                    monitor.end_step(start, backward.retains_graph)
    for monitor in reached:
        if is_part_of_forward:  # the backward of a gradient need not pass through the model's outputs
            monitor.follow(gradient for gradient in result if gradient is not None)
        tell = monitor.step.check if is_part_of_forward else monitor.step.finish
        measured = monitor.measurement(backward.retains_graph or monitor.has_retained, start)
        tell(measured._replace(accumulates=backward.accumulates))
    return result


_YIELDING_TO_THE_USER = torch_profiler.before_any_start(_give_the_profiler_up)
_AROUND_BACKWARD = torch_engine.around_backward(_run_backward)
if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork)
