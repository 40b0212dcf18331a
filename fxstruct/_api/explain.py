"""Planning a step on fake tensors, before any memory is allocated."""

import dataclasses
import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import sympy
from torch import nn

from fxstruct._api.marking import mark
from fxstruct._budget import Budget, Parsed, parse_budget, parse_bytes, parse_offload
from fxstruct._compat import torch_modules
from fxstruct._compile.backend import OPTIONS
from fxstruct._context import context
from fxstruct._errors import OptionError, reject_unknown
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._planner.report.plan import Plan
from fxstruct._planner.report.progress import progress
from fxstruct._planner.report.resident import OptimizerLike, resident_of
from fxstruct._planner.report.timeline import largest_size
from fxstruct._regions.selectors import Selectors, block_names, select
from fxstruct._runtime.dry.sizing import Sizer, Trial, check_options
from fxstruct._runtime.dry.twin import DynamicInputs, Twin
from fxstruct._runtime.rates import describe, rates_to_explain
from fxstruct._sizes import evaluator
from fxstruct._tape.offload import link_to, usable_host_bytes
from fxstruct._trace.examples import dynamic_dims, example_inputs


def explain(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    regions: Selectors | None = None,
    budget: Budget | None = None,
    dynamic_shapes: Any = None,
    compiler: str = "inductor",
    total: int | str | None = None,
    optimizer: OptimizerLike | None = None,
    tile: bool = True,
    defer: bool | None = None,
    offload: bool | int | str = False,
    rates: Mapping[str, float] | None = None,
    **unknown: object,
) -> Plan:
    """Plan one training step on fake tensors, as the backend or a limit would with torch's own kernels.

        plan = fxstruct.explain(model, (), batch, budget="6GiB")
        print(plan)

    Nothing is allocated and the model is left unchanged, so it may be on the meta device. It is then
    planned for the GPU if there is one.

    Args:
        args, kwargs: An example call of `model`.
        regions: Submodules to take as marked. With `offload` they are the blocks, as for `limit`.
        budget, total, compiler, tile, defer, offload: As for `backend`. With `offload` and no number, the
            plan has the lowest peak.
        dynamic_shapes: As for `torch.export`. Its `Dim` names become the symbols of `peak_formula`.
        optimizer: An optimizer, a function from parameters to one such as its class, or its state's size.
        rates: Any of `link` and `bandwidth` in bytes a second, and `flops`, `half_flops` and
            `attention_flops`. The others are as a limit last measured them on this GPU, or else assumed.

    Returns:
        The plan. A budget that cannot be met raises `BudgetError`.
    """
    reject_unknown(unknown, ("regions", "dynamic_shapes", "optimizer", "rates", *OPTIONS), "explain")
    check_options(compiler, tile, defer)
    if budget is not None and total is not None:
        raise OptionError("Give explain a budget, which is what a step adds, or a total, but not both.")
    args, kwargs = example_inputs(model, args, kwargs, "explain")
    model, host = torch_modules.uncompiled(model), parse_offload(offload)
    with progress("running the model on fake tensors"):
        twin = Twin(model, (args, kwargs), block_names(model, regions if host and regions else "auto"), tile)
        if regions is not None and not host:
            mark(twin.model, [twin.model.get_submodule(name) for name in select(model, regions)])
        inputs = DynamicInputs(twin, dynamic_dims(model, args, kwargs, dynamic_shapes))
        resident, batch = resident_of(model, optimizer, twin.device), evaluator(inputs.example)(inputs.nbytes)
        room = None if budget is None else parse_budget(budget)
        room = room if total is None else resident.left_of(parse_bytes(total), batch)
        host_bytes = usable_host_bytes(host) if link_to(twin.device) else 0
        defer = tile if host and defer is None else defer
        known, source = rates_to_explain(twin.device, rates or {})
        with context.setting(rates=known):
            plan = _plan(inputs, room or ("min" if host else None), defer, host_bytes)
            if inputs.example and (total is not None or host):
                plan = dataclasses.replace(plan, lowest=_lowest(inputs, plan, defer, host_bytes, bool(host)))
    text = describe(known, host_bytes > 0, source) if rates or twin.device.type != "cpu" else None
    return dataclasses.replace(plan, resident=resident, input_bytes=inputs.nbytes, rates=text)


def _plan(inputs: DynamicInputs, budget: Parsed | None, defer: bool | None, host_bytes: int) -> Plan:
    run = functools.partial(inputs.step, inputs.example)
    if budget is None:
        trial = Trial(Thresholds.first(0).untiled(), is_plain=True)
        return inputs.report(run(trial).as_profiled(), trial, inputs.example)
    trial, profile, aim = Sizer(run, defer, is_whole_step=True).size(budget, host_bytes)
    while (plan := profile.plan(1, aim)) is None:
        profile = run(trial := trial._replace(thresholds=profile.thresholds_for((), aim)))
    report = inputs.report(plan, trial._replace(is_plain=False), inputs.example)
    return dataclasses.replace(report, budget_bytes=aim)


def _lowest(inputs: DynamicInputs, plan: Plan, defer: bool | None, host_bytes: int, offloads: bool) -> Plan:
    """The lowest first step, at the size where `plan` has used up its budget."""
    formula, example = plan.peak_formula, inputs.example

    def fits(times: int) -> bool:
        dims = {symbol: times * size for symbol, size in example.items()}
        return evaluator(dims)(formula) <= (plan.budget_bytes or 0)

    times = max(1, largest_size(fits)) if formula.free_symbols else 1
    dims = {symbol: times * size for symbol, size in example.items()}
    first = Thresholds.first(plan.budget_bytes or plan.peak_bytes)
    if offloads:  # where the host's size matters, blocks are tiled, as the example's need not be
        first = first._replace(hidden=0, block_room=0)
    trial = Trial(first, math.inf, host_bytes and sys.maxsize, defers_outputs=defer is not False)
    run = functools.partial(inputs.step, dims)
    # A limit's first step is not tried on fakes, and so keeps its first thresholds.
    trial, profile = (trial, run(trial)) if offloads else Sizer(run, defer, True).lowest(trial, None)[:2]
    lowest = inputs.report(profile.as_profiled(), trial, dims)
    if not lowest.host_bytes:
        return lowest
    wanted = lowest.host_bytes * sympy.prod(symbol / size for symbol, size in dims.items())
    timeline = lowest.timeline.holding(sympy.Max(0, wanted - host_bytes), 0, "what the host has no room for")
    return dataclasses.replace(lowest, timeline=timeline)
