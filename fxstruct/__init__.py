"""Transparent activation checkpointing that fits training into a byte budget."""

from pathlib import Path as _Path

# `fxstruct.passes` is installed inside this package. In a checkout it is the folder beside it.
if not _Path(__file__).with_name("passes").joinpath("__init__.py").exists():
    __path__.append(str(_Path(__file__).parents[1]))

from fxstruct import _released, passes  # noqa: F401
from fxstruct._compile.backend import backend
from fxstruct._errors import (
    BudgetError,
    Error,
    MemoryUseWarning,
    OptionError,
    ReplayError,
    StructureError,
    TraceError,
)
from fxstruct._explain import explain
from fxstruct._function import Function
from fxstruct._keep import keep
from fxstruct._limit import limit, plan_of
from fxstruct._marking import mark, unmark
from fxstruct._parallel import DataParallel, gather, scatter
from fxstruct._region import checkpoint, region
from fxstruct._report.plan import Plan
from fxstruct._structure import register
from fxstruct._transform import transform
from fxstruct._verify import verify

__all__ = [
    "BudgetError",
    "DataParallel",
    "Error",
    "Function",
    "MemoryUseWarning",
    "OptionError",
    "Plan",
    "ReplayError",
    "StructureError",
    "TraceError",
    "backend",
    "checkpoint",
    "explain",
    "gather",
    "keep",
    "limit",
    "mark",
    "passes",
    "plan_of",
    "region",
    "register",
    "scatter",
    "transform",
    "unmark",
    "verify",
]
