"""Names that released pickles hold, and where each of them lives now.

Importing this module makes the old names resolve.
"""

import importlib
import sys
import types

MOVED = {
    "_model.origin:Origin": "_ir.origin:Origin",
    "_model.resident:Resident": "_ir.resident:Resident",
    "_model.timeline:Allocation": "_ir.timeline:Allocation",
    "_model.timeline:Timeline": "_ir.timeline:Timeline",
    "_model.timeline:Use": "_ir.timeline:Use",
    "_step.allowance:Allowance": "_runtime.budget:MemoryBudget",
    "_step.installed:_call_unbound": "_eager.installed:_call_unbound",
    "_step.installed:_new_limited": "_eager.installed:_new_limited",
    "_step.limiter:Limiter": "_eager.limiter:Limiter",
    "_tiling.loop:Port": "_tiling.loop:TensorSpec",
    "_tiling.program:Step": "_tiling.program:Instruction",
    "_tiling.program:_step_by_name": "_tiling.program:_instruction_by_name",
}


def _alias(old: str, new: str) -> None:
    (old_module, old_name), (new_module, new_name) = (f"fxstruct.{path}".split(":") for path in (old, new))
    value = getattr(importlib.import_module(new_module), new_name)
    setattr(sys.modules.setdefault(old_module, types.ModuleType(old_module)), old_name, value)


for _old, _new in MOVED.items():
    _alias(_old, _new)
