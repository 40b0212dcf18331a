"""Choosing, for each call of a graph, a variant that keeps the whole step within the budget.

A step is the calls made up to a backward pass. One that has not been seen before runs on cautious
plans, unless a single graph evidently is all of it. Its measurement then shows what the step consists of,
and the next like it gets plans that share the budget out.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._budget import Parsed
from fxstruct._compat import torch_callers, torch_dynamo, torch_engine, torch_modes
from fxstruct._compile import overruns
from fxstruct._compile.assignments import Assignment, Assignments
from fxstruct._compile.calls import Ran, with_surroundings
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Run, Variant
from fxstruct._compile.sharing import CallKey, GraphCall, first_goal
from fxstruct._compile.variants import Variants
from fxstruct._ir.planning import Goal
from fxstruct._regions import policy
from fxstruct._report.plan import Plan, combined
from fxstruct._runtime import step as running
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.live import activations_behind
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.step import Step
from fxstruct._runtime.trace import now
from fxstruct._tape import recording


@dataclasses.dataclass(eq=False)
class _Account:
    """The graphs' side of one step."""

    step: Step
    assignment: Assignment | None = None
    ran: list[Ran] = dataclasses.field(default_factory=list)
    leaves: set[int] = dataclasses.field(default_factory=set)
    has_strayed: bool = False  # from its assignment

    def plan(self) -> Plan:
        if len(self.ran) == 1:
            variant, dims = self.ran[0].variant, self.ran[0].call.dims
            return dataclasses.replace(variant.plan, dims=variant.model.all_dims(dims))
        return combined([(entry.variant.plan, entry.call.dims, {}) for entry in self.ran], None)


class Ledger:
    def __init__(self, allowance: MemoryBudget) -> None:
        self.allowance = allowance
        self._assignments = Assignments()
        self._latest: dict[CallKey, Variant] = {}
        self._measured: dict[CallKey, int | None] = {}  # by the first call of a step
        self._thread = threading.local()
        self._planning = threading.RLock()

    def _open_account(self) -> _Account | None:
        account: _Account | None = getattr(self._thread, "account", None)
        return account if account and account.step.watch.takes_more_calls else None

    def pending(self) -> list[Ran]:
        """This thread's calls in the current step."""
        account = self._open_account()
        return [entry for entry in account.ran if entry.node() is not None] if account else []

    def budget_now(self, args: Sequence[object]) -> Parsed | None:
        account = self._open_account()
        step = running.limited_step() or (account and account.step)
        return step.budget if step else self.allowance.for_step(_device_of(args), lambda: _weights(args))[0]

    def first_goal(self, graph: DynamoGraph, args: Sequence[object]) -> Goal:
        """The goal for a call that no known step accounts for."""
        budget = self.budget_now(args)
        upstream = any(isinstance(arg, Tensor) and not arg.is_leaf for arg in args)
        is_whole_step = graph.returns_loss and not (graph.ends_in_break or upstream or self.pending())
        if graph.sources and self._assignments and budget != "min":
            is_whole_step = False  # sizes vary, and the cautious plan serves them all until one is common
        return first_goal(budget, graph.dims_of(args), is_whole_step)

    def run_without_backward(self, run: Run, *args: object) -> Any:
        """A frozen part has nothing to plan. But one that begins a step may be over the budget by itself."""
        if (
            self.allowance.is_unlimited
            or not _is_training()
            or running.limited_step()
            or self._open_account()
        ):
            return run(*args)
        step = Step(self.allowance, _device_of(args), lambda: _weights(args))
        step.is_lowest = True
        step.begin(needs_trace=False)
        with step.calling():
            outputs = run(*args)
            measurement = step.watch.measurement()
        step.check(measurement)
        return outputs

    def run(self, variants: Variants, *args: object) -> Any:
        call = GraphCall(variants, variants.graph.dims_of(args), 0)
        if not _is_training():  # a second run has to save what the first did
            return self._latest.get(call.key, variants.compiled[0]).run(*args)
        leaves = {id(a): a for a in args if isinstance(a, Tensor) and a.requires_grad and a.is_leaf}
        with self._planning:
            account = self._account_for(call, args)
        step, new = account.step, leaves.keys() - account.leaves
        call.gradients = sum(leaves[key].nbytes for key in new)
        account.leaves |= new
        with step.calling():
            with self._planning:
                variant = self._latest[call.key] = self._choose(account, call, args)
            start = now()
            with _left_to_the_graph(step):
                outputs = variant.run(*args)
            if (node := torch_engine.compiled_node(outputs)) is not None:
                accumulates = any(leaf.grad is not None for leaf in leaves.values())
                entry = Ran(call, variant, weakref.ref(node), accumulates, start, now())
                account.ran.append(entry)
                step.planned = account.plan
                results = [weakref.ref(t) for t in outputs if isinstance(t, Tensor) and t.dim()]
                node.register_prehook(step.watch.link())
                node.register_prehook(functools.partial(_before_backward, step, entry, results))
                node.register_hook(functools.partial(_after_backward, step, entry))
        return outputs

    def _account_for(self, call: GraphCall, args: Sequence[object]) -> _Account:
        account: _Account | None = getattr(self._thread, "account", None)
        limited = running.limited_step()
        if account and (account.step is limited if limited else account.step.watch.takes_more_calls):
            return account
        if account:
            account.step.watch.close()
        step = limited or Step(self.allowance, _device_of(args), lambda: _weights(args))
        account = self._thread.account = _Account(step)
        step.has_graphs = True
        step.listeners.append(functools.partial(self._learn, account))
        if step.budget not in (None, "min"):
            assert step.budget is not None
            account.assignment = self._assignments.choose(call, step.budget)
        if assignment := account.assignment:
            step.budget_bytes = step.budget if isinstance(step.budget, int) else assignment.budget
            step.measured_peak = assignment.measured_peak
        elif step.budget in (None, "min"):
            step.measured_peak = self._measured.get(call.key)
        step.is_careful = assignment is None
        step.is_lowest = assignment is not None and assignment.is_lowest
        if not limited:
            step.begin(
                needs_trace=step.budget not in (None, "min") and not self._assignments.has_measured(call)
            )
            if step.budget_bytes is None or not step.resident.between_steps or step.device.type == "cpu":
                step.watch.adopt(activations_behind(step.device, (a for a in args if isinstance(a, Tensor))))
            owners = (
                torch_callers.outermost_caller(),
                next((a for a in args if isinstance(a, nn.Parameter)), None),
            )
            running.note_use(step, *(owner for owner in owners if owner is not None))
        return account

    def _choose(self, account: _Account, call: GraphCall, args: Sequence[object]) -> Variant:
        step, assignment, variants, dims = account.step, account.assignment, call.variants, call.dims
        if step.budget is None:
            return variants.for_goal(Goal(None, variants.compiled[0].goal.dims))
        position = len(account.ran)
        if assignment and assignment.serves(position, variants, dims, step.budget):
            variant = assignment.variants[position]
        else:
            account.has_strayed = assignment is not None
            variant = self._unassigned(account, call, args)
        if not variant.accepts(dims):
            variant = variants.compiled[0]  # Dynamo's own guards vouch for this one
        if isinstance(step.budget, int):
            variants.revise(variant, budget_bytes=step.budget)
        elif not account.ran and not assignment and not variant.goal.rest_is_unknown:
            step.budget_bytes = variant.plan.budget_bytes
        if step.budget_bytes is not None:
            overruns.check_call(variants, variant, dims, step.budget_bytes)
        return variant

    def _unassigned(self, account: _Account, call: GraphCall, args: Sequence[object]) -> Variant:
        variants, budget = call.variants, account.step.budget
        first, is_new = variants.compiled[0], not (account.ran or self._assignments.has_measured(call))
        if budget == "min":
            return variants.for_goal(self.first_goal(variants.graph, args))
        if is_new and (first.goal.budget, first.goal.dims) == (budget, call.dims):
            return first  # it has just been compiled for this very call
        variant = variants.for_goal(Goal.cautious(call.dims))
        if isinstance(budget, int) and variant.footprint(call.dims, False).peak > budget and not account.ran:
            return variants.for_goal(
                first_goal(budget, call.dims, True)
            )  # a plan for its own size may yet fit
        return variant

    def _learn(self, account: _Account, measurement: Measurement) -> None:
        step, assignment, trace = account.step, account.assignment, measurement.trace
        ran = account.ran
        for entry in ran:
            step.spans_in_graphs += [(entry.start, entry.end), (entry.backward_start, entry.backward_end)]
            entry.call.variants.revise(entry.variant, measured_peak_bytes=step.measured_peak)
        if ran:
            self._measured[ran[0].call.key] = step.measured_peak
        if not ran or step.budget in (None, "min"):
            return
        budget, peak = step.budget_bytes, measurement.peak or (trace.peak if trace else 0)
        is_over = budget is not None and peak > budget
        with self._planning:
            is_new = not self._assignments.has_measured(ran[0].call)
            if trace is not None and (is_new or is_over or account.has_strayed or assignment is None):
                calls = with_surroundings(ran, trace, budget or peak)
                self._assignments.note(calls)
                if (
                    not assignment
                    and budget
                    and not is_over
                    and not any(e.variant.goal.rest_is_unknown for e in ran)
                ):
                    self._assignments.add(
                        Assignment(calls, [e.variant for e in ran], budget, isinstance(step.budget, float))
                    )
            if assignment:
                assignment.measured_peak = step.measured_peak
                if account.has_strayed or (is_over and not assignment.is_lowest):
                    self._assignments.withdraw(assignment, peak, is_explained=account.has_strayed)
        if budget and (is_over or not measurement.peak):
            calls = [entry.call for entry in ran]
            if error := overruns.refusal(calls, [(entry.variant, entry.call.dims) for entry in ran], budget):
                raise error


def _is_training() -> bool:
    """False when DDP tries a piece on fake tensors, and when stock checkpointing runs a block again."""
    traces = torch_dynamo.TracingContext.try_get() is not None or torch_modes.is_tracing()
    return torch.is_grad_enabled() and not traces and not torch_engine.in_backward()


def _device_of(args: Sequence[object]) -> torch.device:
    devices = (arg.device for arg in args if isinstance(arg, Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _weights(args: Sequence[object]) -> list[Tensor]:
    owner = torch_callers.outermost_caller()
    whole = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
    return [*whole, *(arg for arg in args if isinstance(arg, nn.Parameter))]


@contextlib.contextmanager
def _left_to_the_graph(step: Step) -> Iterator[None]:
    """Its plan accounts for its memory, so a limit's recording drops none, and no log counts it."""
    tape = recording.current() if step.is_limited else None
    step.watch.log.is_paused = True
    try:
        with tape.keeping(policy.save_everything) if tape else contextlib.nullcontext():
            yield
    finally:
        step.watch.log.is_paused = False


def _before_backward(step: Step, entry: Ran, results: "list[weakref.ref[Tensor]]", _: object) -> None:
    entry.call.holds_outputs = any(result() is not None for result in results)
    entry.call.variants.revise(entry.variant, holds_outputs=entry.call.holds_outputs)
    entry.backward_start, step.watch.log.is_paused = now(), True


def _after_backward(step: Step, entry: Ran, *gradients: object) -> None:
    entry.backward_end, step.watch.log.is_paused = now(), False
