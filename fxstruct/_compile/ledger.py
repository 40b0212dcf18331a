"""Choosing, for each call of a graph, a variant that keeps the whole step within the budget.

A step is the calls made up to a backward pass. One that has not been seen before runs on the leanest
plans, unless a single graph evidently is all of it. Its backward then shows what the step consists of,
and the next like it gets plans that share the budget out.
"""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fxstruct import _torch
from fxstruct._budget import Parsed, format_bytes
from fxstruct._compile.graph import Goal, Graph, Variant, margin
from fxstruct._compile.step import Call, Gap, baseline_footprint, measure_gaps, share, step_peak
from fxstruct._errors import warn_once
from fxstruct._plan import Plan, infeasible
from fxstruct.passes._sizes import Dims

MAX_STEPS = 64  # kinds of step to remember
EAGER_SHARE = 0.05  # of the budget: more eager code with weights than this voids the guarantee


@dataclasses.dataclass
class Step:
    """A kind of step that has run before."""

    calls: list[Call]
    gaps: list[Gap]
    variants: dict[Any, Variant] | None = None  # by the key of a call, once planned


@dataclasses.dataclass
class _Running:
    call: Call
    variant: Variant
    dims: Dims  # the real sizes; the call's are rounded up
    node: "weakref.ref[Any]"
    leaves: set[int]


def rounded_up(dims: Dims) -> Dims:
    """Sizes share a plan with their neighbours: 4, 6, 8, 12, 16, 24 and so on."""

    def bucket(size: int) -> int:
        power = 1 << max(size - 1, 0).bit_length()
        return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power

    return {symbol: bucket(size) for symbol, size in dims.items()}


class Ledger:
    def __init__(self, budget: Parsed, plans: list[Plan]) -> None:
        self.budget, self.plans = budget, plans
        self._steps: dict[tuple[Any, ...], Step] = {}
        self._thread = threading.local()
        self._planning = threading.RLock()

    def _running(self) -> list[_Running]:
        running: list[_Running] = vars(self._thread).setdefault("running", [])
        running[:] = [entry for entry in running if entry.node() is not None]
        return running

    def first_goal(self, graph: Graph, args: Sequence[Any]) -> Goal:
        """The goal for a call that no known step accounts for."""
        upstream = any(isinstance(arg, Tensor) and not arg.is_leaf for arg in args)
        alone = graph.returns_loss and not (graph.ends_in_break or upstream or self._running())
        dims = graph.dims_of(args)
        if not alone:
            return Goal.leanest(dims)
        if self.budget == "min":
            return Goal("min", dims, holds_outputs=False)
        return Goal(self.budget, graph.rounded(dims, rounded_up))

    def compile(self, graph: Graph, goal: Goal) -> Variant | Callable[..., Any]:
        variant = graph.fit(goal)
        if isinstance(variant, Variant):
            if isinstance(self.budget, int):
                variant.plan.budget_bytes = self.budget
            self.plans.append(variant.plan)
        return variant

    def _variant(self, graph: Graph, goal: Goal) -> Variant:
        """The variant for `goal`, compiled if no earlier one will do."""
        for variant in graph.variants:
            lowest = goal.budget == variant.goal.budget == "min" and goal.lean == variant.goal.lean
            same_dims = graph.complete(goal.dims) == graph.complete(variant.goal.dims)
            if variant.accepts(goal.dims) and (lowest or (same_dims and goal._replace(dims={}) == variant.goal._replace(dims={}))):
                return variant
        compiled = self.compile(graph, goal)
        assert isinstance(compiled, Variant)
        return compiled

    def run(self, graph: Graph, *args: Any) -> Any:
        running, dims = self._running(), graph.dims_of(args)
        leaves = {id(arg): arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad and arg.is_leaf}
        for entry in running:
            for key in entry.leaves & leaves.keys():
                del leaves[key]
        call = Call(graph, graph.rounded(dims, rounded_up), sum(leaf.nbytes for leaf in leaves.values()))
        with self._planning:
            variant = self._choose(call, dims, running, args)
        outputs = variant.run(*args)
        if (node := _compiled_node(outputs)) is not None:
            entry = _Running(call, variant, dims, weakref.ref(node), set(leaves))
            running.append(entry)
            results = [weakref.ref(out) for out in outputs if isinstance(out, Tensor) and out.dim()]
            node.register_prehook(functools.partial(self._before_backward, running, entry, results))
        return outputs

    def _choose(self, call: Call, dims: Dims, running: list[_Running], args: Sequence[Any]) -> Variant:
        graph = call.graph
        so_far = (*(entry.call.key for entry in running), call.key)
        known = [step for key, step in self._steps.items() if key[: len(so_far)] == so_far]
        variant = None
        if known and self.budget != "min":
            step = max(known, key=lambda step: len(step.calls))
            if step.variants is None:
                step.variants = self._plan(step)
            variant = step.variants[call.key]
        if variant is None or not variant.accepts(dims):
            variant = self._variant(graph, self.first_goal(graph, args))
        if not variant.accepts(dims):
            variant = graph.variants[0]  # Dynamo's own guards vouch for this one
        limit = variant.plan.budget_bytes
        if limit is not None and (lowest := variant.footprint(dims, False).peak) > limit:
            # A plan for rounded-up sizes that misses is already the lowest found.
            if isinstance(self.budget, int) or not known:
                raise infeasible(variant.plan._at(dims), limit, lowest + margin(graph.model, lowest) + 1)
        if graph.unbounded and limit is not None:
            message = f"the budget of {format_bytes(limit)} cannot be guaranteed, because a tensor's size depends on data. Bound it with torch._check."
            warn_once(graph.warned, "unbounded", message)
        return variant

    def _plan(self, step: Step) -> dict[Any, Variant]:
        calls, gaps = step.calls, step.gaps
        budget = self.budget
        if isinstance(budget, float):
            budget = int(budget * step_peak(calls, [baseline_footprint(call) for call in calls], gaps))
        assert isinstance(budget, int)

        def peak_with(variants: dict[Any, Variant], around: list[Gap]) -> int:
            return step_peak(calls, [variants[c.key].footprint(c.dims, c.holds_outputs) for c in calls], around)

        lean = {call.key: self._variant(call.graph, Goal.leanest(call.dims)) for call in calls}
        goals = share(calls, gaps, [lean[call.key].footprint(call.dims, False) for call in calls], budget)
        if goals is not None:
            shared = {key: self._variant(key[0], goal) for key, goal in goals.items()}
            if peak_with(shared, gaps) <= max(budget, peak_with(lean, gaps)):
                return shared
        return lean

    def _before_backward(self, running: list[_Running], entry: _Running, results: list[Any], _: Any) -> None:
        entry.call.holds_outputs = any(result() is not None for result in results)
        entry.variant.plan._note_caller(entry.call.holds_outputs)
        if any(other is entry for other in running):
            entries = [other for other in running if other.node() is not None]
            running.clear()
            if self.budget != "min":
                _torch.autograd_engine.queue_callback(functools.partial(self._after_backward, entries, self._step_of(entries)))

    def _step_of(self, entries: list[_Running]) -> Step:
        key = tuple(entry.call.key for entry in entries)
        with self._planning:
            if key not in self._steps:
                gaps = measure_gaps([entry.node() for entry in entries])
                self._steps[key] = Step([entry.call for entry in entries], gaps)
                if len(self._steps) > MAX_STEPS:
                    del self._steps[next(iter(self._steps))]
            return self._steps[key]

    def _after_backward(self, entries: list[_Running], step: Step) -> None:
        """Check the step that has just run, and have the next planned again if it did not fit."""
        calls = [entry.call for entry in entries]
        footprints = [entry.variant.footprint(entry.dims, entry.call.holds_outputs) for entry in entries]
        peak = step_peak(calls, footprints, step.gaps)
        graph, first = calls[0].graph, entries[0].variant
        budget = first.plan.budget_bytes
        if budget is None:
            return
        if peak <= budget and step.variants is None and len(calls) == 1 and not first.goal.lean:
            if first.footprint(calls[0].dims, calls[0].holds_outputs).peak <= budget:
                step.variants = {calls[0].key: first}
        for known, call in zip(step.calls, calls, strict=True):
            if call.holds_outputs and not known.holds_outputs:
                known.holds_outputs = True
                step.variants = step.variants if peak <= budget else None
        eager = sum(gap.peak + gap.gradients for gap in step.gaps)
        figures = f"the budget of {format_bytes(budget)}"
        if peak > budget:
            message = (
                f"a step of {len(calls)} compiled graph calls peaked at about {format_bytes(peak)}, over {figures}. "
                f"About {format_bytes(eager)} of it is outside the graphs. If it stays over, compile the model "
                "together with its loss, keep only the loss until backward, or raise the budget."
            )
            warn_once(graph.warned, "over", message)
        elif any(gap.gradients for gap in step.gaps) and eager > EAGER_SHARE * budget:
            message = (
                f"{figures} cannot be guaranteed, because layers outside the compiled graphs take an estimated "
                f"{format_bytes(eager)}. That much is set aside. Compile the whole model to be sure."
            )
            warn_once(graph.warned, "eager", message)


def _compiled_node(outputs: Sequence[Any]) -> Any:
    for output in outputs:
        node = getattr(output, "grad_fn", None)
        for _ in range(8):  # AOTAutograd rebuilds views of its outputs outside the node
            if node is None or _torch.is_compiled_function(_torch.function_of(node) or object):
                break
            node = node.next_functions[0][0] if node.next_functions else None
        else:
            continue
        if node is not None:
            return node
    return None
