"""Sizes as integers, or as sympy expressions of the dynamic dimensions."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from fxstruct._config import UNKNOWN_SIZE

Size = Any  # an int or a sympy expression
Dims = Mapping[sympy.Symbol, int]

_CUDA_GRANULE = 512


def expression(size: int | torch.SymInt) -> Size:
    if isinstance(size, torch.SymInt):
        found = size.node.expr
        return int(found) if found.is_number else found
    return size


def elements(tensor: Tensor) -> Size:
    return math.prod(map(expression, tensor.shape))


def allocated(size: Size, device: torch.device) -> Size:
    """`size` as the device's allocator counts it. Symbolic sizes are left exact, to stay readable."""
    if isinstance(size, sympy.Expr) and size.is_number:
        size = int(size)
    return rounded_up(size, _CUDA_GRANULE) if device.type == "cuda" else size


def bytes_of(value: Any) -> Size:
    """What a new tensor like `value` takes. Anything that is not a dense tensor takes nothing."""
    if not isinstance(value, Tensor) or value.device.type == "meta" or value.layout is not torch.strided:
        return 0
    return allocated(elements(value) * value.element_size(), value.device)


def evaluator(dims: Dims) -> Callable[[Size], int]:
    """A function from sizes to integers. A model has few distinct sizes, so it remembers them."""
    values = {symbol: sympy.Integer(value) for symbol, value in dims.items()}
    unknown = sympy.Integer(UNKNOWN_SIZE)

    @functools.cache
    def evaluate(size: Size) -> int:
        if not isinstance(size, sympy.Basic):
            return int(size)
        return int(size.xreplace({symbol: values.get(symbol, unknown) for symbol in size.free_symbols}))

    return evaluate


def larger(*sizes: Size) -> Size:
    return max(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Max(*sizes)


def smaller(*sizes: Size) -> Size:
    return min(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Min(*sizes)


def at_least(size: Size, threshold: int) -> bool:
    """A symbolic size may always be."""
    return not isinstance(size, int) or size >= threshold


def rounded_up(size: Size, multiple: int) -> Size:
    """A symbolic size is left exact, to stay readable."""
    return size + -size % multiple if isinstance(size, int) else size
