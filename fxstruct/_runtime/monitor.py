"""Measuring a step from its first forward to the end of the backward that reaches it.

The user's profiler always comes first, and the allocator's peak statistics are read but never reset.
"""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_profiler, torch_tensors
from fxstruct._config import MAX_MISSED_BACKWARDS
from fxstruct._runtime import device_memory
from fxstruct._runtime.trace import Trace, now
from fxstruct._structure.storages import StorageLog


class Measurement(NamedTuple):
    peak: int | None  # None if the allocator could not be read
    trace: Trace | None
    retains_graph: bool
    start_of_backward: float


class Listener(Protocol):
    """The step that a monitor reports to."""

    def finish(self, measurement: Measurement) -> None:
        """A backward has ended the step."""

    def run_out_of_memory(self) -> None: ...


class _Thread(threading.local):
    def __init__(self) -> None:
        self.monitors: list[MemoryMonitor] = []
        self.profiling: contextlib.ExitStack | None = None
        self.depth = 0  # of forwards and backwards under way


_thread = _Thread()


class BackwardHook:
    """Tells a monitor that backward has reached its step. Only that step's autograd graph holds it."""

    def __init__(self, monitor: "MemoryMonitor") -> None:
        self._monitor = weakref.ref(monitor)

    def __call__(self, *gradients: object) -> None:
        if monitor := self._monitor():
            monitor.reached = True


class MemoryMonitor:
    """Measures one step on one thread, and tells it the result after each backward that reaches it.

    Without `needs_trace`, the profiler stays off if the device's own statistics can show that the step
    took no more than `enough` bytes.
    """

    def __init__(self, device: torch.device, step: Listener, needs_trace: bool, enough: float) -> None:
        self.device, self._step = device, step
        self.reached = False
        self.is_open = True
        self.has_ended = False
        self.passed_over = 0
        self._passes: set[float] = set()  # the start of each backward that has reached it
        self._others: list[tuple[float, float, set[float]]] = []  # other steps' spans and passes
        self._link: Callable[[], BackwardHook | None] = lambda: None
        self._start, self._record = device_memory.allocated(device)
        has_statistics = not needs_trace and 0 < self._record <= self._start + enough
        _stop_profiling()
        traceable = device.type in torch_profiler.DEVICE_TYPES and not torch_profiler.is_taken()
        self.reports: torch_profiler.Reports | None = [] if traceable and not has_statistics else None
        logged: torch_profiler.Reports = []
        self._logged, self.log = logged, StorageLog(device, lambda size: logged.append((now(), size)))
        self._is_logged = needs_trace and not traceable
        if self._is_logged:
            self.log.open()
        _AROUND_BACKWARD.__enter__()
        _thread.monitors.append(self)
        _start_profiling()

    def note_busy(self, start: float) -> None:
        """Have other open steps leave out the time since `start`, which went to this one."""
        for other in _thread.monitors if self._link() or self.has_ended else ():
            if other is not self:
                other._others.append((start, now(), self._passes))

    def adopt(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Count as the step's own what it allocated before its monitor opened."""
        for storage in storages:
            self._start -= storage.nbytes()
            if self.device.type == "cpu" or self.reports is None:
                self.log.add(storage)  # this allocator will not report the release
            else:
                self.reports.append((now(), storage.nbytes()))

    def link(self) -> BackwardHook:
        if (link := self._link()) is None:
            link = BackwardHook(self)
            self._link = weakref.ref(link, _close_unreachable)
        return link

    def follow(self, outputs: Iterable[Tensor]) -> None:
        """Wait for a backward through any of `outputs`."""
        with torch_tensors.no_torch_function():
            for node in {output.grad_fn for output in outputs}:
                if node is not None:
                    node.register_prehook(self.link())

    @property
    def is_awaited(self) -> bool:
        """Whether a backward can still reach the step, and is likely to."""
        return self.is_open and self._link() is not None and self.passed_over < MAX_MISSED_BACKWARDS

    @property
    def takes_more_calls(self) -> bool:
        return self.is_awaited and not self.has_ended

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            _stop_profiling()
            _thread.monitors.remove(self)
            _AROUND_BACKWARD.__exit__()
            if self.log.is_open:
                self.log.close()
            _start_profiling()

    def measurement(self, retains_graph: bool = False, start_of_backward: float = math.inf) -> Measurement:
        """Return what the step has taken so far."""
        if self.is_open:
            _stop_profiling()
            _start_profiling()
        # Another model's step has a budget of its own, unless one backward runs through both.
        foreign = [(start, end) for start, end, passes in self._others if passes.isdisjoint(self._passes)]
        if self.reports is not None:
            trace = Trace(self.reports + self._logged, without=foreign)
            return Measurement(trace.peak, trace, retains_graph, start_of_backward)
        record = device_memory.allocated(self.device).most
        return Measurement(
            record - self._start if record > self._record and not foreign else None,
            Trace(self._logged, without=foreign, is_exact=False) if self._is_logged else None,
            retains_graph,
            start_of_backward,
        )


@contextlib.contextmanager
def in_forward() -> Iterator[None]:
    """A context in which no step ends. On leaving, close the monitors that no backward can reach."""
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
        _close_unreachable()


def _close_unreachable(_: object = None) -> None:
    if not _thread.depth and not torch_engine.in_backward():
        for monitor in [monitor for monitor in _thread.monitors if not monitor.is_awaited]:
            monitor.close()


def _start_profiling() -> None:
    if _thread.profiling is None and any(monitor.reports is not None for monitor in _thread.monitors):
        _thread.profiling = contextlib.ExitStack()
        for context in (*_YIELDING_TO_THE_USER, torch_profiler.quiet()):
            _thread.profiling.enter_context(context)
        torch_profiler.start()


def _stop_profiling() -> None:
    if _thread.profiling is not None:
        with _thread.profiling:
            _thread.profiling, reports = None, torch_profiler.stop()
        for monitor in _thread.monitors:
            if monitor.reports is not None:
                monitor.reports += reports(monitor.device.type)


def _give_the_profiler_up(*_: object) -> None:
    _stop_profiling()
    for monitor in _thread.monitors:
        monitor.reports = None


def _run_backward(run: Callable[[], Any], retains_graph: bool, builds_graph: bool) -> Any:
    """Run a backward pass, and then finish each step that it reached."""
    if _thread.depth or torch_engine.in_backward():
        return run()
    start = now()
    with in_forward():
        try:
            result = run()
        except torch.OutOfMemoryError:
            # A step that backward has yet to reach holds its activations all the same.
            for monitor in [m for m in _thread.monitors if m.reached or m.takes_more_calls]:
                monitor.close()
                monitor._step.run_out_of_memory()
            raise
        finally:
            # The gradient that a penalty takes is part of forward.
            ended = [monitor for monitor in _thread.monitors if monitor.reached and not builds_graph]
            for monitor in _thread.monitors:
                monitor.passed_over = 0 if monitor.reached else monitor.passed_over + (not builds_graph)
                monitor.reached = False
            for monitor in ended:
                monitor.has_ended = True
                monitor._passes.add(start)
                monitor.note_busy(start)
                if not retains_graph:
                    monitor.close()
    for monitor in ended:
        monitor._step.finish(monitor.measurement(retains_graph, start))
    return result


_YIELDING_TO_THE_USER = torch_profiler.before_any_start(_give_the_profiler_up)
_AROUND_BACKWARD = torch_engine.around_backward(_run_backward)
