"""A stand-in for the allocator's reports while the user's profiler has them, or where there are none.

It sees the result of each operator come and go, but not the scratch inside a kernel.
"""

import functools
import weakref
from typing import Any

import torch

from fxstruct._compat import torch_dynamo, torch_modes, torch_profiler, torch_pytree, torch_tensors
from fxstruct._runtime.live import storages_on
from fxstruct._runtime.trace import now


class StorageLog(torch_modes.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:  # pushed by hand, so the base's flags stay as they are
        self.device = device
        self.reports: torch_profiler.Reports = []
        self.is_paused = False
        self.is_open = False
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def open(self) -> None:
        """It goes to the bottom of the stack, so the user's own modes may come and go above it."""
        torch_dynamo.hide_from_dynamo(StorageLog.__torch_dispatch__)
        self.is_open = True
        _restack([self, *torch_modes.dispatch_modes()])

    def close(self) -> None:
        self.is_open, self.is_paused = False, True
        self._live.clear()
        _restack([m for m in torch_modes.dispatch_modes() if not isinstance(m, StorageLog) or m.is_open])

    def add(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._live:
            self._live[key] = weakref.ref(storage, functools.partial(self._release, key, storage.nbytes()))
            self.reports.append((now(), storage.nbytes()))

    def _release(self, key: int, size: int, _: object) -> None:
        self._live.pop(key, None)
        self.reports.append((now(), -size))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not self.is_paused and not getattr(op, "is_view", False):
            with torch_tensors.no_torch_function():
                old = storages_on(self.device, torch_pytree.tree_leaves((args, kwargs)))
                for storage in storages_on(self.device, torch_pytree.tree_leaves(result)):
                    if not any(storage is other for other in old):
                        self.add(storage)
        return result


def _restack(modes: list[object]) -> None:
    for _ in torch_modes.dispatch_modes():
        torch_modes.pop_dispatch_mode()
    for mode in modes:
        torch_modes.push_dispatch_mode(mode)
