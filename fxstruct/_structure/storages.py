"""The storages behind tensors, and the dispatch mode that counts their bytes as they come and go."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from fxstruct._compat import torch_dynamo, torch_engine, torch_modes, torch_tensors
from fxstruct._compat.torch_tensors import is_parameter
from fxstruct._structure import subclass, tensors_in
from fxstruct._walking import reached


def storages_on(device: torch.device, values: Iterable[object]) -> list[torch.UntypedStorage]:
    """Each storage once. A wrapper subclass counts as its parts, and anything but a tensor as nothing."""
    found = {}
    pending = list(values)
    with torch_tensors.no_torch_function():
        while pending:
            if not isinstance(tensor := pending.pop(), Tensor):
                continue
            if subclass.is_wrapper(tensor):
                pending += subclass.inner_tensors(tensor)[0].values()
            elif tensor.device == device and (torch_tensors.is_ordinary(tensor) or tensor.is_meta):
                storage = tensor.untyped_storage()
                found[id(storage)] = storage
    return list(found.values())


class StorageLog(torch_modes.QuietMode):
    """Calls `report` with the size of each storage that an operator makes, and its negative when it dies.

    It stands in for an allocator's own reports, and asks `scratch` what a kernel takes for itself.
    """

    def __init__(
        self, device: torch.device, report: Callable[[int], None], scratch: Callable[..., int] | None = None
    ) -> None:
        self.device, self._report, self._scratch = device, report, scratch
        self.is_open = False
        self._live: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def open(self) -> None:
        """Go to the bottom of the stack of modes, so that the user's own may come and go above."""
        torch_dynamo.hide_from_dynamo(StorageLog.__torch_dispatch__)
        self.is_open = True
        torch_modes.restack([self, *torch_modes.dispatch_modes()])

    def close(self) -> None:
        self.is_open = False
        self._live.clear()
        modes = torch_modes.dispatch_modes()
        torch_modes.restack([mode for mode in modes if not isinstance(mode, StorageLog) or mode.is_open])

    def add(self, storage: torch.UntypedStorage) -> None:
        if (key := id(storage)) not in self._live:
            self._live[key] = weakref.ref(storage, functools.partial(self._release, key, storage.nbytes()))
            self._report(storage.nbytes())

    def _release(self, key: int, size: int, _: object) -> None:
        self._live.pop(key, None)
        self._report(-size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if self.is_open and not getattr(op, "is_view", False):
            old = storages_on(self.device, tensors_in((args, kwargs)))
            for storage in storages_on(self.device, tensors_in(result)):
                if not any(storage is other for other in old):
                    self.add(storage)
            if old and self._scratch and (size := self._scratch(op, args, kwargs or {}, result)):
                self._report(size)
                self._report(-size)
        return result


def bytes_on(device: torch.device, values: Iterable[object]) -> int:
    return sum(storage.nbytes() for storage in storages_on(device, values))


def history_of(tensors: Iterable[Tensor]) -> set[Node]:
    """The autograd nodes that `tensors` were computed by."""
    roots = filter(None, (tensor.grad_fn for tensor in tensors))
    return reached(roots, lambda node: (source for source, _ in node.next_functions if source is not None))


def activations_behind(device: torch.device, tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    """The storages of those `tensors` that were computed, and of what their history has saved."""
    computed = [tensor for tensor in tensors if not tensor.is_leaf]
    nodes = history_of(computed)
    leaves = storages_on(device, map(torch_engine.leaf_of, nodes))
    saved = [value for node in nodes for value in torch_engine.saved_by(node)]
    weights = storages_on(device, filter(is_parameter, saved))
    older = {id(storage) for storage in (*leaves, *weights)}
    return [storage for storage in storages_on(device, [*computed, *saved]) if id(storage) not in older]
