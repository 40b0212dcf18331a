"""Checking on the user's own model that regions, a limit or the backend change nothing."""

import bisect
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from fxstruct._budget import Budget
from fxstruct._compat import torch_callers
from fxstruct._config import MOST_LISTED
from fxstruct._errors import BudgetError, Error, MemoryUseWarning, OptionError
from fxstruct._planner.report.plan import Plan
from fxstruct._regions.selectors import block_names
from fxstruct._runtime import installed
from fxstruct._runtime.rehearsal import Rehearsal
from fxstruct._runtime.step import latest_step
from fxstruct._structure.state import Snapshot
from fxstruct._trace.examples import example_inputs, refuse_lazy
from fxstruct._trace.outcome import Outcome

_MOST_STEPS = 8  # a step is profiled again for each rung of tiling that it needs
_RAISES = "the step raises"

Run = Callable[[Collection[str] | None], Outcome]


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing differs."""

    differences: tuple[str, ...]
    region: str | None  # the first region that makes a difference, or the block in which a step's begins
    regions: tuple[str, ...]  # every region that ran
    steps: tuple[str, ...] = ()  # "profiling" or "planned", for each step of a limit or the backend
    plan: Plan | None = None  # of the last of them

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            ran = [f"{self.steps.count(kind)} {kind}" for kind in dict.fromkeys(self.steps)]
            text = f"{' and '.join(ran)} steps" if ran else f"{len(self.regions)} regions"
            text += " ran. Outputs, gradients, buffers and random state match the plain model."
            if (plan := self.plan) and not (plan.work.recomputed or plan.tiled or plan.host_bytes):
                text += " But this batch fits with nothing recomputed. To test more, pass budget=0.3."
            return text
        cause = "The model differs from itself between two plain runs"
        if self.steps:
            place = f", from {self.region!r} on" if self.region else ""
            cause = f"The {self.steps[-1]} step differs from the plain model{place}"
        elif self.region:
            cause = f"Region {self.region!r} is the first to differ from the plain model"
        more = [f"and {len(self.differences) - MOST_LISTED} more"] if self.differences[MOST_LISTED:] else []
        if self.steps and self.differences[-1].endswith("random state differs"):
            more.append("Inductor draws its own random numbers. If it runs here, verify with dropout off.")
        return "\n  ".join([f"{cause}:", *self.differences[:MOST_LISTED], *more])


def verify(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    budget: Budget | None = None,
) -> Report:
    """Run a forward and backward with fxstruct and without, and report what differs.

        report = fxstruct.verify(model, (x,))
        assert report, str(report)

    Outputs, buffers, random state and every gradient that leaves the model are compared. A limit or the
    backend starts afresh, and runs until a step is planned. Nothing inside the model or outside it is
    changed: its plans stay, no gradient is accumulated, and no hook on a parameter runs. The plain run must
    fit in memory, so use a small batch.

    Args:
        model: A module that has regions, is limited, or is compiled with fxstruct's backend.
        args, kwargs: The arguments of one call.
        budget: Stands in for the model's own. A share makes a small batch as tight as a large one.

    Returns:
        A report that is true if nothing differs. Otherwise it names the region or the block that does.
    """
    args, kwargs = example_inputs(model, args, kwargs, "verify")
    refuse_lazy(model, "verify")
    rehearsal = Rehearsal(budget)
    with torch.inference_mode(False), torch.enable_grad(), rehearsal.running(model):
        snapshot = Snapshot(model=model, args=args, kwargs=kwargs)

        def run(active: Collection[str] | None) -> Outcome:
            torch.clear_autocast_cache()  # a cached cast would tie this run's graph to another's
            try:
                return Outcome(model, args, kwargs, active, snapshot)
            finally:
                snapshot.rewind()
                torch.clear_autocast_cache()

        try:
            report = _compare(run, model, rehearsal)
        finally:
            snapshot.restore()
    if budget is not None and report and not report.steps:
        raise OptionError(
            "budget= stands in for that of a limit or the backend, and neither ran. Leave it out."
        )
    return report


def _compare(run: Run, model: nn.Module, rehearsal: Rehearsal) -> Report:
    plain, name = _plain(run, model), type(model).__name__
    regions = tuple(plain.regions)
    may_have_steps = not regions or any(
        installed.limiter_of(module) or torch_callers.is_compiled(module) for module in model.modules()
    )
    report = _compare_regions(run, plain) if regions else Report((), None, ())
    if report and may_have_steps:
        report = _compare_steps(run, plain, rehearsal, block_names(model, "auto"))
    if not (regions or rehearsal.steps):
        raise Error(
            f"No region ran in this {name}, and no limit. Call fxstruct.mark or fxstruct.limit on it, or "
            "compile it with fxstruct's backend, before verify."
        )
    return report


def _plain(run: Run, model: nn.Module) -> Outcome:
    try:
        plain = run(())
    except torch.OutOfMemoryError as error:
        plan = step.plan() if (step := latest_step([*model.modules(), *model.parameters()])) else None
        share = min(1, max(0.01, plan.peak_bytes / plan.baseline_peak_bytes)) if plan else 0.3
        raise Error(
            "The plain step does not fit in memory, so there is nothing to compare with. Pass a smaller "
            f"batch. Under a limit or the backend, give it the same share of its peak, as budget={share:.2f}."
        ) from error
    if not plain.has_gradients:
        raise Error(
            f"This {type(model).__name__} computes no gradient, so there is nothing to verify. Return a "
            "tensor that depends on a parameter or an input that requires one."
        )
    return plain


def _differences(run: Run, plain: Outcome, active: Collection[str] | None) -> tuple[str, ...]:
    try:
        return tuple(plain.differences(run(active), rounds_alike=active is not None))
    except (BudgetError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return (f"{_RAISES} {type(error).__name__}: {error}",)


def _compare_regions(run: Run, plain: Outcome) -> Report:
    """Compare runs with and without regions, and bisect for the first region that differs."""
    regions, differences = tuple(plain.regions), functools.partial(_differences, run, plain)
    if not (found := differences(regions)):
        return Report((), None, regions)
    if unrepeatable := differences(()):
        return Report(unrepeatable, None, regions)
    first = bisect.bisect(range(1, len(regions)), False, key=lambda count: bool(differences(regions[:count])))
    return Report(found, regions[first], regions)


def _compare_steps(run: Run, plain: Outcome, rehearsal: Rehearsal, blocks: Collection[str]) -> Report:
    """Compare each step of the limits and backends, up to the first that is planned or differs."""
    report = Report((), None, tuple(plain.regions))
    while report and "planned" not in report.steps and len(report.steps) < _MOST_STEPS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MemoryUseWarning)  # every output gets a gradient here
            found = _differences(run, plain, None)
        if not (steps := rehearsal.steps):  # it has no limit, or another backend has compiled it
            if found and found[0].startswith(_RAISES):
                raise Error(f"This model runs uncompiled, but when compiled {found[0]}")
            break
        if found and (unrepeatable := _differences(run, plain, ())):
            return Report(unrepeatable, None, report.regions)
        kind = "planned" if all(step.cached_plan for step in steps) else "profiling"
        block = next((block for block in blocks if found and f" {block}." in found[0]), None)
        report = Report(found, block, report.regions, (*report.steps, kind), steps[0].plan())
    return report
