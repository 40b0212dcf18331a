"""The real tensors that deferred ones are computed from, kept as they were."""

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxstruct._compat import torch_dynamo, torch_tensors
from fxstruct._config import WEIGHT_SAMPLE
from fxstruct._errors import ReplayError
from fxstruct._tape.geometry import geometry_of, span_of

_live: "weakref.WeakSet[Source]" = weakref.WeakSet()


class Source:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._version = None if tensor.is_inference() else torch_tensors.version(tensor)
        base = torch_tensors.view_base(tensor)
        whole = tensor if base is None else base
        self.is_trained = whole.is_leaf and whole.requires_grad
        is_weight = self.is_trained or isinstance(whole, torch.nn.Parameter)
        self._sample = _sample_of(tensor).clone() if is_weight and tensor.numel() else None
        _live.add(self)
        _watch_optimizers()

    def read(self, is_late: bool) -> Tensor:
        """`is_late` says that the forward has returned, so that anything may have happened since."""
        tensor = self.tensor
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            raise _lost(tensor, "has been freed, as FSDP frees a weight between uses")
        if self._version is not None and torch_tensors.version(tensor) != self._version:
            raise _lost(tensor, "has been changed in place")
        if is_late and self._sample is not None and (_sample_of(tensor) != self._sample).any():
            raise _lost(tensor, "has been changed through .data")
        return tensor

    def copy(self) -> None:
        """Take a copy, because the tensor is about to change. Gradients still reach the original."""
        is_intact = self._version is None or torch_tensors.version(self.tensor) == self._version
        if is_intact and self.tensor.untyped_storage().nbytes():
            with torch.enable_grad():
                self.tensor = self.tensor.clone()
            self._version, self._sample, self.is_trained = None, None, False
        _live.discard(self)


def _sample_of(tensor: Tensor) -> Tensor:
    """Evenly spread elements, as bits, so that NaN equals itself."""
    span = span_of(geometry_of(tensor))
    step = span // WEIGHT_SAMPLE | 1
    spread = tensor.detach().as_strided([(span - 1) // step + 1, 1], [step, 1])
    return spread.contiguous().resolve_conj().view(torch.uint8)


def _lost(tensor: Tensor, cause: str) -> ReplayError:
    return ReplayError(
        f"A deferred tensor is computed from a tensor of shape {list(tensor.shape)} that {cause}, "
        "so forward's values are gone. Read it, or clone() it, before that change, or pass defer=False."
    )


def before_write(target: Tensor) -> None:
    if _live and type(target) in (Tensor, torch.nn.Parameter) and torch_tensors.is_ordinary(target):
        storage = torch_tensors.storage_key(target)
        for source in [s for s in _live if torch_tensors.storage_key(s.tensor) == storage]:
            source.copy()


@functools.cache
def _watch_optimizers() -> None:
    """The hook stays, because removing one while an optimizer runs through them would raise."""
    register_optimizer_step_pre_hook(torch_dynamo.never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    for source in [source for source in _live if source.is_trained]:
        source.copy()
