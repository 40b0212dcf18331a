"""One Dynamo graph, and its compiled variants: one for each plan that it has needed."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from fxstruct import _subclass, _torch
from fxstruct._budget import Parsed
from fxstruct._compile.eager import EagerCompiler
from fxstruct._compile.inductor import InductorCompiler
from fxstruct._errors import logger
from fxstruct._patches import SharedPatch
from fxstruct._plan import Plan, Work
from fxstruct.passes import _search
from fxstruct.passes._joint import REGIONS_KEY, JointGraph
from fxstruct.passes._model import StepModel
from fxstruct.passes._partition import partition, simplify
from fxstruct.passes._problem import Beside, Lifetimes, Problem, Schedule
from fxstruct.passes._sizes import Dims, evaluator, expression
from fxstruct.passes._timeline import Footprint, Timeline

Compiler = EagerCompiler | InductorCompiler

MAX_ATTEMPTS = 4
UNKNOWN_SIZE = 4096  # for a dimension that depends on data and has no bound
# Room for what no graph shows: scalars, generator states, and a GPU allocator's unsplit blocks.
_MARGIN_SHARE = {"cpu": 0.002, "cuda": 0.03}
# A backward that is compiled ahead to overwrite its saved tensors could never retain its graph.
_NO_DONATION = SharedPatch(lambda: _torch.aot_compiler, _torch.FIND_DONATED, lambda _: lambda *args: [])


class Goal(NamedTuple):
    """What one variant is planned for."""

    budget: Parsed | None
    dims: Dims
    beside: Beside = Beside()
    holds_outputs: bool | None = None  # None: assume that the caller does, if the budget allows
    lean: bool = False  # the rest of the step is unknown, so also hold little between the phases

    @staticmethod
    def leanest(dims: Dims) -> "Goal":
        return Goal("min", dims, holds_outputs=False, lean=True)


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

    def peak(self, dims: Dims, holds_outputs: bool, beside: Beside) -> int:
        return max(map(sum, zip(self.footprint(dims, holds_outputs), beside, strict=True)))

    def accepts(self, dims: Dims) -> bool:
        return all(guard.xreplace(dims) == sympy.true for guard in self.guards)


class Graph:
    """Built while Dynamo compiles, and able to compile again long after Dynamo has finished."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], compiler: Compiler, runs: bool = True) -> None:
        _number_regions(module, (), itertools.count())
        self.module, self.compiler, self.runs = module, compiler, runs
        self.variants: list[Variant] = []
        self.model: StepModel | None = None  # stays None if the graph needs no backward
        self.warned: set[Hashable] = set()
        self.unbounded: set[sympy.Symbol] = set()
        self._context = _torch.TracingContext.try_get()
        self.fakes = _torch.as_fakes(self._context, inputs)
        self._inputs: Sequence[Any] = inputs if runs else self.fakes
        self._in_dynamo = True
        self._data_dependent: dict[sympy.Symbol, int] = {}
        self._sources: dict[sympy.Symbol, tuple[int, int | None]] = {}
        for index, value in enumerate(self.fakes):
            sizes = enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and isinstance(symbol := expression(size), sympy.Symbol):
                    self._sources.setdefault(symbol, (index, dim))
        self._has_overlays = any(_is_overlay(value) for value in inputs)
        results = [getattr(node, "meta", {}).get("example_value") for node in _torch.tree_leaves(module.graph.output_node().args)]
        self.returns_loss = any(isinstance(t, Tensor) and t.requires_grad and t.dim() == 0 for t in results)
        self.ends_in_break = bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False))

    def leave_dynamo(self) -> None:
        """Let go of the user's tensors. Later variants are compiled from fakes."""
        self._inputs, self._in_dynamo = self.fakes, False

    def dims_of(self, args: Sequence[Any]) -> dict[sympy.Symbol, int]:
        sizes = {s: args[i] if dim is None else args[i].shape[dim] for s, (i, dim) in self._sources.items()}
        return self._data_dependent | {symbol: self._hint(size) for symbol, size in sizes.items()}

    def rounded(self, dims: Dims, round_up: Callable[[Dims], Dims]) -> Dims:
        return {**dims, **round_up({symbol: dims[symbol] for symbol in self._sources})}

    def _hint(self, size: int | torch.SymInt) -> int:
        return size if isinstance(size, int) else int(size.node.hint or UNKNOWN_SIZE)

    def fit(self, goal: Goal) -> Variant | Callable[..., Any]:
        """Compile for `goal`. If the compiler allocates more than the model said, aim lower and retry."""
        best, shave = None, 0
        for _ in range(MAX_ATTEMPTS):
            attempt = _Attempt(self, goal, shave)
            variant = self._compile(attempt)
            if not isinstance(variant, Variant):
                return variant
            peak = variant.peak(attempt.dims, attempt.holds_outputs, goal.beside)
            logger.debug("modelled peak %d, scheduled peak %d, limit %s", attempt.modelled_peak, peak, attempt.limit)
            if best is None or variant.peak(attempt.dims, False, goal.beside) < best.peak(attempt.dims, False, goal.beside):
                best = variant
            if attempt.limit is None or peak <= attempt.limit:
                best = variant
                break
            if attempt.is_lowest:
                break
            shave = max(peak - attempt.modelled_peak, 2 * shave) + attempt.limit // 200
        assert best is not None
        self.variants.append(best)
        return best

    def _compile(self, attempt: "_Attempt") -> Variant | Callable[..., Any]:
        shape_env = self._context.fake_mode.shape_env
        known_guards = len(shape_env.guards)
        with self._compiling():
            run, scheduled = self.compiler.compile(self.module, self._inputs, attempt.partition, self.runs)
        if self._has_overlays:
            run = _torch.without_alias_checks(run)
        if attempt.outcome is None:
            return run
        plan, modelled = attempt.outcome
        timeline = scheduled or modelled
        plan._adopt(timeline)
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
            stack.enter_context(_torch.functorch_config.patch(settings))
            stack.enter_context(_NO_DONATION)
            if not self._in_dynamo:
                stack.enter_context(_torch.resumed_compilation(self._context))
            yield

    def read_joint(self, module: fx.GraphModule, outputs: int, parameters: Sequence[int], dims: Dims) -> StepModel:
        simplify(module)
        shape_env = self._context.fake_mode.shape_env
        for symbol, upper in _torch.data_dependent_sizes(shape_env).items():
            self._data_dependent[symbol] = upper if upper is not None and upper < 2**40 else UNKNOWN_SIZE
            if upper is None or upper >= 2**40:
                self.unbounded.add(symbol)
        known = {**_torch.size_hints(shape_env), **self._data_dependent, **dims}
        self._data_dependent = {symbol: size for symbol, size in known.items() if symbol not in self._sources}
        self.model = StepModel(
            JointGraph(module, outputs, parameters, self.compiler.fuses, evaluator(known)), self.compiler.replays_random
        )
        return self.model

    def complete(self, dims: Dims) -> Dims:
        """`dims` with the sizes that no input shows."""
        return {**self._data_dependent, **dims}


def margin(model: StepModel, budget: int) -> int:
    return int(budget * _MARGIN_SHARE.get(model.device.type, 0.03))


def posed(model: StepModel, dims: Dims, beside: Beside, holds_outputs: bool) -> Problem:
    pinned = model.output_numbers() if holds_outputs else frozenset()
    return dataclasses.replace(model.problem(dims), beside=beside, pinned=pinned)


class _Attempt:
    """Plans the joint graph that one compile hands over."""

    def __init__(self, graph: Graph, goal: Goal, shave: int) -> None:
        self.graph, self.goal, self.shave = graph, goal, shave
        self.dims = goal.dims
        self.holds_outputs = bool(goal.holds_outputs)
        self.limit: int | None = None
        self.modelled_peak = 0
        self.is_lowest = False
        self.outcome: tuple[Plan, Timeline] | None = None

    def partition(
        self, module: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, static_lifetime_input_indices: Any = None, **_: Any
    ) -> tuple[fx.GraphModule, fx.GraphModule]:
        start = time.perf_counter()
        model = self.graph.read_joint(module, num_fwd_outputs, static_lifetime_input_indices or (), self.dims)
        self.dims = self.graph.complete(self.dims)
        problem = model.problem(self.dims)
        baseline = model.timeline(problem, list(range(len(problem.ops))))
        budget = self.goal.budget
        if isinstance(budget, float):
            budget = int(budget * baseline.footprint(self.dims).peak)
        schedule = self._search(model, budget)
        timeline = model.timeline(problem, schedule)
        work = Work.of(model, problem, schedule)
        plan = Plan(timeline, baseline, self.dims, work, budget if isinstance(budget, int) else None)
        plan._note_caller(holds_outputs=not self.graph.returns_loss)
        plan.planning_seconds = time.perf_counter() - start
        self.outcome = plan, timeline
        return partition(model, schedule)

    def _search(self, model: StepModel, budget: int | str | None) -> Schedule:
        goal = self.goal
        if budget is None:
            return _search.regions_only(model.problem(self.dims))
        if not isinstance(budget, int):
            problem = posed(model, self.dims, goal.beside, self.holds_outputs)
            schedule = _search.lowest(problem)
            if goal.lean:
                waiting = Beside(pause=Lifetimes(problem, schedule).peak)
                schedule = _search.lowest(dataclasses.replace(problem, beside=waiting))
            return schedule
        self.limit = budget - margin(model, budget)
        for self.holds_outputs in (True, False) if goal.holds_outputs is None else (goal.holds_outputs,):  # noqa: B020
            problem = posed(model, self.dims, goal.beside, self.holds_outputs)
            schedule = _search.cheapest(problem, self.limit - self.shave)
            self.modelled_peak = Lifetimes(problem, schedule).peak
            self.is_lowest = self.modelled_peak > self.limit - self.shave
            if not self.is_lowest:
                break
        return schedule


def _is_overlay(value: Any) -> bool:
    plain = (Tensor, torch.nn.Parameter, _torch.FakeTensor)
    return isinstance(value, Tensor) and type(value) not in plain and not _subclass.is_wrapper(value)


def _number_regions(module: fx.GraphModule, enclosing: tuple[int, ...], calls: Iterator[int]) -> None:
    """Note on each node how its regions nest. The joint graph keeps only the outermost by itself."""
    for node in module.graph.nodes:
        if enclosing:
            node.meta["custom"] = {**node.meta.get("custom", {}), REGIONS_KEY: enclosing}
        if node.target is _torch.checkpoint_op:
            _number_regions(getattr(module, node.args[0].target), (*enclosing, next(calls)), calls)
