"""Moving a storage to pinned host memory on a side stream, and fetching it ahead of backward.

To the tape, a fetch is one more way to recompute a value.

Device memory is allocated and freed on the stream that computes, which always waits for a copy before
it lets go. So nothing needs `record_stream`, and the peak does not depend on timing.
"""

import collections
import functools
import gc
import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_storage
from fxstruct._config import SMALLEST_OFFLOAD as SMALLEST_OFFLOAD
from fxstruct._context import context
from fxstruct._tape.geometry import Geometry, bytes_of, view_storage
from fxstruct._tape.pinned import SLAB, Pool
from fxstruct._tape.pinned import usable_host_bytes as usable_host_bytes

_MOST_TIMINGS = 4096  # of the latest copies

_serials = itertools.count()
_on_host: weakref.WeakValueDictionary[int, "HostCopy"] = weakref.WeakValueDictionary()  # not yet sent for


class Timing(NamedTuple):
    """One copy. Nothing runs between the first two events, which shows what the device's clock is worth."""

    before: torch.Event
    start: torch.Event
    end: torch.Event
    nbytes: int
    is_outward: bool


def stamp(stream: torch.Stream) -> torch.Event:
    """An event that notes when `stream` gets here."""
    event = torch.Event(stream.device, enable_timing=True)
    event.record(stream)
    return event


class Link:
    """The way between one device and the host. A limit has its own, with a `cap`, and times its copies."""

    def __init__(self, device: torch.device, cap: int | None = None) -> None:
        self.device, self._is_timed = device, cap is not None
        self.side: torch.Stream = torch.Stream(device) if cap is None else _shared_link(device).side
        self.pool = Pool(usable_host_bytes(True) if cap is None else cap, keeps=cap is not None)
        self.timings: collections.deque[Timing] = collections.deque(maxlen=_MOST_TIMINGS)
        self._needed = 0  # the pinned bytes that were left after the latest release

    def computing(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device)

    def make_room(self, nbytes: int) -> bool:
        return self.pool.make_room(nbytes)

    def host_pieces(self, nbytes: int) -> list[Tensor]:
        """Pinned tensors of `nbytes` bytes in all, for which room has been made."""
        return self.pool.cut(nbytes)

    def unpin_beyond(self, nbytes: int) -> None:
        if self.pool.shrink_to(nbytes) and self.device.type == "cuda":
            self.side.synchronize()  # torch unpins only what no copy may still use
            torch_storage.empty_host_cache()

    def release_unused(self, host_bytes: int) -> None:
        """If the process's pinned memory has grown past `host_bytes`, give back the blocks that nothing uses.

        Blocks of other sizes cannot serve as slabs. Call this while the slabs are in use, so that they stay.
        """
        if self.device.type == "cuda" and _pinned_bytes() > max(host_bytes, self._needed) + SLAB:
            gc.collect()  # a step that failed leaves its tensors in a cycle
            torch_storage.empty_host_cache()
            self._needed = _pinned_bytes()

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> torch.Event:
        """Copy beside the computation, after all that it has been given so far."""
        self.side.wait_stream(self.computing())
        is_timed = self._is_timed and not is_capturing(self.device)
        stamps = [stamp(self.side) for _ in range(2 * is_timed)]
        with self.side:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        if not is_timed:
            return self.side.record_event()
        end, nbytes = stamp(self.side), sum(target.nbytes for target in targets)
        self.timings.append(Timing(stamps[0], stamps[1], end, nbytes, targets[0].is_cpu))
        return end


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, whose events have no times."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _pinned_bytes() -> int:
    return int(torch.cuda.host_memory_stats()["allocated_bytes.current"])


_shared_link = functools.cache(Link)


def link_to(device: torch.device) -> Link | None:
    """None where the device has no memory apart from the host's, or no streams."""
    if context.link is not None and context.link.device == device:
        return context.link
    return None if device.type in ("cpu", "meta", "mps") else _shared_link(device)


class HostCopy:
    """The contents that a storage had at one moment. Unless it `is_planned`, the next fetch prefetches it."""

    _leaving: tuple[Tensor, torch.Event, torch.Stream] | None = None
    _arriving: tuple[Tensor, torch.Event, torch.Stream] | None = None

    def __init__(
        self, storage: torch.UntypedStorage, link: Link, is_planned: bool, version: int | None = None
    ) -> None:
        self.source, self.version, self._link = weakref.ref(storage), version, link
        source = bytes_of(storage)
        self._host = link.host_pieces(len(source))
        self._sizes = [len(piece) for piece in self._host]
        self._leaving = source, link.copy(self._host, source.split_with_sizes(self._sizes)), link.computing()
        self._serial = next(_serials)
        if not is_planned:
            _on_host[self._serial] = self

    def let_go(self) -> None:
        """From here on, the computation may overwrite or free the storage."""
        if self._leaving is not None:
            _, done, stream = self._leaving
            stream.wait_event(done)
            self._leaving = None

    def prefetch(self) -> tuple[Tensor, torch.Event, torch.Stream]:
        if self._arriving is None:
            target = torch.empty(sum(self._sizes), dtype=torch.uint8, device=self._link.device)
            done = self._link.copy(target.split_with_sizes(self._sizes), self._host)
            self._arriving = target, done, self._link.computing()
        return self._arriving

    def give_back(self) -> bool:
        """Free what it holds on the device, once that has been copied. Return whether there was any."""
        transfers = [transfer for transfer in (self._leaving, self._arriving) if transfer]
        for _, done, stream in transfers:
            stream.wait_event(done)
        self._leaving = self._arriving = None
        return bool(transfers)

    def fetch(self, geometry: Geometry) -> Tensor:
        """A new tensor with the contents."""
        (target, done, stream), self._arriving = self.prefetch(), None
        _on_host.pop(self._serial, None)
        earlier = [n for n, copy in _on_host.items() if n < self._serial and copy._link is self._link]
        if (following := _on_host.pop(max(earlier, default=-1), None)) is not None:
            following.prefetch()
        computing = self._link.computing()
        computing.wait_event(done)
        if computing != stream:
            target.record_stream(computing)
        return view_storage(target.untyped_storage(), geometry)

    __del__ = give_back


_shared: weakref.WeakValueDictionary[int, HostCopy] = weakref.WeakValueDictionary()


def shared_copy(storage: torch.UntypedStorage, link: Link, version: int) -> HostCopy:
    """One copy serves all the regions that read the same activation, as a decoder's blocks do."""
    known = _shared.get(id(storage))
    if known is None or known.source() is not storage or known.version != version:
        known = _shared[id(storage)] = HostCopy(storage, link, False, version)
    return known
