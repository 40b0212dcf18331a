"""Moving a storage to pinned host memory on a side stream, and fetching it ahead of backward.

To the tape, a fetch is one more way to recompute a value. Host memory is cut from slabs of one size, which
torch's caching host allocator neither rounds up nor keeps apart. So what is pinned is what is needed, at any
mix of lengths. That allocator hands a slab out again only after the copies that use it have finished.

Device memory is allocated and freed on the stream that computes, which always waits for a copy before
it lets go. So nothing needs `record_stream`, and the peak does not depend on timing.
"""

import functools
import gc
import itertools
import os
import weakref
from collections.abc import Callable, Sequence

import psutil
import torch
from torch import Tensor

from fxstruct._compat import torch_storage
from fxstruct._config import SMALLEST_OFFLOAD as SMALLEST_OFFLOAD
from fxstruct._tape.geometry import Geometry, bytes_of, view_storage

# Bytes, a power of two. A slab's copy far outlasts its launch, and at most one is partly unused.
PINNED_SLAB = 32 * 2**20

_serials = itertools.count()
_on_host: weakref.WeakValueDictionary[int, "HostCopy"] = weakref.WeakValueDictionary()  # not yet sent for


class Link:
    """The way between one device and the host."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.side = device, torch.Stream(device)
        self._slab: Callable[[], torch.UntypedStorage | None] = lambda: None  # lives as long as its pieces
        self._used = 0
        self._needed = 0  # the pinned bytes that were left after the latest release

    def computing(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device)

    def host_pieces(self, nbytes: int) -> list[Tensor]:
        """Pinned tensors of `nbytes` bytes in all."""
        pieces = []
        while nbytes:
            if (storage := self._slab()) is None or self._used == PINNED_SLAB:
                slab = torch.empty(PINNED_SLAB, dtype=torch.uint8, device="cpu", pin_memory=True)
                self._slab, self._used = weakref.ref(slab.untyped_storage()), 0
            else:
                slab = bytes_of(storage)
            pieces.append(piece := slab[self._used : self._used + nbytes])
            self._used, nbytes = self._used + len(piece), nbytes - len(piece)
        return pieces

    def release_unused(self, host_bytes: int) -> None:
        """If the process's pinned memory has grown past `host_bytes`, give back the blocks that nothing uses.

        Blocks of other sizes cannot serve as slabs. Call this while the slabs are in use, so that they stay.
        """
        if self.device.type == "cuda" and _pinned_bytes() > max(host_bytes, self._needed):
            gc.collect()  # a step that failed leaves its tensors in a cycle
            torch_storage.empty_host_cache()
            self._needed = _pinned_bytes()

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> torch.Event:
        """Copy beside the computation, after all that it has been given so far."""
        self.side.wait_stream(self.computing())
        with self.side:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.side.record_event()


def _pinned_bytes() -> int:
    return int(torch.cuda.host_memory_stats()["allocated_bytes.current"])


def usable_host_bytes(offload: bool | int) -> int:
    """The bytes that may be offloaded if at most `offload` bytes are pinned, or with True a default."""
    size = _default_host_bytes() if offload is True else offload
    return size - size % PINNED_SLAB


HOST_SHARE = 0.5  # pinned memory cannot be paged out, so the rest is for data loaders and the page cache


@functools.cache
def _default_host_bytes() -> int:
    """A share of the host's free memory, divided among the ranks on that host."""
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", min(world, torch.accelerator.device_count())))
    return int(HOST_SHARE * psutil.virtual_memory().available / max(ranks, 1))


@functools.cache
def link_to(device: torch.device) -> Link | None:
    """None where the device has no memory apart from the host's, or no streams."""
    return None if device.type in ("cpu", "meta", "mps") else Link(device)


class HostCopy:
    """The contents that a storage had at one moment. Unless it `is_planned`, the next fetch prefetches it."""

    def __init__(
        self, storage: torch.UntypedStorage, link: Link, is_planned: bool, version: int | None = None
    ) -> None:
        self.source, self.version, self._link = weakref.ref(storage), version, link
        self._arriving: tuple[Tensor, torch.Event, torch.Stream] | None = None
        source = bytes_of(storage)
        self._host = link.host_pieces(len(source))
        self._sizes = [len(piece) for piece in self._host]
        self._leaving: tuple[Tensor, torch.Event, torch.Stream] | None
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

    def fetch(self, geometry: Geometry) -> Tensor:
        """A new tensor with the contents."""
        (target, done, stream), self._arriving = self.prefetch(), None
        _on_host.pop(self._serial, None)
        earlier = [
            serial for serial, copy in _on_host.items() if serial < self._serial and copy._link is self._link
        ]
        if (following := _on_host.pop(max(earlier, default=-1), None)) is not None:
            following.prefetch()
        computing = self._link.computing()
        computing.wait_event(done)
        if computing != stream:
            target.record_stream(computing)
        return view_storage(target.untyped_storage(), geometry)

    def __del__(self) -> None:
        for transfer in (getattr(self, "_leaving", None), self._arriving):
            if transfer is not None:
                transfer[2].wait_event(transfer[1])


_shared: weakref.WeakValueDictionary[int, HostCopy] = weakref.WeakValueDictionary()


def shared_copy(storage: torch.UntypedStorage, link: Link, version: int) -> HostCopy:
    """One copy serves all the regions that read the same activation, as a decoder's blocks do."""
    known = _shared.get(id(storage))
    if known is None or known.source() is not storage or known.version != version:
        known = _shared[id(storage)] = HostCopy(storage, link, False, version)
    return known
