"""Saying what is going on, once it has taken a while: on a terminal in place, and elsewhere in the log."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from fxstruct._context import context
from fxstruct._errors import logger

QUIET_SECONDS = 2.0  # work that ends sooner shows nothing


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Report `activity` while the body runs. The innermost is shown, with the outermost's time."""
    activities, done = context.activities or [], threading.Event()
    with context.setting(activities=activities), contextlib.ExitStack() as cleanup:
        activities.append(activity)
        cleanup.callback(activities.pop)
        if len(activities) == 1:
            reporter = threading.Thread(None, _report, "fxstruct-progress", (activities, done), daemon=True)
            reporter.start()
            cleanup.callback(reporter.join)
            cleanup.callback(done.set)
        yield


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
        done.wait(1)  # it shows whole seconds
    if on_terminal and shown:
        print("\r\x1b[K", end="", file=stream, flush=True)
