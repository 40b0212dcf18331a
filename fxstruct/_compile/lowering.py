"""One compile of one module for one goal.

The module is a Dynamo graph's own, or a rewrite of it that takes the same inputs.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from fxstruct._compat import torch_aot, torch_fakes
from fxstruct._compile.double_backward import refusing_double_backward
from fxstruct._compile.eager import EagerCompiler
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.inductor.compiler import InductorCompiler
from fxstruct._errors import OptionError, near_matches
from fxstruct._model.from_joint import model_of_joint
from fxstruct._model.joint import JointGraph
from fxstruct._model.kernels import KernelOrder, order_kernels
from fxstruct._model.planning import Decision, Goal, decide
from fxstruct._model.sizes import UNKNOWN_SIZE, Dims, evaluator
from fxstruct._model.step import StepModel
from fxstruct._model.timeline import Footprint
from fxstruct._report.plan import Plan, plan_for
from fxstruct._search.problem import RestOfStep
from fxstruct.passes._partition import partition
from fxstruct.passes._prepare import copy_waiting_slices, simplify

COMPILERS = ("inductor", "eager")

Compiler = EagerCompiler | InductorCompiler
Run = Callable[..., Any]


def make_compiler(name: str, mode: str | None = None) -> Compiler:
    if name not in COMPILERS:
        raise OptionError(f"There is no compiler {name!r}. {near_matches(str(name), COMPILERS)}")
    if name == "inductor":
        return InductorCompiler(mode)
    if mode is not None:
        raise OptionError(f'mode={mode!r} tunes Inductor, and has no meaning with compiler="eager".')
    return EagerCompiler()


class Study(NamedTuple):
    """What planning found out about a module, before any code is generated."""

    model: StepModel
    decision: Decision
    seconds: float


@dataclasses.dataclass(eq=False)
class Variant:
    """A module compiled for a goal. The plan's timeline is what the compiler really scheduled."""

    run: Run
    goal: Goal
    model: StepModel
    decision: Decision
    plan: Plan
    guards: list[sympy.Basic]  # what a compile outside Dynamo assumed about the dimensions
    _footprints: dict[Hashable, Footprint] = dataclasses.field(default_factory=dict, init=False)

    def footprint(self, dims: Dims, holds_outputs: bool) -> Footprint:
        key = (frozenset(dims.items()), holds_outputs)
        if key not in self._footprints:
            timeline = self.plan.timeline.holding_outputs(holds_outputs)
            self._footprints[key] = timeline.footprint(self.model.all_dims(dims))
        return self._footprints[key]

    def peak(self, dims: Dims, holds_outputs: bool, rest_of_step: RestOfStep) -> int:
        return max(map(sum, zip(self.footprint(dims, holds_outputs), rest_of_step, strict=True)))

    def accepts(self, dims: Dims) -> bool:
        return all(guard.xreplace(self.model.all_dims(dims)) == sympy.true for guard in self.guards)


class _Studied(BaseException):
    """Leaves a compile at its partitioner. The compilers would wrap an `Exception`."""


def study(graph: DynamoGraph, module: fx.GraphModule, compiler: Compiler, goal: Goal) -> Study | None:
    """Trace `module` and plan it, and generate no code. None if it needs no backward."""
    found: list[Study] = []

    def stop_at(joint: fx.GraphModule, outputs: int, parameters: Sequence[int]) -> torch_aot.Halves:
        start = time.perf_counter()
        *_, model = _read(graph, joint, outputs, parameters, compiler, goal.dims)
        found.append(Study(model, decide(model, goal), time.perf_counter() - start))
        raise _Studied

    with _compiling(graph), contextlib.suppress(_Studied):
        compiler.compile(module, graph.inputs, torch_aot.as_partitioner(stop_at), run=False)
    return found[0] if found else None


def lower(
    graph: DynamoGraph,
    module: fx.GraphModule,
    compiler: Compiler,
    goal: Goal,
    headroom: int = 0,
    studied: Study | None = None,
) -> Variant | Run:
    """Compile `module` for `goal`. One that needs no backward has no plan, and is returned as a function.

    `studied`, a study of the same module at the same sizes, gives the decision and saves the search.
    """
    found: list[Study] = []

    def split(module: fx.GraphModule, outputs: int, parameters: Sequence[int]) -> torch_aot.Halves:
        start = time.perf_counter()
        joint, order, model = _read(graph, module, outputs, parameters, compiler, goal.dims)
        if studied is not None and _same_operators(studied.model, model):
            found.append(studied)
        else:
            found.append(Study(model, decide(model, goal, headroom), time.perf_counter() - start))
        return partition(joint, order, found[-1].decision.schedule)

    known_guards = len(graph.shape_env.guards)
    with _compiling(graph):
        run, scheduled = compiler.compile(module, graph.inputs, torch_aot.as_partitioner(split), graph.runs)
    if graph.has_overlays:
        run = torch_aot.without_alias_checks(run)
    if not found:
        return run
    model, decision, seconds = found[-1]
    plan = plan_for(model, decision)
    plan = dataclasses.replace(
        plan,
        timeline=scheduled or plan.timeline,
        planning_seconds=seconds,
        holds_outputs=not graph.returns_loss,
    )
    guards = [] if graph.in_dynamo else [guard.expr for guard in graph.shape_env.guards[known_guards:]]
    return Variant(refusing_double_backward(run), goal, model, decision, plan, guards)


def _same_operators(first: StepModel, second: StepModel) -> bool:
    """Whether a schedule of one is a schedule of the other."""
    accesses = [[(op.reads, op.writes, op.recomputable) for op in model.ops] for model in (first, second)]
    return accesses[0] == accesses[1]


@contextlib.contextmanager
def _compiling(graph: DynamoGraph) -> Iterator[None]:
    settings = {
        "enable_autograd_cache": False,  # a hit would skip the planner
        "enable_remote_autograd_cache": False,
        "force_non_lazy_backward_lowering": True,  # its allocations decide whether the plan stands
    }
    with torch_aot.functorch_config.patch(settings), torch_aot.NO_DONATED_BUFFERS, graph.tracing():
        yield


def _read(
    graph: DynamoGraph,
    module: fx.GraphModule,
    outputs: int,
    parameters: Sequence[int],
    compiler: Compiler,
    dims: Dims,
) -> tuple[JointGraph, KernelOrder, StepModel]:
    """The joint graph `module`, its kernels, and their model."""
    simplify(module)
    bounds = torch_fakes.data_dependent_sizes(graph.shape_env)
    assumed = torch_fakes.size_hints(graph.shape_env) | {
        s: size or UNKNOWN_SIZE for s, size in bounds.items()
    }
    hidden = {symbol: size for symbol, size in assumed.items() if symbol not in graph.sources}
    evaluate = evaluator({**dims, **hidden})
    copy_waiting_slices(module.graph, evaluate)
    joint = JointGraph(module, outputs, parameters, compiler.fuses, evaluate, graph.region_calls)
    order = order_kernels(joint)
    model = model_of_joint(joint, order, compiler.replays_random)
    sizes = {buffer.size for buffer in model.buffers}
    used = {symbol for size in sizes for symbol in getattr(size, "free_symbols", ())}
    model = dataclasses.replace(
        model,
        hidden_dims={symbol: size for symbol, size in hidden.items() if symbol in used},
        has_unbounded_sizes=any(bound is None and symbol in used for symbol, bound in bounds.items()),
    )
    return joint, order, model
