"""Deferred tensors: wide results that stand for their narrow inputs and a few operators."""

from fxstruct._tiling.deferred.mode import deferring
from fxstruct._tiling.deferred.tensor import DeferredTensor

__all__ = ["DeferredTensor", "deferring"]
