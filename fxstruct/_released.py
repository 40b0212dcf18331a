"""Names that released pickles hold, and where each of them lives now.

Importing this module makes the old names resolve.
"""

import importlib
import sys
from typing import Any

from torch import nn

from fxstruct._api.marking import mark_of, set_mark
from fxstruct._runtime.installed import _limited_members
from fxstruct._structure.class_swap import new_swapped, restore_class

MODULES = {
    "_call.calling": "_tape.calling",
    "_eager.installed": "_runtime.installed",
    "_eager.limiter": "_runtime.limiter",
    "_function": "_structure.function",
    "_ir.origin": "_planner.graph",
    "_ir.resident": "_planner.report.resident",
    "_ir.timeline": "_planner.report.timeline",
    "_keep": "_api.region",
    "_marking": "_api.marking",
    "_model.origin": "_planner.graph",
    "_model.resident": "_planner.report.resident",
    "_model.timeline": "_planner.report.timeline",
    "_parallel": "_structure.parallel",
    "_region": "_api.region",
    "_report.plan": "_planner.report.plan",
    "_step.allowance": "_runtime.budget",
    "_step.installed": "_runtime.installed",
    "_step.limiter": "_runtime.limiter",
    "_tiling.module": "_tiling.rewriting",
    "_transform": "_api.transform",
}
NAMES = {
    "_keep:KeptOps": "_regions.policy:KeptOps",
    "_marking:_marked_members": "_released:_marked_members",
    "_marking:_new_marked": "_released:_new_marked",
    "_step.allowance:Allowance": "_runtime.budget:MemoryBudget",
    "_step.installed:_new_limited": "_released:_new_limited",
    "_tiling.loop:Port": "_tiling.loop:TensorSpec",
    "_tiling.program:Step": "_tiling.program:Instruction",
    "_tiling.program:_step_by_name": "_tiling.program:_instruction_by_name",
}


def _marked_members(cls: Any) -> dict[str, Any]:
    """A marked module was stored with a class of its own. It gives that up once its state is loaded."""

    def __setstate__(self: nn.Module, state: Any) -> None:
        cls.__setstate__(self, state)
        restore_class(self, _marked_members)
        set_mark(self, mark_of(self))

    return {"__setstate__": __setstate__}


def _new_marked(cls: type[nn.Module]) -> Any:
    return new_swapped(_marked_members, object.__new__, (cls,))


def _new_limited(make: Any, args: tuple[Any, ...]) -> Any:
    return new_swapped(_limited_members, make, args)


def _place(path: str) -> tuple[object, str]:
    module, name = path.split(":")
    return importlib.import_module(f"fxstruct.{module}"), name


for _old, _new in MODULES.items():
    sys.modules[f"fxstruct.{_old}"] = importlib.import_module(f"fxstruct.{_new}")
for _old, _new in NAMES.items():
    setattr(*_place(_old), getattr(*_place(_new)))
