"""The step that is under way: its budget, its executor, and its way back to the controller."""

import contextlib
import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._budget import format_bytes
from fxstruct._compat import torch_tensors
from fxstruct._context import context
from fxstruct._errors import warn, warn_once
from fxstruct._planner.model.memory_trace import now
from fxstruct._planner.model.operator_trace import TiledBlocks
from fxstruct._planner.report.plan import Plan
from fxstruct._runtime.budget import MemoryBudget, StepBudget
from fxstruct._runtime.call import Call
from fxstruct._runtime.controller import (
    CachedPlan,
    Controller,
    Finished,
    OutOfMemory,
    OverBudget,
    Result,
    StepSignature,
)
from fxstruct._runtime.monitor import Measurement, MemoryMonitor, running
from fxstruct._runtime.rates import LinkWatch
from fxstruct._structure import tensors_in
from fxstruct._structure.storages import activations_behind

# Times the worst overrun so far, at which one is reported again.
_WORSE_OVERRUN = 1.5
_RETURNED_BY = "fxstruct.step"  # in the metadata of an autograd node
_ENDLESS = 2**62  # bytes: the budget of a backend that has none


class StepExecutor(Protocol):
    """Carries out one step: with gradients or without."""

    tiled: TiledBlocks

    @property
    def needs_trace(self) -> bool:
        """Whether it will make a profile from the allocator's reports."""

    def following(self, call: Call) -> contextlib.AbstractContextManager[object]:
        """A context in which the call's blocks are followed, and its wide results deferred."""

    def around_backward(self, is_part_of_forward: bool) -> contextlib.AbstractContextManager[object]: ...

    def report(self) -> Plan | None: ...

    def result(self, measurement: Measurement) -> Result: ...

    def explain_peak(self) -> str | None:
        """A sentence about the peak, if the executor knows better than the step."""


MakeExecutor = Callable[["Step"], StepExecutor]


class Runtime:
    """What lasts from one step to the next, for one limited model or one backend."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.budget, self.controller = budget, Controller()
        self.lock = threading.RLock()  # replicas plan one at a time
        self.has_stepped = self.has_second_derivatives = False
        self.flushes = 0  # of the allocator's cache, as of the latest backward's start
        self.worst_overrun = 0  # of those that were reported, in bytes over the budget
        self.latest: Step | None = None  # lives on for `plan_of`, even if its thread has ended
        self.watches: dict[torch.device, LinkWatch] = {}  # for each device that may offload
        self._steps = weakref.WeakKeyDictionary[threading.Thread, Step]()  # the latest of each

    def open_step(self) -> "Step | None":
        """This thread's step, if it has not had its backward yet."""
        step = self._steps.get(threading.current_thread())
        return step if step and step.monitor.takes_more_calls else None

    def new_step(
        self, call: Call, budget: StepBudget, signature: StepSignature, executor: MakeExecutor
    ) -> "Step":
        if previous := self._steps.get(thread := threading.current_thread()):
            previous.monitor.close()
        self.latest = self._steps[thread] = step = Step(self, call, budget, signature, executor)
        return step


class Step:
    """The calls of a model up to the end of their backward."""

    def __init__(
        self,
        runtime: Runtime,
        call: Call,
        budget: StepBudget,
        signature: StepSignature,
        executor: MakeExecutor,
    ) -> None:
        """Get a plan from the controller, make the executor for it, and start measuring."""
        self.runtime, self.device, self._signature = runtime, call.device, signature
        self.budget, self.resident, self._is_promised, unplanned = budget
        self._mark, self._adopted, self._is_of_graphs = object(), 0, call.size is not None
        self._calls: list[tuple[float, float]] = []
        with runtime.lock:
            controller = runtime.controller
            self.budget_bytes = controller.budget_bytes(signature, self.budget)
            room = self.budget_bytes and max(1, self.budget_bytes - unplanned)
            self.aim = room and max(1, room - controller.headroom(signature))  # for an executor with no plan
            self.watch = runtime.watches.get(self.device)
            self.cached_plan = self._get_plan(_ENDLESS if self.budget is None else room)
            self.executor = executor(self)
            self._link = self.watch and self.watch.link
            if self.watch:
                self.watch.prepare(self.cached_plan, controller.plans, self.aim)
        # Until it is measured, the peak is that of the latest step with its plan.
        self.measured_peak = self.cached_plan.measured_peak if self.cached_plan else None
        enough = 0 if self.measured_peak is None else self.budget_bytes or math.inf
        self.monitor = MemoryMonitor(self.device, self, self.executor.needs_trace, enough)

    def _get_plan(self, budget: int | None) -> CachedPlan | None:
        """A plan for the link as it is now, whose host memory is pinned. A refusal outdates the plan."""
        while True:
            if self.watch:
                self.watch.read()
            plan = self.runtime.controller.begin(self._signature, budget)
            if not (plan and self.watch) or self.watch.link.pool.grow_to(plan.host_bytes):
                return plan

    def use_host(self, nbytes: int) -> int:
        """Return how much of `nbytes` may be pinned."""
        if nbytes and self.watch is None and self.device.type != "cpu":
            self.watch = self.runtime.watches[self.device] = LinkWatch(self.device, nbytes)
        return self.watch.link.pool.cap if self.watch else nbytes

    @contextlib.contextmanager
    def calling(self, call: Call) -> Iterator[None]:
        """Around each call of a limited model, or of a graph."""
        start = now()
        try:
            with context.setting(step=self, call=call, link=self._link), running(self.monitor):
                yield
        except BaseException as error:
            self.monitor.close()
            if isinstance(error, torch.OutOfMemoryError):
                self.run_out_of_memory(error)
            raise
        finally:
            self._calls.append((start, now()))
            self.monitor.note_busy(start)

    @contextlib.contextmanager
    def around_backward(self, is_part_of_forward: bool) -> Iterator[None]:
        self.runtime.has_second_derivatives |= is_part_of_forward
        with context.setting(link=self._link), self.executor.around_backward(is_part_of_forward):
            yield

    def adopt(self, inputs: Iterable[Tensor]) -> None:
        """Count what eager code has saved before the step's first graph, unless a total has counted it."""
        if self.budget_bytes is None or not self.resident.between_steps or self.device.type == "cpu":
            self.monitor.adopt(storages := activations_behind(self.device, inputs))
            self._adopted = sum(storage.nbytes() for storage in storages)

    def follow(self, output: object) -> None:
        """Wait for a backward through a call's `output`."""
        self.monitor.follow(tensors := tensors_in(output))
        with torch_tensors.no_torch_function():
            for node in filter(None, (tensor.grad_fn for tensor in tensors)):
                node.metadata[_RETURNED_BY] = self._mark  # type: ignore[index]

    def has_returned(self, node: Node) -> bool:
        return node.metadata.get(_RETURNED_BY) is self._mark  # type: ignore[attr-defined]

    def plan(self) -> Plan | None:
        if (report := self.executor.report()) is None:
            return None
        return dataclasses.replace(
            report,
            budget_bytes=self.budget_bytes,
            measured_peak_bytes=self.measured_peak,
            resident=self.resident,
        )

    def overrun(self, measurement: Measurement) -> OverBudget | None:
        """The result of a step that went over, although a plan with more headroom could have fitted."""
        plan, peak, budget = self.cached_plan, measurement.peak, self.budget_bytes
        if plan and peak and budget and peak > budget and not plan.is_lowest:
            return OverBudget(peak, budget)
        return None

    def finish(self, measurement: Measurement) -> None:
        """A backward has ended the step."""
        self.measured_peak = measurement.peak or self.measured_peak
        if self.cached_plan:
            self.cached_plan.measured_peak = self.measured_peak
        self.runtime.budget.note_end_of_step()
        result = self.executor.result(measurement)
        if isinstance(result, Finished) and not (measurement.accumulates or self.runtime.has_stepped):
            result = Finished(result.peak)  # a first grad() may be a probe, as of a pipeline for its shapes
        self.runtime.has_stepped = True
        self._end(result)
        self.check(measurement)

    def run_out_of_memory(self, error: torch.OutOfMemoryError) -> None:
        """Have the next plan leave room, and say on the error what to change."""
        if not self.budget_bytes:
            return
        self._end(OutOfMemory(self.budget_bytes))
        plan = self.cached_plan
        took = f"was planned to take {format_bytes(plan.peak)}" if plan else "was a profiling step"
        advice = "Run the step again: the next plan leaves more room. If it fails too, use"
        error.add_note(
            f"fxstruct: this step {took}, with a budget {self._budget_text()}. "
            f"{advice if plan and not plan.is_lowest else 'Use'} a smaller batch, or set "
            "PYTORCH_ALLOC_CONF=expandable_segments:True if much memory is reserved but unallocated."
        )
        for obstacle in self.executor.tiled.obstacles:
            error.add_note(f"fxstruct: {obstacle}.")

    def _budget_text(self) -> str:
        resident = self.resident.between_steps
        beside = f" that was left beside {format_bytes(resident)} of weights and state" if resident else ""
        return f"of {format_bytes(self.budget_bytes or 0)}{beside}"

    def go_unmeasured(self, cause: str) -> None:
        if not self.runtime.budget.is_unlimited:
            message = (
                f"a step cannot be measured, because {cause}. Such steps may go over the budget with no "
                "warning, and recompute more than they need to."
            )
            warn_once(self.runtime.budget.warned, cause, message)

    def _end(self, result: Result) -> None:
        with self.runtime.lock:
            self.runtime.controller.end(self._signature, self.cached_plan, result)

    def check(self, measurement: Measurement) -> None:
        """Warn of the first step that goes over, and of any that goes much further over."""
        peak = measurement.peak or (measurement.trace.peak if measurement.trace else 0)
        runtime, budget = self.runtime, self.budget_bytes
        if budget and self._is_promised and peak - budget > _WORSE_OVERRUN * runtime.worst_overrun:
            runtime.worst_overrun = peak - budget
            text = f"a step peaked at {format_bytes(peak)}, over the budget {self._budget_text()}"
            sentences = (text, self._place_of_peak(peak, measurement), self._advice())
            warn(". ".join(filter(None, sentences)))

    def _place_of_peak(self, peak: int, measurement: Measurement) -> str | None:
        if (trace := measurement.trace) is None:
            return None
        moment = trace.moment_of_peak
        if known := self.executor.explain_peak():
            return known
        if self._adopted > peak - (self.budget_bytes or 0):
            saved = format_bytes(self._adopted)
            return f"{saved} were saved outside the compiled graphs, where only fxstruct.limit can recompute"
        if any(start <= moment <= end for start, end in self._calls):
            return "The peak was in forward"
        outside = trace.level(max((end for _, end in self._calls if end < moment), default=0))
        added = trace.level(min(moment, measurement.start_of_backward)) - outside
        if moment > measurement.start_of_backward and added < peak - (self.budget_bytes or 0):
            retained = " and retains the graph" if measurement.retains_graph else ""
            left = format_bytes(trace.level(now()))
            return f"The peak was in backward, which leaves {left} behind{retained}"
        text = f"Code outside the model, such as a loss or a teacher, added {format_bytes(added)}"
        untraced = "That includes any of its own that was not traced, where only fxstruct.limit can recompute"
        return f"{text}. {untraced}" if self._is_of_graphs else text

    def _advice(self) -> str:
        if not self.monitor.has_ended:  # it has no backward, so there is nothing to plan
            return "Use a smaller batch, or raise the budget."
        if (plan := self.cached_plan) and plan.is_lowest:
            return "No plan found needs less. Use a smaller batch, or raise the budget."
        cause = "took more than those that it was planned from" if plan else "was a profiling step"
        return (
            f"It {cause}, and the next is planned from what it took. If fxstruct.plan_of(model) "
            "stays over, use a smaller batch, or raise the budget."
        )


_latest = WeakIdKeyDictionary()  # by module or parameter: the order in which its step began, and the step
_order = itertools.count()


def note_use(step: Step, *owners: object) -> None:
    for owner in (owner for owner in owners if owner is not None and context.rehearsal is None):
        _latest[owner] = next(_order), weakref.ref(step)


def latest_step(owners: Iterable[object]) -> Step | None:
    steps = (step() for _, step in sorted(filter(None, map(_latest.get, owners)), reverse=True))
    return next(filter(None, steps), None)


class Plans(Sequence[Plan]):
    """A backend's plans, oldest first, each as of its latest step. A profiling step stands for the next."""

    def __init__(self) -> None:
        self._steps: dict[CachedPlan | None, Step] = {}

    def note(self, step: Step) -> None:
        if context.rehearsal is None:
            self._steps.pop(None, None)
            self._steps[step.cached_plan] = step

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: Any) -> Any:
        chosen = list(self._steps.values())[index]
        return [step.plan() for step in chosen] if isinstance(chosen, list) else chosen.plan()

    def __eq__(self, other: object) -> bool:
        return other is self or list(self) == other

    def __repr__(self) -> str:
        return repr(list(self))
