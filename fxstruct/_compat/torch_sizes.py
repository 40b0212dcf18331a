"""Symbolic sizes: their example values, and evaluating them on numbers or on other symbols."""

import sys
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "tiling",
    interpret="torch.utils._sympy.interp:sympy_interp",
    PythonArithmetic="torch.utils._sympy.reference:PythonReferenceAnalysis",
    ConstantSource="torch._dynamo.source:ConstantSource",
    DimDynamic="torch.fx.experimental.symbolic_shapes:DimDynamic",
)
_this = sys.modules[__name__]


def hint(size: int | torch.SymInt) -> int:
    """The size in the example, read without adding a guard. 0 if only the data settles it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def evaluate(size: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """`size` with ints or SymInts for its symbols. Anything but an expression is returned as it is."""
    if not isinstance(size, sympy.Expr):
        return size
    return int(size) if size.is_Integer else _this.interpret(_this.PythonArithmetic, values, size)


def new_size(shape_env: Any, name: str, example: int) -> torch.SymInt:
    """A size that is equal to no other, whatever their examples."""
    source = _this.ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, dynamic_dim=_this.DimDynamic.DYNAMIC)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=example, source=source)
    return size
