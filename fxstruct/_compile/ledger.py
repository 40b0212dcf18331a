"""Choosing, for each call of a graph, a variant that keeps the whole step within the budget.

A step is the calls made up to a backward pass. One that has not been seen before runs on the leanest
plans, unless a single graph evidently is all of it. Its backward then shows what the step consists of,
and the next like it gets plans that share the budget out.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxstruct._budget import Parsed, format_bytes
from fxstruct._compat import torch_dynamo, torch_engine
from fxstruct._compile.graph import Graph, Variant
from fxstruct._compile.planning import Goal, lowest_budget
from fxstruct._compile.sharing import Call, budget_of, share, step_peak
from fxstruct._errors import warn_once
from fxstruct._model.sizes import Dims
from fxstruct._report.plan import infeasible
from fxstruct._step.gaps import Gap, compiled_node, measure_gaps

MAX_STEPS = 64  # kinds of step to remember
EAGER_SHARE = 0.05  # of the budget: more eager code with weights than this voids the guarantee


@dataclasses.dataclass
class _Step:
    """A kind of step that has run before."""

    calls: list[Call]
    gaps: list[Gap]
    variants: dict[Any, Variant] | None = None  # by the key of a call, once planned
    budget: int | None = None

    def peak_with(self, variants: dict[Any, Variant]) -> int:
        footprints = [variants[call.key].footprint(call.dims, call.holds_outputs) for call in self.calls]
        return step_peak(self.calls, footprints, self.gaps)


@dataclasses.dataclass(eq=False)
class _Running:
    """A call whose backward is still to come."""

    call: Call
    variant: Variant
    dims: Dims  # the real sizes; the call's are rounded up
    node: "weakref.ref[Any]"
    leaves: set[int]
    thread: int = dataclasses.field(default_factory=threading.get_ident)


class Ledger:
    def __init__(self, budget: Parsed) -> None:
        self.budget = budget
        self._steps: dict[tuple[Any, ...], _Step] = {}
        self._thread = threading.local()
        self._planning = threading.RLock()

    def _running(self) -> list[_Running]:
        running: list[_Running] = vars(self._thread).setdefault("running", [])
        running[:] = [entry for entry in running if entry.node() is not None]
        return running

    def first_goal(self, graph: Graph, args: Sequence[Any]) -> Goal:
        """The goal for a call that no known step accounts for."""
        dims = graph.dims_of(args)
        upstream = any(isinstance(arg, Tensor) and not arg.is_leaf for arg in args)
        if graph.ends_in_break or not graph.returns_loss or upstream or self._running():
            return Goal.leanest(dims)
        return (
            Goal("min", dims, holds_outputs=False)
            if self.budget == "min"
            else Goal(self.budget, graph.rounded(dims))
        )

    def run(self, graph: Graph, *args: Any) -> Any:
        if torch_dynamo.TracingContext.try_get() is not None:  # DDP calls each piece once on fake tensors
            return graph.variants[0].run(*args)
        running, dims = self._running(), graph.dims_of(args)
        leaves = {
            id(arg): arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad and arg.is_leaf
        }
        new = leaves.keys() - (key for entry in running for key in entry.leaves)
        call = Call(graph, graph.rounded(dims), sum(leaves[key].nbytes for key in new))
        with self._planning:
            variant = self._choose(call, dims, running, args)
        outputs = variant.run(*args)
        if (node := compiled_node(outputs)) is not None:
            running.append(_Running(call, variant, dims, weakref.ref(node), new))
            results = [
                weakref.ref(output) for output in outputs if isinstance(output, Tensor) and output.dim()
            ]
            node.register_prehook(functools.partial(self._before_backward, running, running[-1], results))
        return outputs

    def _choose(self, call: Call, dims: Dims, running: list[_Running], args: Sequence[Any]) -> Variant:
        graph = call.graph
        so_far = (*(entry.call.key for entry in running), call.key)
        known = [key for key in self._steps if key[: len(so_far)] == so_far]
        variant = (
            self._planned(max(known, key=len))[call.key]
            if known
            else graph.variant(self.first_goal(graph, args))
        )
        if not variant.accepts(dims):
            variant = graph.variants[0]  # Dynamo's own guards vouch for this one
        if isinstance(self.budget, int):
            variant.plan.budget_bytes = self.budget
        budget = variant.plan.budget_bytes
        if budget is not None and (peak := variant.footprint(dims, False).peak) > budget:
            raise infeasible(variant.plan._at(dims), budget, lowest_budget(graph.model, peak))
        if budget is not None and (doubt := graph.doubt()):
            warn_once(
                graph.warned,
                "doubt",
                f"{_named(budget)} cannot be guaranteed, because {doubt} {variant.plan!r}",
            )
        return variant

    def _planned(self, key: tuple[Any, ...]) -> dict[Any, Variant]:
        step = self._steps[key]
        if step.variants is not None:
            return step.variants
        calls, gaps = step.calls, step.gaps
        budget = step.budget = budget_of(self.budget, calls, gaps)
        variants = {call.key: call.graph.variant(Goal.leanest(call.dims)) for call in calls}
        if goals := share(
            calls, gaps, [variants[call.key].footprint(call.dims, False) for call in calls], budget
        ):
            for call_key, goal in goals.items():
                shared = variants | {call_key: call_key[0].variant(goal)}
                if step.peak_with(shared) <= max(budget, step.peak_with(variants)):
                    variants = shared
        if len(calls) == 1 and step.peak_with(variants) > budget:
            variants = min(({calls[0].key: v} for v in calls[0].graph.variants), key=step.peak_with)
        step.variants = variants
        return variants

    def _before_backward(self, running: list[_Running], entry: _Running, results: list[Any], _: Any) -> None:
        entry.call.holds_outputs = any(result() is not None for result in results)
        entry.variant.plan._note_caller(entry.call.holds_outputs)
        if entry not in running:
            return
        entries = [other for other in running if other.node() is not None]
        running.clear()
        if self.budget == "min":
            return
        key = tuple(other.call.key for other in entries)
        with self._planning:
            if key not in self._steps:
                if len(self._steps) >= MAX_STEPS:
                    del self._steps[next(iter(self._steps))]
                gaps = measure_gaps([other.node() for other in entries], entry.thread)
                self._steps[key] = _Step([other.call for other in entries], gaps)
            torch_engine.autograd_engine.queue_callback(functools.partial(self._after_backward, entries, key))

    def _after_backward(self, entries: list[_Running], key: tuple[Any, ...]) -> None:
        """Check the step that has just run, and have the next planned again if this one did not fit."""
        step, first = self._steps.get(key), entries[0].variant
        if step is None or (budget := step.budget or first.plan.budget_bytes) is None:
            return
        calls = [entry.call for entry in entries]
        footprints = [entry.variant.footprint(entry.dims, entry.call.holds_outputs) for entry in entries]
        peak = step_peak(calls, footprints, step.gaps)
        for known, call in zip(step.calls, calls, strict=True):
            if call.holds_outputs and not known.holds_outputs:
                known.holds_outputs = True
                step.variants = step.variants if peak <= budget else None
        if step.variants is None and len(calls) == 1 and not first.goal.lean and peak <= budget:
            step.variants = {calls[0].key: first}
        if peak > budget and all(entry.variant.goal.lean for entry in entries):
            released = [entry.variant.footprint(entry.dims, False) for entry in entries]
            if (lowest := step_peak(calls, released, [Gap()] * len(step.gaps))) > budget:
                largest = max(entries, key=lambda entry: entry.variant.footprint(entry.dims, False).peak)
                del self._steps[key]
                raise infeasible(
                    largest.variant.plan._at(largest.dims),
                    budget,
                    lowest_budget(calls[0].graph.model, lowest),
                )
        _warn_of_eager_code(calls[0].graph, step.gaps, peak, budget)


def _warn_of_eager_code(graph: Graph, gaps: list[Gap], peak: int, budget: int) -> None:
    eager = sum(gap.peak + gap.gradients for gap in gaps)
    if peak > budget:
        message = (
            f"a step peaked at about {format_bytes(peak)}, "
            f"over {_named(budget)}, with about {format_bytes(eager)} "
            "outside the compiled graphs. "
            "The next is planned for what this one did. If it stays over, compile "
            "the model together with its loss, keep only the loss until backward, or raise the budget."
        )
        warn_once(graph.warned, "doubt", message)
    elif any(gap.gradients for gap in gaps) and eager > EAGER_SHARE * budget:
        message = (
            f"{_named(budget)} cannot be guaranteed, "
            "because layers outside the compiled graphs take an estimated "
            f"{format_bytes(eager)}. That much is set aside. Compile the whole model to be sure."
        )
        warn_once(graph.warned, "doubt", message)


def _named(budget: int) -> str:
    return f"the budget of {format_bytes(budget)}"
