"""Transparent activation checkpointing that fits training into a byte budget."""

from pathlib import Path as _Path

# `fxstruct.passes` is installed inside this package. In a checkout it is the folder beside it.
if not _Path(__file__).with_name("passes").joinpath("__init__.py").exists():
    __path__.append(str(_Path(__file__).parents[1]))

from fxstruct import _released, passes  # noqa: F401
from fxstruct._api.explain import explain
from fxstruct._api.limit import limit, plan_of
from fxstruct._api.marking import mark, unmark
from fxstruct._api.region import checkpoint, keep, region
from fxstruct._api.transform import transform
from fxstruct._api.verify import verify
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
from fxstruct._planner.report.plan import Plan
from fxstruct._structure import register
from fxstruct._structure.function import Function
from fxstruct._structure.parallel import DataParallel, gather, scatter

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
