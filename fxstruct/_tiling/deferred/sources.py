"""The real tensors that deferred ones are computed from, fixed as they were when forward read them."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxstruct._compat import torch_dynamo, torch_modes, torch_tensors
from fxstruct._errors import ReplayError
from fxstruct._tape.geometry import copy_span, geometry_of, span_of, view_storage
from fxstruct._tape.memory import is_parameter, is_small, owner_of

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}

_live: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()  # but for the copied ones


class Source:
    """An alias of a tensor, so that its storage and its place in autograd's graph stay what they were.

    A write that is announced has it copied first. Any other shows in its version or its checksum.
    """

    def __init__(self, tensor: Tensor, *, may_copy: bool = True) -> None:
        owner = owner_of(tensor)
        self.is_weight = is_parameter(tensor) or (owner.is_leaf and owner.requires_grad)
        self.was_read_with_grad = torch.is_grad_enabled()
        self._needs_grad = tensor.requires_grad and self.was_read_with_grad
        self._alias = tensor[...]
        self._version = None if tensor.is_inference() else torch_tensors.version(tensor)
        self._checksum: Tensor | None = None
        self.is_copy = False
        if may_copy and is_small(tensor):
            self.copy()
        elif may_copy:
            _live[id(self)] = self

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
            self._checksum = _checksum(self._alias)

    def read(self) -> Tensor:
        cause = self._loss()
        if not cause and self._checksum is not None:
            with torch_modes.no_python_dispatch():
                if (_checksum(self._alias) != self._checksum).any():
                    cause = "has been changed through .data"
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


CHECKSUM_PARTS = 1024  # separate sums, so that values which only change places show too


def _checksum(tensor: Tensor) -> Tensor:
    """Return sums of the bits of `tensor`, so that NaN equals itself."""
    with torch_modes.no_python_dispatch():
        span = tensor.detach().as_strided([span_of(geometry_of(tensor))], [1])
        bits = span.view(_BITS.get(span.element_size(), torch.int64))
        length = len(bits) // CHECKSUM_PARTS | 1  # odd, or a change of every sign would cancel out
        parts, rest = bits.tensor_split([len(bits) - len(bits) % length])
        sums = parts.view(-1, length).sum(1, dtype=bits.dtype)
        return torch.cat([sums, rest.sum(0, keepdim=True, dtype=bits.dtype)])


def any_live() -> bool:
    return bool(_live)


def before_write(targets: Iterable[Any]) -> None:
    """Copy the sources that share memory with any of `targets`."""
    with torch_tensors.no_torch_function():
        storages = {
            torch_tensors.storage_key(target)
            for target in (targets if _live else ())
            if isinstance(target, Tensor) and not torch_tensors.defines_dispatch(type(target))
            if torch_tensors.is_ordinary(target) and not torch_tensors.is_functorch_wrapper(target)
        }
        for reference in _live.valuerefs():
            if (source := reference()) is not None and source.lies_in(storages):
                source.copy()


@functools.cache
def watch_optimizers() -> None:
    """The hook stays, because removing one while an optimizer runs through them would raise."""
    register_optimizer_step_pre_hook(torch_dynamo.never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
    """Announce the writes to the optimizer's weights: now, and again after its closure."""

    def announce() -> None:
        before_write(weight for group in optimizer.param_groups for weight in group["params"])

    def announcing(closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            announce()
            return loss

        return call

    announce()
    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": announcing(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module):
        return (args[0], announcing(args[1]), *args[2:]), kwargs
    return None
