"""The explicit graph transform."""

import copy
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxstruct._api.explain import explain
from fxstruct._api.marking import mark
from fxstruct._budget import Budget, parse_budget
from fxstruct._compat import torch_dynamo, torch_modules
from fxstruct._compat.patches import overriding
from fxstruct._errors import BudgetError, OptionError, TraceError, logger, reject_unknown, warn
from fxstruct._planner.report.plan import Plan
from fxstruct._regions.selectors import Selectors, as_list, block_names, select
from fxstruct._runtime import step as running
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.dry.sizing import GraphSizes
from fxstruct._runtime.dry.twin import Twin
from fxstruct._runtime.limiter import Limiter
from fxstruct._runtime.rehearsal import rehearsed
from fxstruct._runtime.tiling import whole_tensors
from fxstruct._structure import tensors_in
from fxstruct._trace import ambient, edits
from fxstruct._trace.examples import check_bounds, example_inputs
from fxstruct._trace.guards import Signature
from fxstruct._trace.trace import ModelGraph, Traced, trace
from fxstruct._trace.tracer import unrecorded
from fxstruct.passes import mark_regions, restore_outputs
from fxstruct.passes._mark import mark_blocks
from fxstruct.passes._markers import lift_markers, place_markers, symbolic_tracer
from fxstruct.passes._outline import RegionModule, into_submodules

_MAX_TRACES = 32  # that a transformed module keeps, which bound its host memory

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
    Inputs, modes or attributes that it was not traced for are traced when they are first met.

    Args:
        args, kwargs: An example call of `model`.
        regions: Submodules to recompute, selected as for `mark`, beside those that are marked.
        budget: What a step may add. More than the regions is recomputed where that is needed to fit.
        dynamic_shapes: As for `torch.export`. It names dimensions for `graph.plan`, and bounds them.

    Returns:
        The graph, in which each region lies between two calls of a submodule.
    """
    reject_unknown(unknown, ("regions", "budget", "dynamic_shapes"), "transform")
    args, kwargs = example_inputs(model, args, kwargs, "transform")
    if budget is not None:
        parse_budget(budget)
    options = _Options(None if regions is None else as_list(regions), budget, dynamic_shapes)
    graph = Transformed(torch_modules.uncompiled(model), options)
    with torch.enable_grad():
        graph.variant_for(args, kwargs)
    if budget is not None:
        try:
            graph._fxstruct_plan = explain(model, args, kwargs, **options._asdict())
        except (BudgetError, OptionError):  # here, and not at the first step
            raise
        except Exception as error:
            logger.info("the first step makes the plan, since the model does not run on fakes: %r", error)
    return graph


def _graph_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], regions: Selectors | None
) -> Traced:
    traced = trace(model, args, kwargs, set() if regions is None else set(select(model, regions).values()))
    if regions is not None:
        mark_regions(traced.graph, regions, model=model)
    place_markers(traced.graph)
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
    in_blocks: fx.GraphModule | None = None  # the same with its blocks outlined, if there is a budget
    sizes: GraphSizes = dataclasses.field(default_factory=lambda: GraphSizes(None))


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
        budget = options.budget
        self._fxstruct_limiter = None if budget is None else Limiter(MemoryBudget(budget, None))
        self._fxstruct_constants: dict[str, object] = {}
        self._fxstruct_as_traced = edits.listing(self)
        self._fxstruct_modes: set[tuple[bool, ...]] = set()  # in which the graph that it shows is right
        _CHECKING_MODE.hold(self)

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
        variant = next((known for known in reversed(variants) if known.traced.stands_for(signature)), None)
        if variant is None:
            with _tracing:
                variant = self._add_variant(args, kwargs)
        listing = edits.listing(self)
        is_like_the_first = variant.as_traced == self._fxstruct_as_traced
        if is_like_the_first and variant.listing != listing:
            edits.copy_graph(self, variant.traced.graph, self._added_attributes())
            variant.listing, variant.in_blocks = listing, None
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
        self.share_children()
        if not variants and not self._is_edited():
            self._fxstruct_modes.clear()
            torch_modules.children_table(self).update(torch_modules.children_table(traced.graph))
            self._show(traced.constants, listing)
            self.graph = traced.graph.graph
        if listing == self._fxstruct_as_traced:
            self._fxstruct_modes.add(self._mode())
        variants.append(variant := _Variant(traced, listing, listing))
        if len(variants) > _MAX_TRACES:
            del variants[1]
        return variant

    def _show(self, constants: dict[str, object], as_traced: edits.Listing) -> None:
        vars(self).update(constants, _fxstruct_constants=constants, _fxstruct_as_traced=as_traced)

    def _mode(self) -> tuple[bool, ...]:
        return tuple(module.training for module in self._source.modules())

    def check_mode(self) -> None:
        """Raise before a tool runs the graph that this shows, if that may be another mode's."""
        if self._mode() not in self._fxstruct_modes:
            raise TraceError(
                "This transform shows a graph that was not traced in the model's present mode. "
                "Call it once, which is enough if the mode changes nothing, or else transform it again."
            )

    def _is_edited(self) -> bool:
        return edits.listing(self) != self._fxstruct_as_traced

    def _added_attributes(self) -> dict[str, object]:
        """What the graph reads from this module, and no trace put there."""
        read, traced = edits.attributes_read(self), self._fxstruct_constants
        return {name: value for name, value in read.items() if value is not traced.get(name)}

    def remove_regions(self) -> None:
        """Later traces have no regions and no budget. An edited graph loses its regions as one more edit."""
        is_edited = self._is_edited()
        super().remove_regions()
        regions = self._fxstruct_options.regions if is_edited else None
        self._fxstruct_options = self._fxstruct_options._replace(regions=regions, budget=None)
        self._fxstruct_limiter = self._fxstruct_plan = None
        if not is_edited:
            self._fxstruct_variants, self._fxstruct_as_traced = [], edits.listing(self)

    def __prepare_scriptable__(self) -> nn.Module:
        if self._is_edited():
            raise edits.not_carried("TorchScript compiles the model, as it would after unmark")
        return self._source

    def train(self, mode: bool = True) -> "Transformed":
        self._source.train(mode)
        self.training = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """The model is what gets traced, so its own attributes are set on it."""
        is_own = name in vars(self) or name == "graph" or name.startswith("_fxstruct")
        source = None if is_own else vars(self).get("_source")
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
        twin._show(self._fxstruct_constants, self._fxstruct_as_traced)
        edits.copy_graph(self, twin, copied(self._added_attributes()), copied)
        twin._fxstruct_plan, twin._fxstruct_modes = self._fxstruct_plan, set(self._fxstruct_modes)
        return twin

    def __reduce__(self) -> Any:
        if self._is_edited():
            raise edits.not_carried("a pickle holds only the model, which is traced again when it is loaded")
        return _retransform, (self._source, *self._fxstruct_options)


def _interpret(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Export and FX's interpreters run the graph that a module shows, and not its `forward`."""
    if isinstance(module := getattr(args[0], "module", None), Transformed):
        module.check_mode()
    return own(*args, **kwargs)


_CHECKING_MODE = overriding(fx.Interpreter, "run", _interpret)


def _retransform(
    model: nn.Module, regions: Selectors | None, budget: Budget | None, shapes: Any
) -> Transformed:
    """A loaded module traces itself at its first call. Pickles name this function, so it must not move."""
    return Transformed(model, _Options(regions, budget, shapes))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run(graph: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (tracer := symbolic_tracer()) is not None:
        graph.check_mode()
        if graph._fxstruct_limiter is not None:
            warn("a transform that is traced again keeps its regions, and loses its budget.")
        return edits.copy_to_tracer(graph, tracer, args, kwargs)
    with unrecorded():
        variant = graph.variant_for(args, kwargs)
    with ambient.preserved(variant.traced.signature.settings):
        if (limiter := graph._fxstruct_limiter) is None or not torch.is_grad_enabled():
            return variant.traced.graph.run_graph(*args, *kwargs.values())
        return _run_limited(limiter, variant, graph._fxstruct_options, args, kwargs)


@torch_dynamo.never_compiled
def _run_limited(limiter: Limiter, variant: _Variant, options: _Options, args: Any, kwargs: Any) -> Any:
    """Run a trace as a step of `limiter`. Its model's twin does the same, and so can size that step."""
    graph, model = variant.traced.graph, variant.traced.graph._source
    if variant.in_blocks is None:
        edits.copy_graph(graph, copy_ := ModelGraph(model), edits.attributes_read(graph))
        lift_markers(mark_blocks(copy_, model))
        variant.in_blocks = into_submodules(copy_)

    @functools.cache
    def twin() -> Twin:
        twin = Twin(model, (args, kwargs), block_names(model, "auto"), tiles=True)
        if options.regions is not None:
            mark(twin.model, [twin.model.get_submodule(name) for name in select(model, options.regions)])
        return twin

    parts = (part for part in variant.in_blocks.children() if isinstance(part, RegionModule))
    blocks = {part.region.name: part for part in parts if part.region.is_block}
    limiter, sizes = rehearsed(limiter, variant.sizes)
    call = dataclasses.replace(limiter.call_of(variant.in_blocks, "", (args, kwargs)), blocks=blocks)
    call = sizes.sized(call, lambda trial: twin().step(trial), limiter.runtime.open_step() is None)
    with limiter.calling(call, has_backward=True) as follow:
        output = variant.in_blocks(*args, *kwargs.values())
        if not sizes.defers_outputs:
            whole_tensors(tensors_in(output))  # in place
        follow(output)
    return output
