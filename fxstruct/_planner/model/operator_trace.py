"""What a profiling step did: its operators, their results, and when backward asked for them."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxstruct._compat import torch_autograd, torch_engine
from fxstruct._compat.torch_ops import name_of
from fxstruct._compat.torch_tensors import is_parameter, owner_of
from fxstruct._config import SMALLEST_OFFLOAD
from fxstruct._planner.model.cost import Effort, LoopCost, effort_of, loop_cost
from fxstruct._planner.model.memory_trace import now
from fxstruct._tape.executor import OpCall
from fxstruct._tiling.deferred.policy import Start, WholeChain

_PADDING = 16  # columns, under which attention pads a mask

SaveKey = tuple[int, int]  # a saved tensor's section, and its place among those saved there


class Entry(NamedTuple):
    """One operator of forward. Buffers are numbered, and a storage gets a new number at each write."""

    op: object
    name: str
    section: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    places: tuple[int, ...]  # of each write, among the results and then the written arguments
    overwrites: tuple[int, ...]
    effort: Effort
    repeatable: bool
    end: float
    nbytes: int  # of its results
    loop: LoopCost | None
    source: str  # the user's line, where that was looked up
    seconds: float = 0.0  # of its effort, once the device's rates are known


class Request(NamedTuple):
    """Backward's call for one saved tensor, which may have had to be recomputed."""

    key: SaveKey
    buffer: int | None  # None for a tensor from outside the step
    position: int  # the number of operators before it was saved
    node: int
    is_compiled: bool  # that node runs a whole compiled backward
    start: float
    end: float


@dataclasses.dataclass
class TiledBlocks:
    """Which whole blocks ran in tiles."""

    inputs: list[int] = dataclasses.field(default_factory=list)  # the bytes of each tiled block's input
    saved_bytes: int = 0  # that those blocks would have saved for backward
    declined: int = 0  # the bytes of the largest input of a block that ran whole
    obstacles: dict[str, None] = dataclasses.field(default_factory=dict)  # why something stayed whole


@dataclasses.dataclass
class OperatorTrace:
    start: float
    entries: list[Entry] = dataclasses.field(default_factory=list)
    stamps: list[torch.Event] = dataclasses.field(default_factory=list)  # after each entry, on a GPU
    sizes: list[int] = dataclasses.field(default_factory=list)  # by buffer
    sections: list[str] = dataclasses.field(default_factory=list)  # the block that each is, or ""
    segment_starts: set[int] = dataclasses.field(default_factory=set)  # entries
    boundaries: list[frozenset[int]] = dataclasses.field(default_factory=list)  # alive after each block
    requests: list[Request] = dataclasses.field(default_factory=list)
    released: dict[int, int] = dataclasses.field(default_factory=dict)  # after how many entries
    outlasting: set[int] = dataclasses.field(default_factory=set)  # held by Python to the end of backward
    saved: set[int] = dataclasses.field(default_factory=set)
    kept: set[int] = dataclasses.field(default_factory=set)  # in this step
    offloaded: set[int] = dataclasses.field(default_factory=set)  # of those kept
    fixed: set[int] = dataclasses.field(default_factory=set)  # kept in every step
    unit_results: set[int] = dataclasses.field(default_factory=set)  # kept or offloaded in every step
    in_regions: set[int] = dataclasses.field(default_factory=set)  # made and let go inside marked regions
    constant: set[int] = dataclasses.field(default_factory=set)  # as large on any amount of data
    square: set[int] = dataclasses.field(default_factory=set)  # that may hold all pairs of positions
    deferred: list[int] = dataclasses.field(default_factory=list)  # the bytes of each deferred tensor
    declined: set[int] = dataclasses.field(default_factory=set)  # the bytes of results too small to defer
    wasted: dict[Start, WholeChain] = dataclasses.field(default_factory=dict)  # deferred, and made whole
    tiled: TiledBlocks = dataclasses.field(default_factory=TiledBlocks)
    chains: list[dict[Start, WholeChain]] = dataclasses.field(default_factory=list)  # made whole, by call
    renewed_bytes: int = 0  # of the weights that forward has allocated anew, as a cast does
    returns_deferred: bool = False
    is_quadratic: bool = False  # it holds scores for each pair of positions

    @property
    def repeated_seconds(self) -> float:
        """Of the loops whose backward computes each tile again."""
        return sum(entry.seconds for entry in self.entries if entry.loop and entry.loop.recomputes)

    @property
    def widest_made_whole(self) -> WholeChain | None:
        return max((chain for chains in self.chains for chain in chains.values()), default=None)


def identity_of(op: Any) -> object:
    """What a plan matches an operator by. A custom Function's class may be made anew for each call."""
    return op if hasattr(op, "overloadpacket") else None


class OperatorTracer:
    """Writes an `OperatorTrace`, following which buffer each live storage holds."""

    def __init__(self, device: torch.device) -> None:
        self.trace = OperatorTrace(now())
        self.droppable: dict[int, int] = {}  # the bytes of each live buffer that a checkpoint would keep
        self.droppable_bytes = 0
        self.passed_over: dict[int, int] = {}  # by storage, the live buffers that no checkpoint will keep
        self.stored_bytes = 0  # in this section, by operators that cannot be repeated
        self.locate: Callable[[], str] = str  # too slow for a real step
        self._device = device
        self._live: dict[int, tuple[int, weakref.ref[Any]]] = {}  # by storage
        self._tensors: dict[tuple[int, int], weakref.ref[Tensor]] = {}  # by buffer and id, while alive

    def begin_section(self, block: str) -> None:
        self.trace.sections.append(block)
        self.trace.segment_starts.add(len(self.trace.entries))
        self.stored_bytes = 0

    def pass_over(self) -> None:
        """Leave what is alive out of later checkpoints. A block's input outlives the block's call."""
        self.passed_over |= {key: b for key, (b, _) in self._live.items() if b in self.droppable}
        self.droppable, self.droppable_bytes = {}, 0

    def take_up_again(self) -> None:
        """Have the next checkpoint keep all that is alive."""
        self.droppable |= {buffer: self.trace.sizes[buffer] for buffer in self.passed_over.values()}
        self.droppable_bytes, self.passed_over = sum(self.droppable.values()), {}

    def checkpoint(self, offloads: bool) -> None:
        trace = self.trace
        trace.kept.update(self.droppable)
        if offloads:
            trace.offloaded.update(b for b, size in self.droppable.items() if size >= SMALLEST_OFFLOAD)
        if trace.sections and not trace.sections[-1]:
            trace.segment_starts.add(len(trace.entries))
        self.droppable, self.droppable_bytes = {}, 0

    def end_call(self) -> None:
        """No plan can free what the model's Python still holds, as in a cache."""
        self.trace.fixed.update(buffer for buffer, _ in list(self._tensors))
        self.take_up_again()
        self.trace.fixed.update(self.droppable)

    def end_step(self) -> None:
        self.trace.outlasting.update(buffer for buffer, _ in list(self._tensors))
        self._tensors.clear()
        renewed = self.trace.constant.intersection(buffer for buffer, _ in list(self._live.values()))
        self.trace.renewed_bytes = sum(self.trace.sizes[buffer] for buffer in renewed)

    @contextlib.contextmanager
    def requesting(self, key: SaveKey, buffer: int | None, position: int) -> Iterator[None]:
        """Around backward's call for a saved tensor."""
        start = now()
        yield
        node = torch_autograd.current_autograd_node()
        number = -1 if node is None else torch_engine.sequence_number(node)
        is_compiled = torch_autograd.is_compiled_function(torch_autograd.function_of(node) or object)
        self.trace.requests.append(Request(key, buffer, position, number, is_compiled, start, now()))

    def _follow(self, buffer: int, tensor: Tensor) -> None:
        """A kept storage is the recording's too, so only its tensors show how long Python holds it."""
        owner = owner_of(tensor)
        is_weight = isinstance(owner, nn.Parameter)  # it outlives the storages that a cast gives it
        if not is_weight and (key := (buffer, id(owner))) not in self._tensors:
            self._tensors[key] = weakref.ref(owner, functools.partial(self._forget, key))

    def _forget(self, key: tuple[int, int], _: object) -> None:
        self._tensors.pop(key, None)
        self.trace.released[key[0]] = len(self.trace.entries)

    def buffer_of(self, tensor: Tensor) -> int | None:
        found = self._live.get(id(tensor.untyped_storage()))
        return None if found is None else found[0]

    def add(self, call: OpCall, is_stored: bool) -> None:
        """Append an operator's entry, with a new buffer for each new result and each written buffer."""
        op, args, kwargs, reads, results, written, repeatable = call
        trace, end, name = self.trace, now(), name_of(op)
        sources = [self.buffer_of(tensor) for tensor in reads]
        overwrites = tuple({buffer for tensor in written if (buffer := self.buffer_of(tensor)) is not None})
        # The recording stores what is written into a tensor that it has already been told to keep.
        is_stored |= not trace.kept.isdisjoint(overwrites)
        old, tensors = {id(tensor.untyped_storage()) for tensor in reads}, (*results, *written)
        places = {
            key: place
            for place, key in enumerate(id(tensor.untyped_storage()) for tensor in tensors)
            if (key not in old if place < len(results) else key in self._live)
        }
        made = {self._new_buffer(tensors[place], is_stored): tensors[place] for place in places.values()}
        for buffer, tensor in (*zip(sources, reads, strict=True), *made.items()):
            if buffer is not None:
                self._follow(buffer, tensor)
        weights = [
            tensor
            for tensor, source in zip(reads, sources, strict=True)
            if (is_parameter(tensor) if source is None else source in trace.constant)
        ]
        if reads and len(weights) == len(reads):
            trace.constant.update(made)
        elif identity_of(op) is None and not repeatable:  # a fused loss makes its weights' gradients early
            shapes = {weight.shape for weight in weights}
            trace.constant.update(buffer for buffer, tensor in made.items() if tensor.shape in shapes)
        trace.is_quadratic |= name in ("bmm", "baddbmm") and tensors[0].shape[-1] == tensors[0].shape[-2]
        trace.entries.append(
            Entry(
                identity_of(op),
                name,
                len(trace.sections) - 1,
                tuple({source for source in sources if source is not None}),
                tuple(made),
                tuple(places.values()),
                overwrites,
                effort_of(op, args, kwargs, reads, results or written),
                repeatable,
                end,
                sum(tensor.nbytes for tensor in results),
                loop_cost(args),
                self.locate(),
            )
        )

    def _new_buffer(self, tensor: Tensor, is_stored: bool) -> int:
        storage, sizes = tensor.untyped_storage(), self.trace.sizes
        buffer, key = len(sizes), id(storage)
        sizes.append(storage.nbytes() if tensor.device.type == self._device.type else 0)
        if tensor.dim() > 3 and not tensor.is_nested and 0 <= tensor.shape[-1] - tensor.shape[-2] < _PADDING:
            self.trace.square.add(buffer)
        self._release(key)
        self._live[key] = buffer, weakref.ref(storage, functools.partial(self._release, key))
        if is_stored:
            self.trace.kept.add(buffer)
            self.stored_bytes += sizes[buffer]
        else:
            self.droppable[buffer] = sizes[buffer]
            self.droppable_bytes += sizes[buffer]
        return buffer

    def _release(self, key: int, _: object = None) -> None:
        buffer, _ = self._live.pop(key, (-1, None))
        was_passed_over = self.passed_over.pop(key, None) is not None
        if was_passed_over or buffer in self.droppable or buffer in self.trace.offloaded:
            self.droppable_bytes -= self.droppable.pop(buffer, 0)
            self.trace.released[buffer] = len(self.trace.entries)
