"""What is under way on this thread: the one place for state that lasts for a call or a step."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxstruct._call.calling import Observer
    from fxstruct._runtime.step import Step
    from fxstruct._tape.recording import Recording


class Context(threading.local):
    """Each field is set around the code that it describes, by `setting`."""

    recording: "Recording | None" = None  # of the outermost region or limited call
    observer: "Observer | None" = None  # takes over regions, as the tracer and `verify` do
    step: "Step | None" = None  # whose call of a model or a graph is running

    @contextlib.contextmanager
    def setting(self, **fields: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in fields}
        try:
            vars(self).update(fields)
            yield
        finally:
            vars(self).update(before)


context = Context()
