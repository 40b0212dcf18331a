"""What fxstruct raises, warns and logs."""

import difflib
import logging
import sys
import warnings
from collections.abc import Hashable, Iterable

from fxstruct._config import MOST_LISTED

logger = logging.getLogger("fxstruct")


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


def warn(message: str) -> None:
    """Give a `MemoryUseWarning`, even if another model has given the same text."""
    logger.info("%s", message)
    frame = sys._getframe(3)
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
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
