"""What fxstruct raises, warns and logs."""

import difflib
import linecache
import logging
import os
import re
import sys
import sysconfig
import threading
import traceback
import warnings
from collections.abc import Hashable, Iterable
from types import CodeType, FrameType

from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._config import MOST_LISTED

logger = logging.getLogger("fxstruct")
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")
_OURS = os.path.dirname(__file__) + os.sep, *(os.path.join(folder, "torch", "") for folder in _INSTALLED)
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_traced_lines = WeakIdKeyDictionary()  # by code, which has no hash if Dynamo has put a dict in its constants


class Error(RuntimeError):
    """The base of every error that fxstruct raises."""


class OptionError(Error, ValueError):
    """An option, selector or budget that makes no sense."""


class StructureError(Error):
    """An object that cannot be taken apart, rebuilt or matched with another."""


class TraceError(Error):
    """A program that one static graph cannot express."""


class ReplayError(Error):
    """A value that backward needs and that cannot be recomputed as it was."""


class BudgetError(Error):
    """A budget below the lowest peak that the planner found."""

    def __init__(self, message: str, budget_bytes: int = 0, lowest_peak_bytes: int = 0) -> None:
        super().__init__(message)
        self.budget_bytes = budget_bytes
        self.lowest_peak_bytes = lowest_peak_bytes


class MemoryUseWarning(UserWarning):
    """Results are right, but memory use may be higher than asked for."""


def _distance_from_the_user(frame: FrameType) -> int:
    """0 for the user's own code, 1 for a library, and 2 for fxstruct, torch and Python's own modules."""
    package = str(frame.f_globals.get("__name__", "torch")).partition(".")[0]  # FX's code has no name
    if package in ("fxstruct", "torch") or package in sys.stdlib_module_names:
        return 2
    return int(frame.f_code.co_filename.startswith(_INSTALLED))


def _stacks() -> list[FrameType]:
    """This thread's frames, then the main thread's: on a GPU, backward has a thread of its own."""
    # A variable that held a frame of this call would make a cycle, and keep the callers' tensors alive.
    threads = threading.get_ident(), threading.main_thread().ident or 0
    return [
        frame for top in map(sys._current_frames().get, threads) for frame, _ in traceback.walk_stack(top)
    ]


def _place_of(frame: FrameType) -> tuple[str, int, str | None]:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")


def users_line() -> str:
    """The innermost running line of the user's or a library's code, as `file.py:12`.

    In a graph that `show_lines_of` was given, it is the line that the running node was traced from.
    """
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if (traced := _traced_lines.get(frame.f_code)) is not None:
            frames = _FRAME.findall(traced.get(linecache.getline(file, line).split()[0], ""))
            file, line = next((f for f in reversed(frames) if not f[0].startswith(_OURS)), ("", 0))
        elif _distance_from_the_user(frame) == 2:
            continue
        return f"{os.path.basename(file)}:{line}" if file else ""
    return ""


def show_lines_of(code: CodeType, stack_traces: dict[str, str]) -> None:
    """Note where the nodes of a graph's generated `code` came from, by their names."""
    _traced_lines[code] = stack_traces


def warn(message: str) -> None:
    """Give a `MemoryUseWarning` at the user's line, even if another model has given the same text."""
    logger.info("%s", message)
    place = _place_of(min(_stacks(), key=_distance_from_the_user))
    warnings.warn_explicit(f"fxstruct: {message}", MemoryUseWarning, *place)


def warn_once(seen: set[Hashable], cause: Hashable, message: str) -> None:
    """Warn unless `seen`, which belongs to one region or one backend, already holds `cause`."""
    if cause not in seen:
        seen.add(cause)
        warn(message)


def near_matches(wanted: str, known: Iterable[str]) -> str:
    """A sentence that suggests what `wanted` may have meant."""
    names = list(dict.fromkeys(known))
    close = difflib.get_close_matches(wanted, names, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not names:
        return "There is nothing to choose from."
    return f"Choose from {', '.join(map(repr, names[:MOST_LISTED]))}{', ...' if names[MOST_LISTED:] else ''}."


def reject_unknown(options: Iterable[object], known: Iterable[str], owner: str) -> None:
    """Raise for the first of `options` that is not `known`."""
    names = list(known)
    for option in options:
        if option not in names:
            raise OptionError(f"{owner} has no option {option!r}. {near_matches(str(option), names)}")
