"""The real tensors that deferred ones are computed from, fixed as they were when forward read them."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from fxstruct._compat import torch_modes, torch_tensors
from fxstruct._compat.torch_tensors import is_parameter, owner_of
from fxstruct._errors import ReplayError
from fxstruct._tape import writes
from fxstruct._tape.geometry import copy_span, geometry_of, view_storage
from fxstruct._tape.held import COPY_ALLOWANCE
from fxstruct._tape.memory import is_small

_live: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()  # but for the copied ones


class Source:
    """An alias of a tensor, so that its storage and its place in autograd's graph stay what they were.

    A write that is announced has it copied first. Any other shows in its version or its checksum.
    """

    def __init__(self, tensor: Tensor) -> None:
        owner = owner_of(tensor)
        self.is_weight = is_parameter(tensor) or (owner.is_leaf and owner.requires_grad)
        self._needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        self._alias = tensor[...]
        self._version = None if tensor.is_inference() else torch_tensors.version(tensor)
        self._checksum: Tensor | None = None
        self.is_copy = False
        if is_small(tensor):
            self.copy()
        else:
            _live[id(self)], self._watch = self, writes.watching()

    @property
    def tensor(self) -> Tensor:
        alias = self._alias
        if alias.is_inference() and not torch.is_inference_mode_enabled():  # autograd could not save it
            with torch_modes.no_python_dispatch():
                return view_storage(alias.untyped_storage(), geometry_of(alias))
        return alias.detach() if alias.requires_grad and not self._needs_grad else alias

    def _loss(self) -> str | None:
        """Say what has happened to the values, if that shows without reading them."""
        if self._alias.numel() and not self._alias.untyped_storage().nbytes():
            return "has been freed, as FSDP frees a weight between uses"
        if self._version is not None and torch_tensors.version(self._alias) != self._version:
            return "has been changed in place"
        return None

    def seal(self) -> None:
        """Take a checksum, because writes are no longer announced."""
        has_values = not isinstance(self._alias, torch_tensors.FakeTensor)
        if has_values and not self.is_copy and self._checksum is None and not self._loss():
            self._checksum = writes.checksum(self._alias)

    def read(self) -> Tensor:
        cause = self._loss()
        expected = None if cause else self._checksum
        if expected is not None and writes.any_of(writes.mismatches(self._alias, expected)):
            cause = "has been changed through an alias"
        if cause:
            raise ReplayError(
                f"A deferred tensor is computed from a tensor of shape {list(self._alias.shape)} that "
                f"{cause}, so forward's values are gone. Read it, or clone() it, before that change, or "
                "pass defer=False."
            )
        return self.tensor

    def copy(self) -> None:
        """Take a copy, because the tensor is about to change. Gradients still reach the original."""
        if not self._loss():
            with torch_modes.recording_gradients():
                self._alias, self._version, self.is_copy = copy_span(self.tensor), None, True
        _live.pop(id(self), None)

    def pass_through(self, identity: Callable[[Tensor], Tensor]) -> None:
        """Have the gradients of what reads it from now on go through `identity`, which returns an alias."""
        self._alias = identity(self._alias)

    def lies_in(self, storages: set[int]) -> bool:
        return torch_tensors.storage_key(self._alias) in storages


def any_live() -> bool:
    return bool(_live)


def _before_change(storages: list[torch.UntypedStorage], change: writes.Change) -> None:
    copied = {id(s) for s in storages if change is not writes.Change.EXPOSURE or s.nbytes() <= COPY_ALLOWANCE}
    for reference in _live.valuerefs() if change is not writes.Change.MOVE else ():
        if (source := reference()) is not None and id(source._alias.untyped_storage()) in copied:
            source.copy()


writes.listeners.append(_before_change)
