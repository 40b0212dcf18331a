"""Sizes as integers, or as sympy expressions of the dynamic dimensions."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

Size = Any  # an int or a sympy expression
Dims = Mapping[sympy.Symbol, int]

UNKNOWN_SIZE = 4096  # for a dimension that depends on data and has no bound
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
    return (
        -(-size // _CUDA_GRANULE) * _CUDA_GRANULE if device.type == "cuda" and isinstance(size, int) else size
    )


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
