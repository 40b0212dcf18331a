"""Saying so when a budget cannot be met, or cannot be vouched for."""

import dataclasses
from collections.abc import Hashable, Sequence

from fxstruct._budget import format_bytes
from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import GraphCall, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._errors import BudgetError, warn_once
from fxstruct._model.planning import lowest_budget
from fxstruct._model.sizes import Dims
from fxstruct._report.plan import infeasible
from fxstruct._step.eager_code import EagerCode

EAGER_SHARE = 0.05  # of the budget: more eager code with weights than this voids the guarantee


def check_call(variants: Variants, variant: Variant, dims: Dims) -> None:
    """Raise if one call alone is over the budget."""
    if (budget := variant.plan.budget_bytes) is None:
        return
    if (peak := variant.footprint(dims, False).peak) > budget:
        raise _infeasible(variant, dims, budget, peak)
    if doubt := variants.doubt(variant):
        message = f"{_named(budget)} cannot be guaranteed, because {doubt} {variant.plan!r}"
        warn_once(variants.warned, "doubt", message)


def refusal(
    calls: Sequence[GraphCall], ran: Sequence[tuple[Variant, Dims]], budget: int
) -> BudgetError | None:
    """The error for a step whose graphs are over the budget by themselves, even on cautious plans."""
    if not all(variant.goal.rest_is_unknown for variant, _ in ran):
        return None
    released = [variant.footprint(dims, False) for variant, dims in ran]
    if (lowest := step_peak(calls, released, [EagerCode()] * (len(calls) + 1))) <= budget:
        return None
    variant, dims = max(ran, key=lambda pair: pair[0].footprint(pair[1], False).peak)
    return _infeasible(variant, dims, budget, lowest)


def _infeasible(variant: Variant, dims: Dims, budget: int, peak: int) -> BudgetError:
    plan = dataclasses.replace(variant.plan, dims=variant.model.all_dims(dims))
    return infeasible(plan, budget, lowest_budget(variant.model, peak))


def warn_of_eager_code(warned: set[Hashable], eager: Sequence[EagerCode], peak: int, budget: int) -> None:
    outside = sum(code.peak + code.gradients for code in eager)
    if peak > budget:
        message = (
            f"a step peaked at about {format_bytes(peak)}, over {_named(budget)}, with about "
            f"{format_bytes(outside)} outside the compiled graphs. The next is planned for what this one "
            "did. If it stays over, compile the model together with its loss, keep only the loss until "
            "backward, or raise the budget."
        )
        warn_once(warned, "doubt", message)
    elif any(code.gradients for code in eager) and outside > EAGER_SHARE * budget:
        message = (
            f"{_named(budget)} cannot be guaranteed, because layers outside the compiled graphs take an "
            f"estimated {format_bytes(outside)}. That much is set aside. Compile the whole model to be sure."
        )
        warn_once(warned, "doubt", message)


def _named(budget: int) -> str:
    return f"the budget of {format_bytes(budget)}"
