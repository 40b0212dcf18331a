"""A backend that plans each graph of a step as the real one does, and builds no kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import sympy
from torch import Tensor, fx, nn

from fxstruct._compat import torch_dynamo
from fxstruct._compile.candidates import Tiling
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Compiler, Run
from fxstruct._compile.sharing import GraphCall, baseline_peak, first_goal, plan_step
from fxstruct._compile.variants import Variants
from fxstruct._errors import Error
from fxstruct._ir.depth import Irregular, Shortened
from fxstruct._ir.nodes import outputs_of
from fxstruct._ir.step import StepModel
from fxstruct._report.formula import largest_size
from fxstruct._report.plan import Plan, combined, infeasible
from fxstruct._sizes import evaluator, expression

OUTGROWN = 4  # times its budget: where a plan is taken to have given way to the lowest
_NAMES = "_fxstruct_sizes"


def name_size(fake: Tensor, dim: int, size: sympy.Expr) -> None:
    """Make a dimension dynamic, and note the user's name for it."""
    torch_dynamo.maybe_mark_dynamic(fake, dim)
    vars(fake).setdefault(_NAMES, {})[dim] = size


def named_sizes(value: object) -> dict[int, sympy.Expr]:
    return getattr(value, _NAMES, {})


class DryRun:
    def __init__(self, tiling: Tiling, compiler: Compiler, shortened: Sequence[Shortened] = ()) -> None:
        self._tiling, self._compiler, self._shortened = tiling, compiler, shortened
        self._calls: list[GraphCall] = []
        self._names: list[dict[sympy.Symbol, sympy.Expr]] = []  # for each call
        self._parameters: set[int] = set()

    def run(self, step: Callable[[], object]) -> None:
        """`step` runs forward on fake tensors."""
        step.__code__ = step.__code__.replace()  # Dynamo caches by code object
        with torch_dynamo.compiling_apart(self._compile) as compile_apart:
            compile_apart(step)()
        models = [call.variants.model for call in self._calls]
        for stack in self._shortened:
            if sum(any(stack.was_missing(op.origin) for op in model.ops) for model in models) != 1:
                raise Irregular  # it ran outside the graphs, or under another name

    def _compile(self, module: fx.GraphModule, inputs: Sequence[object], **_: object) -> Run:
        graph = DynamoGraph(module, inputs, runs=False, shortened=self._shortened)
        variants = Variants(graph, self._compiler, [], self._tiling)
        is_whole_step = not (graph.ends_in_break or self._calls)
        variants.fit(first_goal(self._tiling.budget, graph.dims_of(inputs), is_whole_step))
        graph.leave_dynamo()
        return functools.partial(self._call, variants)

    def _call(self, variants: Variants, *args: object) -> object:
        graph = variants.graph
        names: dict[sympy.Symbol, sympy.Expr] = {}
        for fake, arg in zip(graph.fakes, args, strict=True):
            for dim, size in named_sizes(arg).items():
                if isinstance(symbol := expression(fake.shape[dim]), sympy.Symbol):
                    names[symbol] = size
        if variants.compiled:
            self._calls.append(
                GraphCall(variants, graph.dims_of(args), self._new_gradients(variants.model, args))
            )
            self._names.append(names)
        outputs = graph.module(*args)
        for node, output in zip(outputs_of(graph.module), outputs, strict=True):
            for dim, size in enumerate(
                node.meta["example_value"].shape if isinstance(output, Tensor) else ()
            ):
                if isinstance(size := expression(size), sympy.Expr) and size.free_symbols <= names.keys():
                    name_size(output, dim, size.xreplace(names))
        return outputs

    def _new_gradients(self, model: StepModel, args: Sequence[object]) -> int:
        trained = {id(arg): arg for arg in args if isinstance(arg, nn.Parameter) and arg.requires_grad}
        new = [trained[key] for key in trained.keys() - self._parameters]
        self._parameters.update(trained)
        gradients = (model.buffers[buffer] for buffer in model.gradients)
        untraced = (size for size, origin in gradients if any(s.was_missing(origin) for s in self._shortened))
        return sum(p.numel() * p.element_size() for p in new) + sum(map(evaluator({}), untraced))

    def plan(self) -> Plan:
        if not (calls := self._calls):
            raise Error("There is no backward to plan: nothing that the model returns needs a gradient.")
        chosen = {call.key: call.variants.compiled[0] for call in calls}
        budget = chosen[calls[0].key].plan.budget_bytes
        if self._tiling.budget not in (None, "min") and (len(calls) > 1 or budget is None):
            given = self._tiling.budget
            budget = given if isinstance(given, int) else int(given * baseline_peak(calls))
            chosen = plan_step(calls, budget)
        plan = self._joined([chosen[call.key].plan for call in calls], budget)
        lowest = dataclasses.replace(plan, holds_outputs=False).peak_bytes
        if budget is not None and lowest > budget:
            raise infeasible(plan, budget, lowest, calls[0].variants.model.device)
        return plan

    def lowest(self, fitted: Plan) -> Plan:
        """The plan that the backend falls back on once the sizes have outgrown `fitted`."""

        def fits(factor: int) -> bool:
            dims = {symbol: size * factor for symbol, size in fitted.dims.items()}
            return evaluator(dims)(formula) <= OUTGROWN * (fitted.budget_bytes or 0)

        formula = fitted.peak_formula
        factor = max(1, largest_size(fits)) if formula.free_symbols else 1
        plans = []
        for call, names in zip(self._calls, self._names, strict=True):
            dims = {symbol: size * (factor if symbol in names else 1) for symbol, size in call.dims.items()}
            plans.append(call.variants.for_goal(first_goal("min", dims, len(self._calls) == 1)).plan)
        return self._joined(plans, None)

    def _joined(self, plans: list[Plan], budget: int | None) -> Plan:
        return combined([*zip(plans, (call.dims for call in self._calls), self._names, strict=True)], budget)
