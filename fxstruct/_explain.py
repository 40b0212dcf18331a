"""Planning a step on fake tensors, before any memory is allocated."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from fxstruct._budget import Budget, parse_budget, parse_bytes
from fxstruct._compat import torch_dynamo, torch_fakes, torch_modules
from fxstruct._compile.forms import Tiling
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Compiler, make_compiler
from fxstruct._compile.sharing import GraphCall, budget_of, first_goal, plan_step
from fxstruct._compile.variants import Variants
from fxstruct._errors import Error, OptionError, TraceError, reject_unknown
from fxstruct._marking import mark
from fxstruct._model.nodes import outputs_of
from fxstruct._model.optimizers import OptimizerLike
from fxstruct._model.planning import lowest_budget
from fxstruct._model.resident import resident_of
from fxstruct._model.sizes import Size, bytes_of, evaluator, expression
from fxstruct._regions.selectors import Selectors, select
from fxstruct._report.formula import largest_size
from fxstruct._report.plan import Plan, combined, infeasible
from fxstruct._report.progress import progress
from fxstruct._structure import flatten, unflatten
from fxstruct._structure.state import Reachable, Snapshot
from fxstruct._trace.examples import dynamic_dims, example_inputs

OPTIONS = ("regions", "budget", "dynamic_shapes", "compiler", "total", "optimizer", "tile", "defer")
OUTGROWN = 4  # times its budget: where a plan is taken to have given way to the lowest
_NAMES = "_fxstruct_sizes"  # on a fake tensor: its dynamic sizes in the user's names, by dimension


def explain(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    regions: Selectors | None = None,
    budget: Budget | None = None,
    dynamic_shapes: Any = None,
    compiler: str = "inductor",
    total: int | str | None = None,
    optimizer: OptimizerLike | None = None,
    tile: bool = True,
    defer: bool | None = None,
    **unknown: Any,
) -> Plan:
    """The plan that the backend would make for one training step, worked out on fake tensors.

        plan = fxstruct.explain(model, (), batch, budget="6GiB")
        print(plan)

    Nothing is allocated and the model is left unchanged, so it may be on the meta device. It is then
    planned for the GPU if there is one. `dynamic_shapes` is as for `torch.export`, and its `Dim`
    names become the symbols of `plan.peak_formula`.

    `total` bounds every tensor on the device, in place of `budget`. `optimizer` is an optimizer, a function
    from parameters to one, such as its class, or the size of its state. `tile` and `defer` are the backend's.
    """
    reject_unknown(unknown, OPTIONS, "explain")
    if budget is not None and total is not None:
        raise OptionError("Give explain a budget, which is what a step adds, or a total, but not both.")
    args, kwargs = example_inputs(model, args, kwargs, "explain")
    model = torch_modules.uncompiled(model)
    parsed, lowering = None if budget is None else parse_budget(budget), make_compiler(compiler)
    chosen = [] if regions is None else list(select(model, regions).values())
    fakes = _Fakes(model, args, kwargs)
    twin, chosen = copy.deepcopy((model, chosen), fakes.memo)
    for module in twin.modules():
        torch_modules.forget_compilation(module)
    if chosen:
        mark(twin, chosen)
    tensors, spec = flatten((args, kwargs))
    args, kwargs = unflatten([fakes.memo[id(tensor)] for tensor in tensors], spec, bare=True)
    for dynamic in dynamic_dims(twin, args, kwargs, dynamic_shapes):
        if dynamic.tensor.shape[dynamic.dim] < 2:
            raise OptionError(f"{dynamic.size} is dynamic, so give it a size of at least 2 in the example.")
        _name_size(dynamic.tensor, dynamic.dim, dynamic.size)
    resident = resident_of(model, optimizer, fakes.device)
    batch = [fakes.memo[id(tensor)] for tensor in tensors]
    if total is not None:
        parsed = resident.left_of(parse_bytes(total), sum(map(bytes_of, batch)))
    rehearsal = _Rehearsal(Tiling(tile, defer, parsed), lowering)
    with progress("tracing the model"):
        rehearsal.run(twin, args, kwargs, fakes.mode)
        plan = rehearsal.plan()
        lowest = rehearsal.lowest(plan) if total is not None and plan.dims else None
    return dataclasses.replace(
        plan, resident=resident, input_bytes=sum(map(_named_bytes, batch)), lowest=lowest
    )


def _named_bytes(tensor: Tensor) -> Size:
    names = getattr(tensor, _NAMES, {})
    return math.prod(names.get(dim, size) for dim, size in enumerate(tensor.shape)) * tensor.element_size()


def _name_size(tensor: Tensor, dim: int, size: sympy.Expr) -> None:
    torch_dynamo.maybe_mark_dynamic(tensor, dim)
    vars(tensor).setdefault(_NAMES, {})[dim] = size


class _Fakes:
    """A fake for each tensor of a model and its inputs, as a memo for `deepcopy`."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.mode = torch_fakes.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=torch_fakes.ShapeEnv(), static_shapes=True
        )
        tensors = [*Reachable(model=model).tensors, *flatten((args, kwargs))[0]]
        default = (
            torch.device("cuda", torch.cuda.current_device())
            if torch.cuda.is_available()
            else torch.device("cpu")
        )
        self.device = device = next((tensor.device for tensor in tensors if not tensor.is_meta), default)
        self.memo: dict[int, Any] = {id(tensor): self._fake(tensor, device) for tensor in tensors}

    def _fake(self, tensor: Tensor, device: torch.device) -> Any:
        if not tensor.is_meta and not torch_fakes.is_fake(tensor):
            return self.mode.from_tensor(tensor if tensor.is_leaf else tensor.detach().requires_grad_())
        with self.mode:
            device = device if tensor.is_meta else tensor.device
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)


class _Rehearsal:
    """A backend that plans each graph, builds no kernel, and runs the graph on fake tensors."""

    def __init__(self, tiling: Tiling, compiler: Compiler) -> None:
        self.tiling, self.budget, self.compiler = tiling, tiling.budget, compiler
        self.calls: list[GraphCall] = []
        self.names: list[dict[sympy.Symbol, sympy.Expr]] = []  # for each call
        self.parameters: set[int] = set()

    def run(self, model: nn.Module, args: Any, kwargs: Any, fake_mode: Any) -> None:
        def step() -> Any:
            return model(*args, **kwargs)

        step.__code__ = step.__code__.replace()  # Dynamo caches by code object
        state = Snapshot(model=model)  # the twin shares closures and globals with the model
        try:
            with fake_mode, torch.enable_grad(), torch_dynamo.compiling_apart(self._compile) as compile_apart:
                compile_apart(step)()
        except torch_fakes.data_dependent_errors() as error:
            raise TraceError(
                f"explain runs on fake tensors, and this model reads a tensor's data in Python ({error}). "
                "Run one step through fxstruct.backend() and read its plans instead."
            ) from error
        finally:
            state.restore()

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
        graph = DynamoGraph(module, inputs, runs=False)
        variants = Variants(graph, self.compiler, [], self.tiling)
        is_whole_step = not (graph.ends_in_break or self.calls)
        variants.fit(first_goal(self.budget, graph.dims_of(inputs), is_whole_step))
        graph.leave_dynamo()
        return functools.partial(self._call, variants)

    def _call(self, variants: Variants, *args: Any) -> Any:
        graph = variants.graph
        names: dict[sympy.Symbol, sympy.Expr] = {}
        for fake, arg in zip(graph.fakes, args, strict=True):
            for dim, size in getattr(arg, _NAMES, {}).items():
                if isinstance(symbol := expression(fake.shape[dim]), sympy.Symbol):
                    names[symbol] = size
        if variants.compiled:
            new = {
                id(a): a
                for a in args
                if isinstance(a, nn.Parameter) and a.requires_grad and id(a) not in self.parameters
            }
            self.parameters.update(new)
            self.calls.append(
                GraphCall(
                    variants, graph.dims_of(args), sum(p.numel() * p.element_size() for p in new.values())
                )
            )
            self.names.append(names)
        outputs = graph.module(*args)
        for node, output in zip(outputs_of(graph.module), outputs, strict=True):
            for dim, size in enumerate(
                node.meta["example_value"].shape if isinstance(output, Tensor) else ()
            ):
                if isinstance(size := expression(size), sympy.Expr) and size.free_symbols <= names.keys():
                    _name_size(output, dim, size.xreplace(names))
        return outputs

    def lowest(self, fitted: Plan) -> Plan:
        """The plan that the backend falls back on once the sizes have outgrown `fitted`."""

        def fits(factor: int) -> bool:
            dims = {symbol: size * factor for symbol, size in fitted.dims.items()}
            return evaluator(dims)(formula) <= OUTGROWN * (fitted.budget_bytes or 0)

        formula = fitted.peak_formula
        factor = max(1, largest_size(fits)) if formula.free_symbols else 1
        parts = []
        for call, names in zip(self.calls, self.names, strict=True):
            dims = {symbol: size * (factor if symbol in names else 1) for symbol, size in call.dims.items()}
            variant = call.variants.for_goal(first_goal("min", dims, len(self.calls) == 1))
            parts.append((variant.plan, call.dims, names))
        return combined(parts, None)

    def plan(self) -> Plan:
        if not self.calls:
            raise Error("There is no backward to plan: nothing that the model returns needs a gradient.")
        calls = self.calls
        chosen = {call.key: call.variants.compiled[0] for call in calls}
        budget = chosen[calls[0].key].plan.budget_bytes
        if self.budget not in (None, "min") and (len(calls) > 1 or budget is None):
            budget = budget_of(self.budget, calls)
            chosen = plan_step(calls, budget)
        parts = [
            (chosen[call.key].plan, call.dims, names) for call, names in zip(calls, self.names, strict=True)
        ]
        plan = combined(parts, budget)
        if (
            budget is not None
            and (lowest := dataclasses.replace(plan, holds_outputs=False).peak_bytes) > budget
        ):
            raise infeasible(plan, budget, lowest_budget(calls[0].variants.model, lowest))
        return plan
