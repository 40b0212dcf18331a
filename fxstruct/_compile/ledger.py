"""Choosing, for each call of a graph, a variant that keeps the whole step within the budget.

A step is the calls made up to a backward pass. One that has not been seen before runs on cautious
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
from torch.autograd.graph import Node

from fxstruct._budget import Parsed
from fxstruct._compat import torch_dynamo, torch_engine
from fxstruct._compile import overruns
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Variant
from fxstruct._compile.sharing import CallKey, GraphCall, budget_of, first_goal, plan_step, step_peak
from fxstruct._compile.variants import Variants
from fxstruct._model.planning import Goal
from fxstruct._model.sizes import Dims
from fxstruct._step.eager_code import EagerCode, compiled_node, estimate_eager_code

MAX_STEPS = 64  # kinds of step to remember

StepKey = tuple[CallKey, ...]


@dataclasses.dataclass
class _KnownStep:
    """A kind of step that has run before."""

    calls: list[GraphCall]
    eager: list[EagerCode]
    variants: dict[CallKey, Variant] | None = None  # once planned
    budget: int | None = None


@dataclasses.dataclass(eq=False)
class _Pending:
    """A call whose backward is still to come."""

    call: GraphCall
    variant: Variant
    dims: Dims  # the real sizes; the call's are rounded up
    node: "weakref.ref[Node]"
    leaves: set[int]
    thread: int = dataclasses.field(default_factory=threading.get_ident)


class Ledger:
    def __init__(self, budget: Parsed) -> None:
        self.budget = budget
        self._steps: dict[StepKey, _KnownStep] = {}
        self._thread = threading.local()
        self._planning = threading.RLock()

    def pending(self) -> list[_Pending]:
        """This thread's calls in the current step."""
        pending: list[_Pending] = vars(self._thread).setdefault("pending", [])
        pending[:] = [entry for entry in pending if entry.node() is not None]
        return pending

    def first_goal(self, graph: DynamoGraph, args: Sequence[object]) -> Goal:
        """The goal for a call that no known step accounts for."""
        upstream = any(isinstance(arg, Tensor) and not arg.is_leaf for arg in args)
        is_whole_step = graph.returns_loss and not (graph.ends_in_break or upstream or self.pending())
        goal = first_goal(self.budget, graph.dims_of(args), is_whole_step)
        return goal if goal.budget == "min" else goal._replace(dims=graph.rounded(goal.dims))

    def run(self, variants: Variants, *args: object) -> Any:
        if torch_dynamo.TracingContext.try_get() is not None:  # DDP calls each piece once on fake tensors
            return variants.compiled[0].run(*args)
        pending, dims = self.pending(), variants.graph.dims_of(args)
        leaves = {id(a): a for a in args if isinstance(a, Tensor) and a.requires_grad and a.is_leaf}
        new = leaves.keys() - (key for entry in pending for key in entry.leaves)
        call = GraphCall(variants, variants.graph.rounded(dims), sum(leaves[key].nbytes for key in new))
        with self._planning:
            variant = self._choose(call, dims, pending, args)
        outputs = variant.run(*args)
        if (node := compiled_node(outputs)) is not None:
            pending.append(_Pending(call, variant, dims, weakref.ref(node), new))
            results = [weakref.ref(t) for t in outputs if isinstance(t, Tensor) and t.dim()]
            node.register_prehook(functools.partial(self._before_backward, pending, pending[-1], results))
        return outputs

    def _choose(
        self, call: GraphCall, dims: Dims, pending: list[_Pending], args: Sequence[object]
    ) -> Variant:
        variants = call.variants
        so_far = (*(entry.call.key for entry in pending), call.key)
        if known := [key for key in self._steps if key[: len(so_far)] == so_far]:
            variant = self._planned(max(known, key=len))[call.key]
        else:
            variant = variants.for_goal(self.first_goal(variants.graph, args))
        if not variant.accepts(dims):
            variant = variants.compiled[0]  # Dynamo's own guards vouch for this one
        if isinstance(self.budget, int):
            variants.revise(variant, budget_bytes=self.budget)
        overruns.check_call(variants, variant, dims)
        return variant

    def _planned(self, key: StepKey) -> dict[CallKey, Variant]:
        step = self._steps[key]
        if step.variants is None:
            step.budget = budget_of(self.budget, step.calls, step.eager)
            step.variants = plan_step(step.calls, step.eager, step.budget)
        return step.variants

    def _before_backward(
        self, pending: list[_Pending], entry: _Pending, results: "list[weakref.ref[Tensor]]", _: object
    ) -> None:
        entry.call.holds_outputs = any(result() is not None for result in results)
        entry.call.variants.revise(entry.variant, holds_outputs=entry.call.holds_outputs)
        if entry not in pending:
            return
        entries = [other for other in pending if other.node() is not None]
        pending.clear()
        if self.budget == "min":
            return
        key = tuple(other.call.key for other in entries)
        with self._planning:
            if key not in self._steps:
                if len(self._steps) >= MAX_STEPS:
                    del self._steps[next(iter(self._steps))]
                eager = estimate_eager_code([other.node() for other in entries], entry.thread)
                self._steps[key] = _KnownStep([other.call for other in entries], eager)
            torch_engine.autograd_engine.queue_callback(functools.partial(self._after_backward, entries, key))

    def _after_backward(self, entries: list[_Pending], key: StepKey) -> None:
        """Check the step that has just run, and have the next planned again if this one did not fit."""
        step, first = self._steps.get(key), entries[0].variant
        if step is None or (budget := step.budget or first.plan.budget_bytes) is None:
            return
        calls = [entry.call for entry in entries]
        footprints = [entry.variant.footprint(entry.dims, entry.call.holds_outputs) for entry in entries]
        peak = step_peak(calls, footprints, step.eager)
        for known, call in zip(step.calls, calls, strict=True):
            if call.holds_outputs and not known.holds_outputs:
                known.holds_outputs = True
                step.variants = step.variants if peak <= budget else None
        if step.variants is None and len(calls) == 1 and not first.goal.rest_is_unknown and peak <= budget:
            step.variants = {calls[0].key: first}
        if peak > budget and (
            error := overruns.refusal(calls, [(e.variant, e.dims) for e in entries], budget)
        ):
            del self._steps[key]
            raise error
        overruns.warn_of_eager_code(calls[0].variants.warned, step.eager, peak, budget)
