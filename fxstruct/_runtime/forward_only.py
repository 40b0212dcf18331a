"""Calls with no gradients. Each is a step with no backward, in which only tiling can save memory.

A call is measured, and a result is deferred if it would not fit in what is left. A call that an earlier
one shows to be small runs as it is, because `generate` makes thousands.
"""

import contextlib
import dataclasses
import functools
import math
import operator
from collections import UserDict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct import _config
from fxstruct._compat import torch_tensors
from fxstruct._planner.model.cost import ample_tile
from fxstruct._planner.model.operator_trace import TiledBlocks
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._runtime.blocks import announcing
from fxstruct._runtime.budget import MemoryBudget, StepBudget
from fxstruct._runtime.call import Call
from fxstruct._runtime.controller import MAX_KINDS, MAX_PROFILES, Finished, Result, StepSignature
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.step import Runtime, Step
from fxstruct._runtime.tiled_blocks import BlockTiling
from fxstruct._structure import tensors_in
from fxstruct._tiling.deferred import deferring
from fxstruct._tiling.deferred.mode import not_deferring
from fxstruct._tiling.deferred.policy import WholeChain
from fxstruct._tiling.function import EagerLauncher

# Float32 copies beside a wide result when there are no gradients: the cast and its log-softmax.
_FORWARD_COPIES = 2
# Copies of its input that a block may hold at once when there are no gradients.
_FORWARD_BLOCK_COPIES = 12


def signature_of(path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepSignature:
    """Its size lists the elements of each tensor, each integer, and the items of all other data together.

    It is taken for every token, so it looks into objects such as a cache only if there is no other tensor.
    """
    kind: list[Hashable] = [path, *kwargs]
    counts, has_tensors, pending, seen = [], False, [*args, *kwargs.values()], set()
    other = 0
    for value in pending:
        if value is None or value is True or value is False:
            kind.append(value)
        elif isinstance(value, Tensor):
            counts.append(value.numel())
            has_tensors = True
        elif isinstance(value, int):
            counts.append(abs(value))
            kind.append(value > 0)  # none may mean all
        elif isinstance(value, (str, bytes)):
            other += len(value)
        elif isinstance(value, np.ndarray):
            other += value.size
        elif isinstance(value, (tuple, list, dict, UserDict)) and id(value) not in seen:
            seen.add(id(value))
            other += len(value)
            pending += value if isinstance(value, (tuple, list)) else value.values()
    if not has_tensors:
        counts += (tensor.numel() for tensor in tensors_in(pending))
    return StepSignature((*kind, len(counts)), (*counts, other))


def whole_copies(dtype: torch.dtype) -> int:
    """The bytes that a wide result of `dtype` takes if it is not tiled, in multiples of its own."""
    return 1 + _FORWARD_COPIES * max(1, torch.float32.itemsize // dtype.itemsize)


class _Seen(NamedTuple):
    """What the measured calls of one kind have shown."""

    small: tuple[tuple[float, ...], ...] = ()  # sizes up to which a call is small
    widest: float = math.inf  # bytes: a call has gone over with a wider result whole


_UNSEEN = _Seen()


class ForwardCalls:
    """Those of one model. They have a runtime of their own, since they come in the midst of other steps."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._runtime, self._seen = Runtime(budget), dict[Hashable, _Seen]()

    def is_small(self, signature: StepSignature) -> bool:
        for bounds in self._seen.get(signature.kind, _UNSEEN).small:
            if all(map(operator.le, signature.size, bounds)):
                return True
        return False

    def forget_sizes(self) -> None:
        """For when the budget may have shrunk."""
        self._seen = {kind: seen._replace(small=()) for kind, seen in self._seen.items()}

    @contextlib.contextmanager
    def calling(self, call: Call, budget: StepBudget) -> Iterator[None]:
        """Around one call that is not known to be small."""
        with torch_tensors.no_torch_function():
            signature = signature_of(call.path, *call.arguments)
        seen = self._seen.get(signature.kind, _UNSEEN)
        make_executor = functools.partial(ForwardExecutor, whole_copies(call.dtype), seen.widest)
        step = Step(self._runtime, call, budget, signature, make_executor)
        executor = cast(ForwardExecutor, step.executor)
        with step.calling(call):
            with contextlib.nullcontext() if call.is_traced else executor.following(call):
                yield
            measurement = step.monitor.measurement()
        step.monitor.close()
        if len(self._seen) >= MAX_KINDS and signature.kind not in self._seen:
            self._seen.clear()
        self._seen[signature.kind] = executor.updated(seen, signature.size, measurement)
        step.finish(measurement)


class ForwardExecutor:
    needs_trace, around_backward = True, contextlib.nullcontext[bool]

    def __init__(self, copies: int, widest: float, step: Step) -> None:
        assert step.aim is not None
        self._step, self._room, self._copies, self._widest = step, step.aim, copies, widest
        self._deferred = self._declined = 0  # the bytes of the widest result of each sort
        self._whole: WholeChain | None = None  # the widest that was made whole
        self.tiled = TiledBlocks()

    @contextlib.contextmanager
    def following(self, call: Call) -> Iterator[None]:
        if not call.tiles:
            yield
            return
        monitor, room = self._step.monitor, max(self._room, _config.LEAST_TILING_BUDGET)
        launcher = EagerLauncher(2, Thresholds.first(room).tile, ample_tile(self._step.device))

        def wide_bytes() -> int:
            left = room - (monitor.level() or 0)  # less what the call holds by now, such as a cache
            return int(max(min(left / self._copies, self._widest), _config.NARROWEST_SHARE * room))

        def begin_block(block: str) -> None:
            if not block:
                policy.wide_bytes = wide_bytes()

        def begin_encoder(name: str) -> None:
            """Torch's encoder zeroes padded positions on its fast path, which a mode or hook turns off."""
            if name:
                encoding.enter_context(not_deferring())
            else:
                encoding.close()

        hidden = max(room // _FORWARD_BLOCK_COPIES, _config.SMALLEST_TILED_BLOCK)
        modules = call.module.named_modules()
        encoders = {f".{n}": m for n, m in modules if isinstance(m, nn.TransformerEncoder)}
        blocks = {name: m for name, m in call.blocks.items() if not isinstance(m, nn.TransformerEncoderLayer)}
        with (
            announcing(encoders, begin_encoder, inside_hooks=True),
            BlockTiling(Thresholds(0, 0, hidden), launcher, self.tiled).following(
                dataclasses.replace(call, blocks=blocks, backend=None), begin_block
            ),
            deferring(wide_bytes(), launcher) as policy,
            contextlib.ExitStack() as encoding,
        ):
            yield
        self._whole = max(policy.made_whole.values(), default=None)
        self._deferred, self._declined = max(policy.widths, default=0), max(policy.declined, default=0)

    def updated(self, seen: _Seen, size: tuple[int, ...], measurement: Measurement) -> _Seen:
        peak = measurement.peak or (measurement.trace.peak if measurement.trace else 0)
        whole = max(1, peak + self._copies * self._deferred, self._copies * self._declined)
        ratio = _config.SMALL_CALL_SHARE * self._room / whole
        widest = self._declined * 9 // 10 if peak > self._room and self._declined else self._widest
        small = tuple(count * math.sqrt(ratio) for count in size)  # anything may grow as fast as the square
        return _Seen(((small,) if ratio >= 1 else ()) + seen.small[:MAX_PROFILES], widest)

    def report(self) -> None:
        return None

    def result(self, measurement: Measurement) -> Result:
        return Finished(measurement.peak)

    def explain_peak(self) -> str:
        return str(self._whole or "It was a call with no gradients, in which only wide results can be tiled")
