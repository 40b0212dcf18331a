"""Saying so when a budget cannot be met, or cannot be vouched for."""

import dataclasses
from collections.abc import Sequence

from fxstruct._budget import format_bytes
from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import GraphCall, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._errors import BudgetError, warn_once
from fxstruct._ir.planning import lowest_budget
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


def refusal(
    calls: Sequence[GraphCall], ran: Sequence[tuple[Variant, Dims]], budget: int
) -> BudgetError | None:
    """The error for a step whose graphs are over the budget by themselves, even on cautious plans."""
    if not all(variant.goal.rest_is_unknown for variant, _ in ran):
        return None
    released = [variant.footprint(dims, False) for variant, dims in ran]
    if (lowest := step_peak(calls, released)) <= budget:
        return None
    variant, dims = max(ran, key=lambda pair: pair[0].footprint(pair[1], False).peak)
    return _infeasible(variant, dims, budget, lowest)


def _infeasible(variant: Variant, dims: Dims, budget: int, peak: int) -> BudgetError:
    plan = dataclasses.replace(variant.plan, dims=variant.model.all_dims(dims))
    return infeasible(plan, budget, lowest_budget(variant.model, peak))
