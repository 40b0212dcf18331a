"""The allocators' reports of each allocation and release, in every supported release.

Only a profiler receives them, and the CPU allocator keeps no statistics of its own. The legacy profiler
is local to a thread and to the backward passes that it starts. With operators left out, it is cheap.
"""

import contextlib
import ctypes
import functools
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from fxstruct._compat.lookup import on_first_use
from fxstruct._compat.patches import SharedPatch, notifying

__getattr__ = on_first_use(
    __name__,
    "measuring a step",
    profiler_c="torch._C._profiler:",
    is_enabled="torch._C._autograd:_profiler_enabled",
    enable="torch._C._autograd:_enable_profiler_legacy",
    disable="torch._C._autograd:_disable_profiler_legacy",
    record_operators="torch._C._autograd:_enable_record_function",
    kineto_front="torch.autograd.profiler:",
    legacy_front="torch.autograd.profiler_legacy:",
)
_this = sys.modules[__name__]

Reports = NDArray[np.float64]  # a row for each: the reading of `now`, and the bytes gained
_ERRORS_ONLY = 2

# What c10::getTime reads: the C++ library's steady clock on Windows and macOS, and elsewhere the epoch's.
if sys.platform == "win32":
    _nanoseconds = time.perf_counter_ns
elif sys.platform == "darwin":
    _nanoseconds = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC_RAW)
else:
    _nanoseconds = time.time_ns


def now() -> float:
    """The clock that the allocators' reports are stamped with, in microseconds."""
    return _nanoseconds() / 1000


def is_taken() -> bool:
    """Whether a profiler is running. A thread can have only one."""
    return bool(_this.is_enabled() or _this.kineto_front._is_profiler_enabled)


def start() -> None:
    profiler = _this.profiler_c
    memory_only = (False, True, False, False, False)
    config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *memory_only, profiler._ExperimentalConfig())
    _this.enable(config)
    _this.record_operators(False)


def stop() -> Callable[[str], Reports]:
    """Returns a function that gives the reports for "cpu" or "cuda"."""
    _this.record_operators(True)
    threads = _this.disable() if _this.is_enabled() else ()  # an interrupt may have come before the start
    events = [event for thread in threads for event in thread]

    def reports(device_type: str) -> Reports:
        sizes = (e.cpu_memory_usage() if device_type == "cpu" else e.cuda_memory_usage() for e in events)
        rows = ((event.start_us(), size) for event, size in zip(events, sizes, strict=True) if size)
        return np.fromiter(rows, np.dtype((np.float64, 2)))

    return reports


@functools.cache
def gets_reports(device: torch.device) -> bool:
    """Whether an allocation is reported, and stamped by `now`. cudaMallocAsync, for one, reports nothing.

    No profiler may be running.
    """
    if device.type not in ("cpu", "cuda"):
        return False
    before = now()
    try:
        start()
        torch.UntypedStorage(1, device=device)
    finally:
        reports = stop()(device.type)
    return bool(len(reports)) and before <= reports[0, 0] <= now()


@functools.cache
def _log_level() -> ctypes.c_int:
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except (OSError, ValueError):  # a build that logs through glog
        return ctypes.c_int()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """While profiled, the CPU allocator prints a complaint when it frees an older block, as any step does."""
    level = _log_level()
    before = level.value
    level.value = max(before, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = min(before, level.value)  # another thread may have been quiet first, and left


def before_any_start(notify: Callable[..., None]) -> tuple[SharedPatch, SharedPatch]:
    """Patches under which `notify` is called before the user's own profiler starts, on its thread."""
    return (
        notifying(lambda: _this.kineto_front, "_enable_profiler", notify),
        notifying(lambda: _this.legacy_front, "_enable_profiler_legacy", notify),
    )
