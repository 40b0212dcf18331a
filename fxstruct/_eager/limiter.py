"""Running the steps of one eager model within its allowance."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fxstruct._call import calling
from fxstruct._compat import torch_autograd, torch_callers, torch_engine
from fxstruct._deferred import deferring
from fxstruct._eager.executor import Guide
from fxstruct._eager.profile import Profile
from fxstruct._eager.repertoire import Repertoire, Sample, careful_recipe
from fxstruct._eager.shapes import Shapes, growth, shapes_of
from fxstruct._errors import warn_once
from fxstruct._regions.label import Region, RegionCall
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.monitor import Measurement
from fxstruct._runtime.step import Step, limited_step, note_use
from fxstruct._runtime.trace import Trace
from fxstruct._structure import tensors_in
from fxstruct._tape import offload, recording

GUESSED_BUDGET = 32 * 2**20  # or half the weights: what to defer by, until "min" or a share has a number
SURPRISING_SHARE = 0.1  # of the budget, saved by operators that the plan did not expect
MAX_KINDS = 16


class Limiter:
    """It holds no module, so that copies and replicas of one need no care."""

    def __init__(self, allowance: MemoryBudget, blocks: Sequence[str], offloads: bool, defers: bool) -> None:
        self.allowance, self.blocks, self.offloads, self.defers = allowance, blocks, offloads, defers
        self.thread = threading.local()
        self.latest: Step | None = None
        self.region = Region("limit")
        self._kinds: dict[Hashable, Repertoire] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Limiter, (self.allowance, self.blocks, self.offloads, self.defers)

    @contextlib.contextmanager
    def calling(
        self, model: nn.Module, arguments: object, is_compiled: bool
    ) -> Iterator[Callable[[object], None]]:
        """Around one call of `model`. Hand its output to the function that this yields."""
        if _is_in_other_hands():
            yield lambda output: None
            return
        if not torch_autograd.hooks_are_allowed():
            message = "limit recomputes nothing here, because torch.func's gradients forbid hooks."
            warn_once(self.allowance.warned, "torch.func", message)
            yield lambda output: None
            return
        shapes = shapes_of(arguments)
        run: _Run | None = getattr(self.thread, "run", None)
        if run is None or not run.step.watch.takes_more_calls:
            if run is not None:
                run.step.watch.close()
            run = self.thread.run = self._new_run(model, arguments, shapes)
        with run.calling(model, arguments, shapes, is_compiled):
            yield lambda output: run.step.watch.follow(tensors_in(output))
        if run.step.watch.reached and run.step.watch.is_open:  # it ran a backward itself, and none may follow
            run.step.check(run.step.watch.measurement())
        if torch_callers.is_replica(model):  # its thread ends here, and another runs backward
            run.step.watch.close()

    def _new_run(self, model: nn.Module, arguments: object, shapes: Shapes) -> "_Run":
        weights = list(itertools.filterfalse(nn.parameter.is_lazy, model.parameters()))
        tensors = itertools.chain(weights, tensors_in(arguments))
        device = next(
            (t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu")
        )
        step = self.latest = Step(
            self.allowance,
            device,
            lambda: (*weights, *itertools.filterfalse(nn.parameter.is_lazy, model.buffers())),
        )
        step.is_limited, step.may_defer = True, self.defers
        note_use(step, model, *weights[:1])
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        kind = (
            tuple(map(len, shapes)),
            model.training,
            device,
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            weights[0].dtype if weights else None,
            len(trained),
            any(weight.grad is not None for weight in trained),  # then they take no new memory
        )
        repertoire = self._kinds.pop(kind, None) or Repertoire(device.type)
        self._kinds = dict([*self._kinds.items(), (kind, repertoire)][-MAX_KINDS:])
        guess = max(GUESSED_BUDGET, sum(weight.numel() * weight.element_size() for weight in weights) // 2)
        return _Run(self, step, repertoire, shapes, guess)


def _is_in_other_hands() -> bool:
    """Whether a tracer, a region, another limit or a checkpoint's second run decides what this call keeps."""
    is_traced = calling.is_observed() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    is_enclosed = recording.current() is not None or limited_step() is not None
    return is_traced or is_enclosed or torch_engine.in_backward() or not recording.can_record()


class _Run:
    """The eager side of one step."""

    def __init__(
        self, limiter: Limiter, step: Step, repertoire: Repertoire, shapes: Shapes, guess: int
    ) -> None:
        self.step, self._limiter, self._repertoire = step, limiter, repertoire
        budget = step.budget_bytes = repertoire.budget_for(shapes, step.budget)
        self._recipe = recipe = repertoire.choose(
            shapes, budget, isinstance(step.budget, float), limiter.defers
        )
        self._calls: list[Shapes] = []
        self._is_surprising = False
        self._trace = Trace([])
        self._retains_graph = False
        if recipe is None:
            self._widths = repertoire.widths_for(shapes, budget, guess)
            step.is_careful, step.planned = True, lambda: careful_recipe(self._sample()).plan
        else:
            sample = recipe.sample  # the same results are deferred at every size, so that the operators match
            self._widths = sample.widths._replace(
                wide=int(sample.widths.wide * growth(shapes, sample.calls[0]))
            )
            step.measured_peak = recipe.measured_peak
            step.is_lowest, step.planned = recipe.outcome.peak > recipe.limit, lambda: recipe.plan
        step.listeners.append(self._learn)
        step.begin(needs_trace=recipe is None)
        offloads = limiter.offloads and offload.link_to(step.device) is not None
        if limiter.offloads and not offloads:
            message = f"offloading changes nothing on {step.device.type}, whose memory is the host's."
            warn_once(step.allowance.warned, "offload", message)
        orders = recipe.orders if recipe else ()
        self._guide = Guide(orders, budget or math.inf, step.watch, offloads, len(limiter.blocks))

    @contextlib.contextmanager
    def calling(
        self, model: nn.Module, arguments: object, shapes: Shapes, is_compiled: bool
    ) -> Iterator[None]:
        recipe, guide = self._recipe, self._guide
        if recipe and recipe.sample.scale_of(shapes, len(self._calls)) > recipe.capacity:
            self._is_surprising = True
            guide.cancel_orders()
        self._calls.append(shapes)
        follows = recipe is not None and not self._is_surprising
        with self.step.calling(), contextlib.ExitStack() as stack:
            if not (recipe and follows and not recipe.outcome.dropped):
                call, inputs = RegionCall(self._limiter.region), tensors_in(arguments)
                guide.recording = stack.enter_context(recording.guided(call, guide, inputs))
                guide.begin_section("")
                stack.callback(guide.end_call)
                if not is_compiled:  # Dynamo would trace the hooks, and compile again when they change
                    self._watch_blocks(model, stack)
            if self._limiter.defers and not is_compiled and not (recipe and follows and not recipe.defers):
                policy = stack.enter_context(
                    deferring(wide_bytes=self._widths.wide, tile_bytes=self._widths.tile)
                )
                stack.callback(lambda: guide.journal.deferred.extend(policy.widths))
            yield

    def _watch_blocks(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        guide, thread = self._guide, threading.get_ident()
        # A replay that crossed into another block would need weights that have been sharded again.
        always_cut = torch_callers.shards_parameters()

        def begin(name: str, *call: object) -> None:
            if threading.get_ident() == thread and not torch_engine.in_backward():
                guide.begin_section(name, always_cut=always_cut)

        for name in self._limiter.blocks:
            with contextlib.suppress(AttributeError):  # the block has been taken out since
                block = model.get_submodule(name)
                stack.enter_context(block.register_forward_pre_hook(functools.partial(begin, name)))
                stack.enter_context(block.register_forward_hook(functools.partial(begin, "")))

    def _sample(self) -> Sample:
        profile = Profile(self._guide.journal, self._trace, self.step.device, self._retains_graph)
        return Sample(profile, self._calls, self._widths, self._trace.peak)

    def _learn(self, measurement: Measurement) -> None:
        step, recipe, repertoire = self.step, self._recipe, self._repertoire
        if step.has_graphs:  # the backend spends the budget, and the eager code stays careful
            repertoire.forget()
        elif recipe is None and measurement.trace is not None:
            self._trace, self._retains_graph = measurement.trace, measurement.retains_graph
            if repertoire.wants(self._calls[0]) or measurement.retains_graph:
                repertoire.learn(self._sample())
        elif recipe is not None:
            recipe.measured_peak = step.measured_peak
            budget = step.budget_bytes or recipe.outcome.peak
            if self._is_surprising or self._guide.unplanned_bytes > SURPRISING_SHARE * budget:
                repertoire.note_surprise()
            elif measurement.peak is not None and measurement.peak > budget and not step.is_lowest:
                repertoire.excess = max(
                    repertoire.excess + budget // 100, measurement.peak - recipe.outcome.peak
                )
