"""Deferring the wide results of one call, and tiling its large blocks, as its thresholds say."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fxstruct._planner.model.cost import ample_tile
from fxstruct._planner.model.operator_trace import OperatorTrace
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._runtime.blocks import following_blocks
from fxstruct._runtime.call import Call
from fxstruct._runtime.tiled_blocks import BlockTiling
from fxstruct._tiling.deferred import DeferredTensor, deferring
from fxstruct._tiling.deferred.policy import Policy
from fxstruct._tiling.deferred.whole import make_whole


@contextlib.contextmanager
def tiling(
    call: Call,
    thresholds: Thresholds,
    trace: OperatorTrace,
    begin: Callable[[str], None] | None,
    tiles_blocks: bool = True,
) -> Iterator[Policy | None]:
    """Follow the call's blocks with `begin`, and note in `trace` what is tiled."""
    launcher = call.launcher(2, thresholds.tile, ample_tile(call.device))
    if call.tiles and tiles_blocks:
        blocks = BlockTiling(thresholds, launcher, trace.tiled).following(call, begin)
    else:
        blocks = following_blocks(call.blocks, begin, call.backend)
    if not call.tiles:
        with blocks:
            yield None
        return
    with blocks, deferring(thresholds.wide, launcher, frozenset(thresholds.wasted)) as policy:
        trace.chains.append(policy.made_whole)  # which goes on filling after the call
        yield policy
    trace.deferred += policy.widths
    trace.declined |= policy.declined
    trace.wasted |= policy.wasted()


def whole_tensors(values: Sequence[Any]) -> list[Any]:
    """The outputs of a graph, for a caller that may not be given a deferred tensor."""
    reader = "the caller, without defer=True,"
    return [make_whole(value, reader) if type(value) is DeferredTensor else value for value in values]
