"""Saying what is going on, once it has taken a while: on a terminal in place, and elsewhere in the log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from fxstruct._errors import logger

QUIET_SECONDS, TICK_SECONDS = 2.0, 0.5

_thread = threading.local()


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Activities nest. The innermost is shown, with the time since the outermost began."""
    activities: list[str] = vars(_thread).setdefault("activities", [])
    activities.append(activity)
    try:
        with _reporting(activities) if len(activities) == 1 else contextlib.nullcontext():
            yield
    finally:
        activities.pop()


@contextlib.contextmanager
def _reporting(activities: list[str]) -> Iterator[None]:
    done = threading.Event()
    reporter = threading.Thread(
        target=_report, args=(activities, done), name="fxstruct-progress", daemon=True
    )
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def _report(activities: list[str], done: threading.Event) -> None:
    start, stream, shown = time.monotonic(), sys.stderr, ""
    on_terminal = stream is not None and stream.isatty()
    done.wait(QUIET_SECONDS)
    while not done.is_set():
        activity, seconds = activities[-1], time.monotonic() - start
        if on_terminal:
            print(f"\r\x1b[Kfxstruct: {activity}, {seconds:.0f} s", end="", file=stream, flush=True)
        elif activity != shown:
            logger.info("%s, after %.0f s", activity, seconds)
        shown = activity
        done.wait(TICK_SECONDS)
    if on_terminal and shown:
        print("\r\x1b[K", end="", file=stream, flush=True)
