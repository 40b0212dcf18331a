"""Deferred tensors: wide results that stand for their narrow inputs and a few operators."""

from fxstruct._deferred.mode import deferring
from fxstruct._deferred.tensor import DeferredTensor

__all__ = ["DeferredTensor", "deferring"]
