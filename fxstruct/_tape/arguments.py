"""Which arguments a custom Function's kernels overwrite.

A kernel that reads an argument takes its address, just as one that writes it does. So by default any such
argument counts as written, which is always right, but costs a copy and keeps it from being offloaded.

What a kernel library's Function writes depends on its options and layouts, and never on values. Its first
call with each of those is compared with snapshots. From then on, what it only reads is lent to it, and is
left as an ATen operator would leave it.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_storage, torch_tensors
from fxstruct._errors import ReplayError
from fxstruct._structure import ATOMS, listed_tensors, subclass
from fxstruct._tape.geometry import bytes_of, copy_storage, geometry_of, span_bytes, view_storage
from fxstruct._tape.memory import Memory
from fxstruct._tape.values import StorageState, Value, referent
from fxstruct._tape.writes import any_of


class Behaviour(NamedTuple):
    """What a Function was seen to do with one set of options."""

    writes: frozenset[int]  # positions among its tensor arguments
    is_opaque: bool  # it is recorded as one operation


class _Loan(NamedTuple):
    tensor: Tensor
    value: Value | None  # the contents before the call
    snapshot: Tensor | None  # in a first call


_behaviours = weakref.WeakKeyDictionary[type, dict[Hashable, Behaviour]]()


class Arguments:
    """The tensors that one call of a Function is given. Unless it `learns`, it may write any of them."""

    def __init__(self, memory: Memory, function: type, call: Sequence[object], learns: bool) -> None:
        self._memory, self._function = memory, function
        self._tensors = with_storage(listed_tensors(call))
        self._buffers = list(map(memory.buffer_of, self._tensors))
        self._versions = list(map(version_of, self._tensors))
        self._watched = tuple(buffer.is_activation and not buffer.escaped for buffer in self._buffers)
        self._key = (_options(call), self._watched) if learns else None
        self.known = _behaviours.get(function, {}).get(self._key)
        self._writes = set(self.known.writes if self.known else () if learns else range(len(self._tensors)))
        self._loans: dict[int, _Loan] = {}  # by the key of each buffer
        self.only_read: list[weakref.ref[Value]] = []  # lent contents whose address was taken

    def overwrites_unread(self) -> bool:
        """Whether it is known to write stored activations, and nothing needs their old contents."""
        stored = [self._buffers[at] for at in self._writes if self.known and not self._buffers[at].value]
        return bool(stored) and not any(buffer.held() for buffer in stored)

    def prepare(self, preserves: bool) -> None:
        """Lend what will only be read. If it `preserves`, snapshot the stored activations among the rest."""
        memory, written = self._memory, {self._buffers[position].key for position in self._writes}
        for tensor, buffer, is_watched in zip(self._tensors, self._buffers, self._watched, strict=True):
            if buffer.key in written or not self.known:
                buffer.wait_for_offload()
            if not is_watched or buffer.key in self._loans:
                continue
            if buffer.key not in written:
                self._lend(tensor, buffer)
            elif buffer.value is None and preserves:
                memory.guard(buffer, tensor)
                if (held := buffer.held()) is not None and held.lazy is None and not held.is_copy:
                    held.lazy = copy_storage(held.tensor)
            elif buffer.value is None:
                memory.lend(buffer, tensor)

    def _lend(self, tensor: Tensor, buffer: StorageState) -> None:
        self._memory.lend(buffer, tensor)
        snapshot = None
        if not self.known and (snapshot := torch_storage.lazy_copy(tensor)) is None:
            snapshot = copy_storage(tensor)
        self._loans[buffer.key] = _Loan(tensor, buffer.value or referent(buffer.kept), snapshot)

    def take_back(self, outputs: list[Tensor]) -> bool:
        """End the loans, and return whether a kernel took the address of any argument."""
        for tensor in self._tensors:
            self._memory.find(tensor)
        took_address = any(buffer.escaped for buffer in self._buffers)
        if not self._loans:
            return took_address
        # A kernel that works in place returns its argument, and may happen to leave the values as they were.
        returned = {id(tensor.untyped_storage()) for tensor in with_storage(outputs)}
        changed = {buffer.key for buffer in self._buffers if buffer.escaped and buffer.key in returned}
        versions = zip(self._tensors, self._buffers, self._versions, strict=True)
        changed.update(buffer.key for tensor, buffer, version in versions if version_of(tensor) != version)
        for buffer in self._buffers:
            if (loan := self._loans.pop(buffer.key, None)) is None:
                continue
            tensor, value, snapshot = loan
            if buffer.key in changed or (
                buffer.escaped and snapshot is not None and _differ(tensor, snapshot)
            ):
                self._writes.update(at for at, other in enumerate(self._buffers) if other is buffer)
                if buffer.escaped:
                    self._recover(buffer, loan)
                continue
            if buffer.escaped and value is not None:
                self.only_read.append(weakref.ref(value))
            self._memory.take_back(buffer, tensor, value)
        return took_address

    def _recover(self, buffer: StorageState, loan: _Loan) -> None:
        """Have whatever starts from the old contents of an overwritten argument use its snapshot."""
        if loan.snapshot is None:
            self.learn(is_opaque=False)
            raise ReplayError(
                f"In region {self._memory.segment.name!r}, {self._function.__name__} overwrote an argument "
                "that it only read in an earlier call with the same options. Pass it a clone."
            )
        held = None if loan.value is None else loan.value.held
        if held is not None and held.original_storage() is buffer():
            held.own(view_storage(loan.snapshot.untyped_storage(), geometry_of(held.tensor)))
            held.undo = ()

    def learn(self, is_opaque: bool) -> None:
        if self._key is not None:
            behaviour = Behaviour(frozenset(self._writes), is_opaque)
            _behaviours.setdefault(self._function, {})[self._key] = behaviour


def protect_from_backward(only_read: Sequence[weakref.ref[Value]]) -> None:
    """Copy the arguments that a later replay starts from, since a kernel may put its gradients in them.

    Call it once the Function has unpacked what it saved. By then such a replay is rare.
    """
    for reference in only_read:
        if (value := reference()) is not None and (held := value.held) is not None:
            if not held.is_copy:
                held.take_copy()
            else:
                is_own = torch_storage.is_only_user(held.tensor)
                held.own(held.tensor if is_own else copy_storage(held.tensor))


def with_storage(tensors: list[Tensor]) -> list[Tensor]:
    return [t for t in tensors if torch_tensors.is_ordinary(t) and not subclass.is_wrapper(t)]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_tensors.version(tensor)


LARGEST_MODE = 8  # an integer up to this may select a mode, and a larger one is taken for a size


def _options(arg: object) -> Hashable:
    """All that may decide what a Function writes. A tensor's layout decides whether it is copied first."""
    if isinstance(arg, Tensor):
        if not torch_tensors.is_ordinary(arg):
            return type(arg)
        order = tuple(sorted(range(arg.dim()), key=arg.stride().__getitem__))
        sizes = tuple(min(size, 2) for size in arg.shape)  # at 0 nothing shows, and at 1 any stride serves
        is_dense = span_bytes(arg) == arg.nbytes
        return type(arg), arg.dtype, arg.is_cpu, arg.requires_grad, order, sizes, is_dense
    if isinstance(arg, list | tuple):
        return tuple(map(_options, arg))
    if isinstance(arg, float):
        return arg == 0, arg == 1
    if isinstance(arg, int):
        return max(-LARGEST_MODE, min(arg, LARGEST_MODE))
    return arg if isinstance(arg, ATOMS) and isinstance(arg, Hashable) else type(arg)


def _differ(tensor: Tensor, snapshot: Tensor) -> bool:
    """Whether any bit of the two storages differs."""
    now, before = bytes_of(tensor.untyped_storage()), bytes_of(snapshot.untyped_storage())
    if now.shape != before.shape:
        return True
    word = torch.uint8 if len(now) % torch.int64.itemsize else torch.int64
    return any_of(now.view(word) != before.view(word))
