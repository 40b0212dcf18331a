"""The explicit graph transform."""

import copy
import threading
from typing import Any

import torch
from torch import fx, nn

from fxstruct._budget import Budget, parse_budget
from fxstruct._compat import torch_dynamo, torch_modules
from fxstruct._compile.backend import Backend
from fxstruct._errors import TraceError, reject_unknown
from fxstruct._explain import explain
from fxstruct._regions.selectors import Selectors, as_list
from fxstruct._report.plan import Plan
from fxstruct._trace import ambient
from fxstruct._trace.examples import dynamic_dims, example_inputs
from fxstruct._trace.trace import Call, ModelGraph, Trace

MAX_TRACES = 32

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
    graph = Transformed(
        torch_modules.uncompiled(model), None if regions is None else as_list(regions), budget, dynamic_shapes
    )
    with torch.enable_grad():
        graph.trace_for(args, kwargs)
    if budget is not None:  # a budget that cannot be met fails here, and not at the first step
        options: dict[str, Any] = {"regions": regions, "budget": budget, "dynamic_shapes": dynamic_shapes}
        graph.plan = explain(model, args, kwargs, compiler="eager", **options)
    return graph


class Transformed(ModelGraph):
    """Shows the graph of the first trace, and runs whichever trace stands for each call."""

    def __init__(
        self, model: nn.Module, regions: Selectors | None, budget: Budget | None, shapes: Any
    ) -> None:
        super().__init__(model)
        self.plan: Plan | None = None
        self._options = regions, budget, shapes
        self._traces: list[Trace] = []
        self._backend = None if budget is None else Backend(budget, "eager")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self, args, kwargs)

    @torch_dynamo.never_compiled
    def trace_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        call = Call(args, kwargs)
        trace = next((trace for trace in reversed(self._traces) if trace.stands_for(call)), None)
        if trace is None:
            with _tracing:
                trace = self._add_trace(args, kwargs)
        return trace

    def _add_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
        regions, _, shapes = self._options
        for dynamic in (
            dynamic_dims(self._source, args, kwargs, shapes) if _names_all(shapes, args, kwargs) else ()
        ):
            size, (low, high) = dynamic.tensor.shape[dynamic.dim], dynamic.bounds
            if (low is not None and size < low) or (high is not None and size > high):
                raise TraceError(
                    f"Dimension {dynamic.dim} of the input {dynamic.path} is {size}, "
                    "but dynamic_shapes bounds "
                    f"{dynamic.size} to [{low}, {high}]. Widen the Dim."
                )
        trace = Trace(self._source, args, kwargs, regions)
        torch_modules.children_table(self).update(torch_modules.children_table(self._source))
        if not self._traces:  # edits to this module's graph take effect, so it is the one that runs
            torch_modules.children_table(self).update(torch_modules.children_table(trace.module))
            vars(self).update(trace.constants, _output_spec=vars(trace.module)["_output_spec"])
            self.graph = trace.module.graph
            trace.run = self._run_own_graph
        if self._backend is not None and torch.is_grad_enabled():
            trace.run = torch.compile(trace.module.run_graph, backend=self._backend, dynamic=False)
        self._traces.append(trace)
        if len(self._traces) > MAX_TRACES:
            del self._traces[1]
        return trace

    def _run_own_graph(self, *inputs: Any) -> Any:
        return self.run_graph(*inputs)

    def train(self, mode: bool = True) -> "Transformed":
        self._source.train(mode)
        self.training = mode
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """The model is what gets traced, so its own attributes are set on it."""
        source = vars(self).get("_source") if name not in vars(self) and name != "plan" else None
        if source is not None and (name in vars(source) or name in torch_modules.children_table(source)):
            setattr(source, name, value)
        if source is None or name not in vars(source):
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Transformed":
        return _retransform(copy.deepcopy(self._source, memo), *copy.deepcopy(self._options, memo))

    def __copy__(self) -> "Transformed":
        return _retransform(self._source, *self._options)

    def __reduce__(self) -> Any:
        return _retransform, (self._source, *self._options)


def _retransform(
    model: nn.Module, regions: Selectors | None, budget: Budget | None, shapes: Any
) -> Transformed:
    """A copy traces itself at its first call. Pickles name this function, so it must not move."""
    return Transformed(model, regions, budget, shapes)


def _names_all(shapes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A later call may pass fewer arguments than the example, and then has no bounds to check."""
    return shapes is not None and len(shapes) <= len(args) + len(kwargs)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run(graph: Transformed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    trace = graph.trace_for(args, kwargs)
    with ambient.preserved(trace.call.settings):
        return trace.run(*args, *kwargs.values())
