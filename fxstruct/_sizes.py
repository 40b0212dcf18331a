"""Sizes as integers, or as sympy expressions of the dynamic dimensions."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

Size = Any  # an int or a sympy expression
Dims = Mapping[sympy.Symbol, int]

_CUDA_GRANULE = 512


def expression(size: int | torch.SymInt) -> Size:
    if isinstance(size, torch.SymInt):
        found = size.node.expr
        return int(found) if found.is_number else found
    return size


def allocated(size: int, device: torch.device) -> int:
    """`size` as the device's allocator counts it."""
    return rounded_up(size, _CUDA_GRANULE) if device.type == "cuda" else size


def bytes_of(value: object) -> int:
    """What a new tensor like `value` takes. Anything that is not a dense tensor takes nothing."""
    if not isinstance(value, Tensor) or value.device.type == "meta" or value.layout is not torch.strided:
        return 0
    return allocated(value.numel() * value.element_size(), value.device)


def evaluator(dims: Dims) -> Callable[[Size], int]:
    """A function from sizes to integers. A model has few distinct sizes, so it remembers them."""
    values = {symbol: sympy.Integer(value) for symbol, value in dims.items()}

    @functools.cache
    def evaluate(size: Size) -> int:
        if not isinstance(size, sympy.Basic):
            return int(size)
        return int(size.xreplace(values))

    return evaluate


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
