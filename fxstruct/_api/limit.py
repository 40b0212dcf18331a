"""A budget on a model itself, and the plan of a model's latest step."""

import dataclasses
from typing import TypeVar

import torch
from torch import nn

from fxstruct._api.marking import check_forward
from fxstruct._budget import Budget, parse_offload
from fxstruct._compat import sharding, torch_modules
from fxstruct._compile.backend import compile_by_name
from fxstruct._compile.block import compile_block
from fxstruct._errors import Error, OptionError, reject_unknown
from fxstruct._planner.report.plan import Plan
from fxstruct._planner.report.resident import resident_of
from fxstruct._regions.selectors import Selectors, block_names
from fxstruct._runtime import device_memory, installed
from fxstruct._runtime import step as running
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.limiter import Limiter

Model = TypeVar("Model", bound=nn.Module)


def limit(
    model: Model,
    budget: Budget | None = None,
    *,
    total: int | str | None = None,
    regions: Selectors = "auto",
    offload: bool | int | str = False,
    defer: bool = True,
    compile: bool = False,
    **unknown: object,
) -> Model:
    """Keep every training step of `model` within a number of bytes, in place.

        fxstruct.limit(model, "6GiB")          # what one forward and backward may add
        fxstruct.limit(model, total="22GiB")   # every tensor on the device
        fxstruct.limit(model)                  # the whole GPU, less a reserve

    Args:
        budget: Bytes, a size, a share of the peak without checkpointing, or "min".
        total: A bound on every tensor on the device, in place of `budget`.
        regions: The model's blocks, selected as for `mark`. By default, its repeated modules.
        offload: The most host memory to pin for activations, such as "48GiB". True is half of what is
            free, divided among the ranks on the host.
        defer: Whether a wide result such as the logits may be computed in tiles, and whole only if read.
        compile: Whether to compile each kind of block with Inductor, or the whole model if it has none.

    Returns:
        `model`. `unmark` undoes all this.
    """
    reject_unknown(unknown, ("budget", "total", "regions", "offload", "defer", "compile"), "limit")
    if not isinstance(model, nn.Module):
        raise OptionError(f"limit takes an nn.Module, not a {type(model).__name__}. Wrap a function in one.")
    for name, value in (("defer", defer), ("compile", compile)):
        if not isinstance(value, bool):
            raise OptionError(f"{name}= is True or False, not {value!r}.")
    host_bytes = parse_offload(offload)
    root = torch_modules.uncompiled(model)
    check_forward(root, "The model", "limit")
    memory = MemoryBudget(budget, total, fills_device=budget is None and total is None)
    if memory.fills_device and not torch.cuda.is_available():  # otherwise the model may yet be moved
        device_memory.require_gpu(torch.device("cpu"))
    blocks = block_names(root, regions)
    for module in root.modules():  # one step has one budget
        installed.remove(module)
    backend = (compile_block if blocks else compile_by_name) if compile else None
    for name in blocks:
        sharding.set_unit(root.get_submodule(name), True)
    installed.install(root, Limiter(memory, blocks, host_bytes, defer, backend))
    return model


def plan_of(model: nn.Module) -> Plan:
    """Get the plan of a model's latest training step.

        print(fxstruct.plan_of(model))

    Args:
        model: A module that is limited, or compiled with fxstruct's backend.

    Returns:
        The plan, with the peak that the allocator measured.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"plan_of takes an nn.Module, not a {type(model).__name__}.")
    step = running.latest_step([*model.modules(), *model.parameters()])
    if step is None or (plan := step.plan()) is None:
        raise Error(
            f"This {type(model).__name__} has no plan yet. Call fxstruct.limit on it or compile it with "
            "fxstruct's backend, and run a training step. To see a plan before that, use fxstruct.explain."
        )
    if plan.resident.between_steps:
        return plan
    return dataclasses.replace(plan, resident=resident_of(model, None, step.device))
