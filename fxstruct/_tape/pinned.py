"""Pinned host memory: how much a process may take, and a pool that never takes more.

It is cut from slabs of one size, which torch's caching host allocator neither rounds up nor keeps apart. So
what is pinned is what is needed, at any mix of lengths. All copies of a pool run on one stream, so a slab
serves again at once. torch would wait for the device first, and a host that runs ahead would pin more.
"""

import contextlib
import functools
import os
import re
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch
from torch import Tensor

from fxstruct._compat import torch_modes

# Bytes, a power of two. A slab's copy far outlasts its launch, and at most one is partly unused.
SLAB = 32 * 2**20
_HOST_SHARE = 0.5  # pinned memory cannot be paged out, so the rest is for data loaders and the page cache
_SHARE_AFTER_REFUSAL = 0.75  # of what the driver gave. A data loader must still be able to pin its batches
_RANK_COUNTS = (  # as torchrun, Open MPI, MPICH and Slurm give them
    "LOCAL_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE MPI_LOCALNRANKS "
    "SLURM_STEP_TASKS_PER_NODE SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE"
)


class _Lease:
    """A slab that is in use for as long as any of its pieces is."""

    def __init__(self, slab: Tensor, give_back: Callable[[Tensor], None]) -> None:
        self.slab, self.used, self._give_back = slab, 0, give_back

    def __del__(self) -> None:
        self._give_back(self.slab)


class Pool:
    """At most `cap` bytes. Unless it `keeps` its slabs, each goes back to torch after one use."""

    def __init__(self, cap: int, keeps: bool) -> None:
        self.cap, self.size, self._keeps = cap, 0, keeps
        self._free: list[Tensor] = []
        self._open: Callable[[], _Lease | None] = lambda: None

    def grow_to(self, nbytes: int) -> bool:
        """Return whether that much is now pinned. If the driver refuses, the cap comes down."""
        while self.size < nbytes <= self.cap:
            try:
                with torch_modes.no_python_dispatch():  # it is no part of the recorded step
                    self._free.append(torch.empty(SLAB, dtype=torch.uint8, device="cpu", pin_memory=True))
                self.size += SLAB
            except RuntimeError:
                self.cap = int(_SHARE_AFTER_REFUSAL * self.size) // SLAB * SLAB
        return self.size >= nbytes

    def make_room(self, nbytes: int) -> bool:
        """Return whether pieces of `nbytes` can be cut."""
        lease = self._open() if self._keeps else None  # or it might be gone by then
        left = SLAB - lease.used if lease else 0
        return self.grow_to(self.size + nbytes - left - SLAB * len(self._free))

    def shrink_to(self, nbytes: int) -> bool:
        """Give free slabs back to torch, and return whether there were any."""
        before = self.size
        while self._free and self.size - SLAB >= nbytes:
            self._free.pop()
            self.size -= SLAB
        return self.size < before

    def cut(self, nbytes: int) -> list[Tensor]:
        """Pieces of `nbytes` bytes in all, for which room has been made."""
        pieces = []
        while nbytes:
            if (lease := self._open()) is None or lease.used == SLAB:
                self._open = weakref.ref(lease := _Lease(self._free.pop(), self._take_back))
            pieces.append(piece := lease.slab[lease.used : lease.used + nbytes])
            vars(piece)["lease"] = lease
            lease.used, nbytes = lease.used + len(piece), nbytes - len(piece)
        return pieces

    def _take_back(self, slab: Tensor) -> None:
        self._free.append(slab)
        if not self._keeps:
            self.shrink_to(self.size - SLAB)


def usable_host_bytes(offload: bool | int) -> int:
    """The bytes that may be offloaded if at most `offload` bytes are pinned, or with True a default."""
    slabs = (_default_host_bytes() if offload is True else offload) // SLAB
    return SLAB * (slabs - 1 if slabs > 8 else slabs)  # torch pins a little itself, as for `item()`


@functools.cache
def _default_host_bytes() -> int:
    """A share of the memory that this process can still get, divided among the ranks on its host."""
    world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    said = next(filter(None, map(os.environ.get, _RANK_COUNTS.split())), "")  # Slurm's is like "8(x2),4"
    counts = map(int, re.findall(r"(?:^|,)(\d+)", said))
    ranks = max(counts, default=min(world, torch.accelerator.device_count()))
    return int(_HOST_SHARE * min([psutil.virtual_memory().available, *_room_in_cgroups()]) / max(ranks, 1))


def _room_in_cgroups() -> Iterator[int]:
    """What each limit of a container or a job leaves. psutil sees only the host."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, limits, usage = "/sys/fs/cgroup", ["max", "high"], "current"
        elif "memory" in controllers.split(","):  # version 1
            root, limits, usage = "/sys/fs/cgroup/memory", ["limit_in_bytes"], "usage_in_bytes"
        else:
            continue
        for folder in (Path(f"{root}{path}") for path in (group, *Path(group).parents)):
            cached = re.findall(r"(?m)^(?:total_)?inactive_file (\d+)", _read(folder / "memory.stat"))
            used = int(_read(folder / f"memory.{usage}") or 0) - max(map(int, cached), default=0)
            sizes = (_read(folder / f"memory.{name}") for name in limits)
            yield from (max(0, int(size) - used) for size in sizes if size.isdigit())


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
