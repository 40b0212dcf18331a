"""Living beside the user's own dispatch modes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fxstruct._compat import torch_modes
from fxstruct._structure import tensors_in


@contextlib.contextmanager
def stacked(modes: list[Any]) -> Iterator[None]:
    """Run with exactly `modes` active. The first is the last to see each operator."""
    before = torch_modes.dispatch_modes()
    try:
        torch_modes.restack(modes)
        yield
    finally:
        torch_modes.restack(before)


def without(mode: torch_modes.QuietMode) -> contextlib.AbstractContextManager[None]:
    return stacked([other for other in torch_modes.dispatch_modes() if other is not mode])


class _CallLog(torch_modes.QuietMode):
    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, result))
        return result


def run_observed(modes: list[Any], run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Let `modes` watch a replayed call, so that counters count it, but not change its result.

    What they did to the original call is already on the tape.
    """
    log = _CallLog()
    with stacked([log, *modes]):
        result = run(*args, **kwargs)
    if len(log.calls) == 1:
        op, seen_args, seen_result = log.calls[0]
        if op is run and _fingerprint(args, result) == _fingerprint(seen_args, seen_result):
            return result
    return run(*args, **kwargs)


def _fingerprint(args: Any, result: object) -> tuple[list[int], list[object]]:
    scalars: list[object] = [arg for arg in args if isinstance(arg, (int, float, complex))]
    return list(map(id, tensors_in([args, result]))), scalars
