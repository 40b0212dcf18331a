"""What is under way on this thread: the one place for state that lasts for a call or a step."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fxstruct._compat.patches import Interceptor
    from fxstruct._compat.sharding import UnitWatcher
    from fxstruct._planner.model.cost import Rates
    from fxstruct._runtime.blocks import Wrap
    from fxstruct._runtime.call import Call
    from fxstruct._runtime.limiter import Limiter
    from fxstruct._runtime.monitor import ThreadMonitors
    from fxstruct._runtime.rehearsal import Rehearsal
    from fxstruct._runtime.step import Step
    from fxstruct._runtime.tiled_blocks import TiledCall
    from fxstruct._tape.calling import Observer
    from fxstruct._tape.offload import Link
    from fxstruct._tape.recording import Recording
    from fxstruct._trace.tracer import Tracer


class Context(threading.local):
    """Each field is set around the code that it describes, by `setting`."""

    recording: "Recording | None" = None  # of the outermost region or limited call
    observer: "Observer | None" = None  # takes over regions, as the tracer and `verify` do
    rehearsal: "Rehearsal | None" = None  # has the limiters that `verify` runs in place of the real ones
    step: "Step | None" = None  # whose call of a model or a graph is running
    call: "Call | None" = None  # that call
    link: "Link | None" = None  # to the host, if that step may offload
    rates: "Rates | None" = None  # that `explain` plans by
    wrappers: "Mapping[tuple[int, str], Wrap]" = MappingProxyType({})  # by a module's id and its method
    takes_over_checkpoints: bool = False  # a plan decides what stock checkpoints keep
    is_in_block: bool = False  # a graph that Dynamo hands over now is a limited model's block
    tiled_call: "TiledCall | None" = None  # the block that Dynamo is running in tiles
    latest_limiter: "Callable[[], Limiter | None]" = staticmethod(lambda: None)  # weak; of a backend by name
    monitors: "ThreadMonitors | None" = None  # of the steps that are being measured; it stays once made
    interceptor: "Interceptor | None" = None  # makes each call of a custom Function
    aliased_call: tuple[Any, object] | None = None  # the `ctx` of one that is about to run, and its patch
    unit_watchers: "tuple[UnitWatcher, ...]" = ()  # are told what FSDP2 and ZeRO-3 do, innermost first
    tracer: "Tracer | None" = None  # of the `transform` that is tracing
    activities: list[str] | None = None  # the slow work that `progress` shows, outermost first
    shard_sizes: list[int] | None = None  # examples in each shard, from DataParallel's scatter to its gather

    @contextlib.contextmanager
    def setting(self, **fields: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in fields}
        try:
            vars(self).update(fields)
            yield
        finally:
            vars(self).update(before)


context = Context()
