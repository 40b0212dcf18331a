"""Saying so when a budget cannot be met, or cannot be vouched for."""

import dataclasses
from collections.abc import Sequence

from fxstruct._budget import format_bytes
from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import GraphCall, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._errors import BudgetError, warn_once
from fxstruct._report.plan import infeasible
from fxstruct._sizes import Dims


def check_call(variants: Variants, variant: Variant, dims: Dims, budget: int) -> None:
    """Raise if one call alone is over the budget."""
    if (peak := variant.footprint(dims, False).peak) > budget:
        raise _infeasible(variant, dims, budget, peak)
    if doubt := variants.doubt(variant):
        message = (
            f"the budget of {format_bytes(budget)} cannot be guaranteed, because {doubt} {variant.plan!r}"
        )
        warn_once(variants.warned, "doubt", message)


def check_step(calls: Sequence[GraphCall], ran: Sequence[Variant], budget: int) -> None:
    """Raise if a step's graphs are over the budget by themselves, even on their minimum-memory variants."""
    if all(variant.goal.rest_is_unknown for variant in ran):
        released = [variant.footprint(call.dims, False) for call, variant in zip(calls, ran, strict=True)]
        if (lowest := step_peak(calls, released)) > budget:
            largest = max(range(len(ran)), key=lambda position: released[position].peak)
            raise _infeasible(ran[largest], calls[largest].dims, budget, lowest)


def _infeasible(variant: Variant, dims: Dims, budget: int, peak: int) -> BudgetError:
    plan = dataclasses.replace(variant.plan, dims=variant.model.all_dims(dims))
    return infeasible(plan, budget, peak, variant.model.device)
