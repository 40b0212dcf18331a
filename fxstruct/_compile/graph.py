"""One Dynamo graph, and its compiled variants: one for each plan that it has needed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxstruct._call.calling import run_subgraph
from fxstruct._compat import torch_aot, torch_checkpoint, torch_dynamo, torch_fakes
from fxstruct._compat.patches import SharedPatch
from fxstruct._compile.eager import EagerCompiler
from fxstruct._compile.inductor.compiler import InductorCompiler
from fxstruct._compile.planning import Attempt, Goal
from fxstruct._errors import logger
from fxstruct._model.joint import REGIONS_KEY, JointGraph, outputs_of
from fxstruct._model.sizes import UNKNOWN_SIZE, Dims, evaluator, expression
from fxstruct._model.step import StepModel
from fxstruct._model.timeline import Footprint, Timeline
from fxstruct._report.plan import Plan
from fxstruct._search.problem import RestOfStep
from fxstruct._structure import subclass
from fxstruct.passes._prepare import copy_waiting_slices, simplify

Compiler = EagerCompiler | InductorCompiler

MAX_ATTEMPTS = 4
# A backward that is compiled ahead to overwrite its saved tensors could never retain its graph.
_NO_DONATION = SharedPatch(lambda: torch_aot.aot_compiler, torch_aot.FIND_DONATED, lambda _: lambda *args: [])


@dataclasses.dataclass(eq=False)
class Variant:
    run: Callable[..., Any]
    goal: Goal
    plan: Plan
    timeline: Timeline
    guards: list[Any]  # what a compile outside Dynamo assumed about the dimensions
    _footprints: dict[Hashable, Footprint] = dataclasses.field(default_factory=dict)

    def footprint(self, dims: Dims, holds_outputs: bool) -> Footprint:
        key = (frozenset(dims.items()), holds_outputs)
        if key not in self._footprints:
            self._footprints[key] = self.timeline.holding_outputs(holds_outputs).footprint(dims)
        return self._footprints[key]

    def peak(self, dims: Dims, holds_outputs: bool, rest_of_step: RestOfStep) -> int:
        return max(map(sum, zip(self.footprint(dims, holds_outputs), rest_of_step, strict=True)))

    def accepts(self, dims: Dims) -> bool:
        return all(guard.xreplace(dims) == sympy.true for guard in self.guards)


class Graph:
    """Built while Dynamo compiles, and able to compile again long after Dynamo has finished."""

    model: StepModel  # set once a compile has met a joint graph

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        compiler: Compiler,
        plans: list[Plan],
        runs: bool = True,
    ) -> None:
        _number_regions(module, (), itertools.count())
        self.module, self.compiler, self.runs = module, compiler, runs
        self._plans = plans
        self.variants: list[Variant] = []
        self.warned: set[Hashable] = set()
        self._has_unbounded_sizes = False
        self._context = torch_dynamo.TracingContext.try_get()
        self.fakes = torch_fakes.as_fakes(self._context, inputs)
        self._inputs: Sequence[Any] = inputs if runs else self.fakes
        self._in_dynamo = True
        self._hidden_dims: dict[sympy.Symbol, int] = {}  # those that no input shows
        self._sources: dict[sympy.Symbol, tuple[int, int | None]] = {}
        for index, value in enumerate(self.fakes):
            sizes = enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and isinstance(symbol := expression(size), sympy.Symbol):
                    self._sources.setdefault(symbol, (index, dim))
        self._has_overlays = any(_is_overlay(value) for value in inputs)
        results = [getattr(node, "meta", {}).get("example_value") for node in outputs_of(module)]
        self.returns_loss = any(isinstance(t, Tensor) and t.requires_grad and t.dim() == 0 for t in results)
        self.ends_in_break = bool(
            getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
        )

    def leave_dynamo(self) -> None:
        """Let go of the user's tensors. Later variants are compiled from fakes."""
        self._inputs, self._in_dynamo = self.fakes, False

    def dims_of(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        sizes = {s: args[i] if dim is None else args[i].shape[dim] for s, (i, dim) in self._sources.items()}
        return self._hidden_dims | {symbol: self._hint(size) for symbol, size in sizes.items()}

    def rounded(self, dims: Dims) -> Dims:
        """Sizes share a plan with their neighbours: they are rounded up to 4, 6, 8, 12, 16, 24 and so on."""

        def bucket(size: int) -> int:
            power = 1 << max(size - 1, 0).bit_length()
            return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power

        return {symbol: bucket(size) if symbol in self._sources else size for symbol, size in dims.items()}

    def variant(self, goal: Goal) -> Variant:
        """The variant for `goal`, compiled if no earlier one will do. The lowest peak serves every size."""
        for variant in self.variants:
            own = variant.goal
            same_dims = goal.budget == "min" or all(goal.dims[s] == own.dims[s] for s in self._sources)
            if same_dims and goal._replace(dims={}) == own._replace(dims={}):
                return variant
        compiled = self.fit(goal)
        assert isinstance(compiled, Variant)
        return compiled

    def _hint(self, size: int | torch.SymInt) -> int:
        return size if isinstance(size, int) else int(size.node.hint or UNKNOWN_SIZE)

    def fit(self, goal: Goal) -> Variant | Callable[..., Any]:
        """Compile for `goal`. If the compiler allocates more than the model said, aim lower and retry."""
        best, shave = None, 0
        for _ in range(MAX_ATTEMPTS):
            attempt = Attempt(self._read_joint, goal, shave)
            variant = self._compile(attempt)
            if not isinstance(variant, Variant):
                return variant
            peak = variant.peak(attempt.dims, attempt.holds_outputs, goal.rest_of_step)
            logger.debug(
                "modelled peak %d, scheduled peak %d, limit %s", attempt.modelled_peak, peak, attempt.limit
            )
            if best is None or variant.peak(attempt.dims, False, goal.rest_of_step) < best.peak(
                attempt.dims, False, goal.rest_of_step
            ):
                best = variant
            if attempt.limit is None or peak <= attempt.limit:
                best = variant
                break
            if attempt.is_lowest:
                break
            shave = max(peak - attempt.modelled_peak, 2 * shave) + attempt.limit // 200
        assert best is not None
        self.variants.append(best)
        self._plans.append(best.plan)
        logger.info("planned a graph in %.1f s:\n%s", best.plan.planning_seconds, best.plan)
        return best

    def _compile(self, attempt: Attempt) -> Variant | Callable[..., Any]:
        shape_env = self._context.fake_mode.shape_env
        known_guards = len(shape_env.guards)
        with self._compiling():
            run, scheduled = self.compiler.compile(self.module, self._inputs, attempt.partition, self.runs)
        if self._has_overlays:
            run = torch_aot.without_alias_checks(run)
        if attempt.outcome is None:
            return run
        plan, modelled = attempt.outcome
        timeline = scheduled or modelled
        plan._adopt(timeline)
        plan._note_caller(holds_outputs=not self.returns_loss)
        guards = [] if self._in_dynamo else [guard.expr for guard in shape_env.guards[known_guards:]]
        return Variant(run, attempt.goal, plan, timeline, guards)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        settings = {
            "enable_autograd_cache": False,  # a hit would skip the planner
            "enable_remote_autograd_cache": False,
            "force_non_lazy_backward_lowering": True,  # its allocations decide whether the plan stands
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_aot.functorch_config.patch(settings))
            stack.enter_context(_NO_DONATION)
            if not self._in_dynamo:
                stack.enter_context(torch_dynamo.resumed_compilation(self._context))
            yield

    def _read_joint(
        self, module: fx.GraphModule, outputs: int, parameters: Sequence[int], dims: Dims
    ) -> tuple[StepModel, Dims]:
        simplify(module)
        shape_env = self._context.fake_mode.shape_env
        bounds = torch_fakes.data_dependent_sizes(shape_env)
        hidden = torch_fakes.size_hints(shape_env) | {
            symbol: bound or UNKNOWN_SIZE for symbol, bound in bounds.items()
        }
        self._hidden_dims = {symbol: size for symbol, size in hidden.items() if symbol not in self._sources}
        dims = {**dims, **self._hidden_dims}
        copy_waiting_slices(module.graph, evaluator(dims))
        joint = JointGraph(module, outputs, parameters, self.compiler.fuses, evaluator(dims))
        self.model = StepModel(joint, self.compiler.replays_random)
        used = {symbol for size in self.model.sizes for symbol in getattr(size, "free_symbols", ())}
        self._has_unbounded_sizes = any(bound is None and symbol in used for symbol, bound in bounds.items())
        self._hidden_dims = {symbol: size for symbol, size in self._hidden_dims.items() if symbol in used}
        return self.model, {
            symbol: size for symbol, size in dims.items() if symbol in used or symbol in self._sources
        }

    def doubt(self) -> str | None:
        """Why no plan of this graph can be vouched for, if that is so."""
        if self._has_unbounded_sizes:
            return f"a size depends on data and is taken to be {UNKNOWN_SIZE}. Bound it with torch._check."
        if self.compiler.uses_cuda_graphs:
            return "CUDA graphs hold their memory in a pool. Use the default mode."
        return None


def _is_overlay(value: Any) -> bool:
    plain = (Tensor, torch.nn.Parameter, torch_fakes.FakeTensor)
    return isinstance(value, Tensor) and type(value) not in plain and not subclass.is_wrapper(value)


def _number_regions(module: fx.GraphModule, enclosing: tuple[int, ...], calls: Iterator[int]) -> None:
    """Note on each node how its regions nest. The joint graph keeps only the outermost by itself."""
    for node in module.graph.nodes:
        if enclosing:
            node.meta["custom"] = {**node.meta.get("custom", {}), REGIONS_KEY: enclosing}
        if node.target in (run_subgraph, torch_checkpoint.checkpoint_op):
            node.target = torch_checkpoint.checkpoint_op  # the planner needs no guard against stale inputs
            _number_regions(getattr(module, node.args[0].target), (*enclosing, next(calls)), calls)
