"""The explicit graph transform."""

import copy
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxstruct._budget import Budget, parse_budget
from fxstruct._compat import torch_dynamo, torch_modules
from fxstruct._compile.backend import Backend
from fxstruct._config import MAX_TRACES
from fxstruct._errors import BudgetError, OptionError, reject_unknown
from fxstruct._explain import explain
from fxstruct._limit import limit
from fxstruct._regions.selectors import Selectors, as_list, select
from fxstruct._report.plan import Plan
from fxstruct._runtime import step as running
from fxstruct._structure.state import Snapshot
from fxstruct._trace import ambient, edits
from fxstruct._trace.core import Weighted, stages_of, with_origins
from fxstruct._trace.examples import check_bounds, example_inputs
from fxstruct._trace.guards import Signature
from fxstruct._trace.trace import ModelGraph, Traced, trace, with_stand_ins
from fxstruct.passes import mark_regions, outline_regions, restore_outputs

Run = Callable[..., object]

_tracing = threading.RLock()  # a trace changes and restores the model and the generators


def transform(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    regions: Selectors | None = None,
    budget: Budget | None = None,
    dynamic_shapes: Any = None,
    **unknown: Any,
) -> fx.GraphModule:
    """Trace `model` on example inputs into a trainable GraphModule whose regions are recomputed.

        graph = fxstruct.transform(model, (x,), regions="auto")
        graph.print_readable()
        graph(x).loss.backward()

    The result shares the model's parameters and `state_dict` keys, and returns what the model returns.
    Inputs, modes or attributes that it was not traced for are traced when they are first met. With
    `budget`, more than the regions is recomputed where that is needed to fit. `dynamic_shapes` is as
    for `torch.export`: it names dimensions for `graph.plan`, and their bounds are enforced.
    """
    reject_unknown(unknown, ("regions", "budget", "dynamic_shapes"), "transform")
    args, kwargs = example_inputs(model, args, kwargs, "transform")
    if budget is not None:
        parse_budget(budget)
    options = _Options(None if regions is None else as_list(regions), budget, dynamic_shapes)
    graph = Transformed(torch_modules.uncompiled(model), options)
    with torch.enable_grad():
        variant = graph.variant_for(args, kwargs)
    if budget is not None:  # a budget that cannot be met fails here, and not at the first step
        plan = _dry_run_plan(graph, args, kwargs)
        # A trace has its sizes baked in, and a share of a step that ends outside it is not yet a number.
        if plan and variant.traced.is_plain and (dynamic_shapes is not None or plan.budget_bytes is None):
            plan = _explained_plan(model, args, kwargs, options) or plan
        graph._fxstruct_plan = plan
    return graph


def _explained_plan(model: nn.Module, args: Any, kwargs: Any, options: "_Options") -> Plan | None:
    try:
        return explain(model, args, kwargs, compiler="eager", **options._asdict())
    except (BudgetError, OptionError):
        raise
    except RuntimeError:  # it runs the model's Python under Dynamo, which takes less than the tracer does
        return None


def _dry_run_plan(graph: "Transformed", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
    """Run the example's forward and undo it. That plans the very graph that the first step will run."""
    snapshot = Snapshot(model=graph._source, args=args, kwargs=kwargs)
    owners = list(graph.parameters())
    earlier = running.latest_step(owners)
    try:
        with torch.enable_grad():
            args, kwargs, _ = with_stand_ins(args, kwargs)
            outputs = graph(*args, **kwargs)
        step = running.latest_step([graph, *owners])
        plan = None if step is None or step is earlier else step.plan()
        del outputs  # the step lasts as long as they do
        return plan
    finally:
        snapshot.restore()


def _graph_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], regions: Selectors | None
) -> Traced:
    traced = trace(model, args, kwargs, set() if regions is None else set(select(model, regions).values()))
    if regions is not None:
        mark_regions(traced.graph, regions, model=model)
    outline_regions(traced.graph)
    restore_outputs(traced.graph, traced.outputs)
    return traced


class _Options(NamedTuple):
    regions: Selectors | None
    budget: Budget | None
    dynamic_shapes: Any


@dataclasses.dataclass(eq=False)
class _Variant:
    """One trace, and how it is run."""

    traced: Traced
    as_traced: edits.Listing
    listing: edits.Listing  # of the graph that it has now
    runners: dict[bool, Run] = dataclasses.field(default_factory=dict)  # by whether they are compiled


class Transformed(ModelGraph):
    """Shows the graph of the first trace, and runs whichever trace stands for each call.

    An edit to the graph that it shows applies to every trace that came out the same as the first.
    """

    def __init__(self, model: nn.Module, options: _Options) -> None:
        super().__init__(model)
        # Under this prefix, a trace that reaches this module does not take them for the model's state.
        self._fxstruct_options = options
        self._fxstruct_plan: Plan | None = None
        self._fxstruct_variants: list[_Variant] = []
        self._fxstruct_backend = None if options.budget is None else Backend(options.budget, "eager")
        self._fxstruct_constants: dict[str, object] = {}
        self._fxstruct_as_traced = edits.listing(self)

    @property
    def plan(self) -> Plan | None:
        """With a budget: the plan of the latest step that has finished, and until then the example's."""
        if self._fxstruct_options.budget is None or self._fxstruct_options.dynamic_shapes is not None:
            return self._fxstruct_plan
        step = running.latest_step([self, *self.parameters()])
        if step is not None and step.measured_peak is not None:
            self._fxstruct_plan = step.plan() or self._fxstruct_plan
        return self._fxstruct_plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs)

    @torch_dynamo.never_compiled
    def variant_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        """Return the trace that suits this call, made now if need be, with the user's edits applied."""
        signature, variants = Signature(args, kwargs), self._fxstruct_variants
        variant = next(
            (variant for variant in reversed(variants) if variant.traced.stands_for(signature)), None
        )
        if variant is None:
            with _tracing:
                variant = self._add_variant(args, kwargs)
        listing = edits.listing(self)
        is_like_the_first = variant.as_traced == self._fxstruct_as_traced
        if is_like_the_first and variant.listing != listing:
            edits.copy_graph(self, variant.traced.graph, self._added_attributes())
            variant.listing, variant.runners = listing, {}
        elif not is_like_the_first and listing != self._fxstruct_as_traced:
            raise edits.not_carried(
                "this call needs another graph, since its inputs, modes or attributes differ"
            )
        return variant

    def _add_variant(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Variant:
        options, variants = self._fxstruct_options, self._fxstruct_variants
        check_bounds(self._source, args, kwargs, options.dynamic_shapes)
        traced = _graph_of(self._source, args, kwargs, options.regions)
        listing = edits.listing(traced.graph)
        torch_modules.children_table(self).update(torch_modules.children_table(self._source))
        if not variants and not self._is_edited():
            torch_modules.children_table(self).update(torch_modules.children_table(traced.graph))
            vars(self).update(
                traced.constants, _fxstruct_constants=traced.constants, _fxstruct_as_traced=listing
            )
            self.graph = traced.graph.graph
        variants.append(variant := _Variant(traced, listing, listing))
        if len(variants) > MAX_TRACES:
            del variants[1]
        return variant

    @torch_dynamo.never_compiled
    def runner_for(self, variant: _Variant) -> Run:
        """Return what runs a trace. A budget uses the backend if that changes nothing, or else `limit`."""
        graph, backend = variant.traced.graph, self._fxstruct_backend
        if backend is None or not torch.is_grad_enabled():
            run: Run = graph.run_graph
            return run
        compiles = variant.traced.is_plain and ambient.autograd_is_plain()
        if compiles not in variant.runners:
            stages = stages_of(graph)
            if compiles:
                run = torch.compile(
                    stages.core.run_graph, backend=with_origins(backend, stages.core), dynamic=False
                )
            else:
                run = limit(Weighted(stages.core), self._fxstruct_options.budget, defer=False)
            variant.runners[compiles] = stages.around(run)
        return variant.runners[compiles]

    def _is_edited(self) -> bool:
        return edits.listing(self) != self._fxstruct_as_traced

    def _added_attributes(self) -> dict[str, object]:
        """What the graph reads from this module, and no trace put there."""
        traced = self._fxstruct_constants
        return {
            name: value
            for name, value in edits.attributes_read(self).items()
            if value is not traced.get(name)
        }

    def train(self, mode: bool = True) -> "Transformed":
        self._source.train(mode)
        self.training = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """The model is what gets traced, so its own attributes are set on it."""
        source = vars(self).get("_source") if name not in vars(self) else None
        if source is not None and (name in vars(source) or name in torch_modules.children_table(source)):
            setattr(source, name, value)
        if source is None or name not in vars(source):
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transformed":
        return self._duplicate(lambda value: copy.deepcopy(value, memo))

    def __copy__(self) -> "Transformed":
        return self._duplicate(lambda value: value)

    def _duplicate(self, copied: Callable[[Any], Any]) -> "Transformed":
        """It has this graph, edits included, and traces its own model at its first call."""
        twin = Transformed(copied(self._source), copied(self._fxstruct_options))
        constants = self._fxstruct_constants
        vars(twin).update(
            constants, _fxstruct_constants=constants, _fxstruct_as_traced=self._fxstruct_as_traced
        )
        edits.copy_graph(self, twin, copied(self._added_attributes()), copied)
        twin._fxstruct_plan = self._fxstruct_plan
        return twin

    def __reduce__(self) -> Any:
        if self._is_edited():
            raise edits.not_carried("a pickle holds only the model, which is traced again when it is loaded")
        return _retransform, (self._source, *self._fxstruct_options)


def _retransform(
    model: nn.Module, regions: Selectors | None, budget: Budget | None, shapes: Any
) -> Transformed:
    """A loaded module traces itself at its first call. Pickles name this function, so it must not move."""
    return Transformed(model, _Options(regions, budget, shapes))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run(graph: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    variant = graph.variant_for(args, kwargs)
    with ambient.preserved(variant.traced.signature.settings):
        return graph.runner_for(variant)(*args, *kwargs.values())
