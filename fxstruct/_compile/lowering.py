"""One compile of one module for one goal.

The module is a Dynamo graph's own, or a rewrite of it that takes the same inputs.
"""

import contextlib
import dataclasses
import functools
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from fxstruct._compat import torch_aot, torch_caches, torch_donation, torch_fakes
from fxstruct._compile import cache
from fxstruct._compile.cache import decided as decided
from fxstruct._compile.double_backward import refusing_double_backward
from fxstruct._compile.eager import EagerCompiler
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.inductor.compiler import InductorCompiler, PartlyCached
from fxstruct._config import UNKNOWN_SIZE
from fxstruct._errors import OptionError, near_matches
from fxstruct._ir.depth import deepened
from fxstruct._ir.from_joint import model_of_joint
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.kernels import KernelOrder, order_kernels
from fxstruct._ir.planning import Decision, Goal
from fxstruct._ir.step import StepModel
from fxstruct._ir.timeline import Footprint, Timeline
from fxstruct._planner.graph import RestOfStep
from fxstruct._report.plan import Plan, plan_for
from fxstruct._report.progress import progress
from fxstruct._sizes import Dims, evaluator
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


class PlanningResult(NamedTuple):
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


def study(
    graph: DynamoGraph, module: fx.GraphModule, compiler: Compiler, goal: Goal
) -> PlanningResult | None:
    """Trace `module` and plan it, and generate no code. None if it needs no backward."""
    is_closed = torch_caches.shows_all_its_code(module)
    key = cache.module_key(graph, module, goal, "study", compiler.name) if is_closed else None
    if isinstance(known := cache.load(key), PlanningResult):
        return known
    found: list[PlanningResult] = []

    def stop_at(joint: fx.GraphModule, outputs: int, parameters: Sequence[int]) -> torch_aot.GraphPair:
        start = time.perf_counter()
        *_, model = _read(graph, joint, outputs, parameters, compiler, goal.dims)
        model = functools.reduce(deepened, graph.shortened, model)
        found.append(PlanningResult(model, decided(model, goal), time.perf_counter() - start))
        raise _Studied

    with progress("tracing backward"), _compiling(graph, cached=False), contextlib.suppress(_Studied):
        compiler.compile(module, graph.inputs, torch_aot.as_partitioner(stop_at), run=False)
    cache.store(key, result := found[0] if found else None)
    return result


class _Record(NamedTuple):
    """What a compile found out that torch's caches do not hold.

    They hold its code under `token`, which is random, so that a hit can only be this very plan's code.
    """

    token: str
    study: PlanningResult | None = None  # None if the module needs no backward
    scheduled: Timeline | None = None

    @staticmethod
    def blank() -> "_Record":
        return _Record(uuid.uuid4().hex)


def lower(
    graph: DynamoGraph,
    module: fx.GraphModule,
    compiler: Compiler,
    goal: Goal,
    headroom: int = 0,
    studied: PlanningResult | None = None,
) -> Variant | Run:
    """Compile `module` for `goal`. One that needs no backward has no plan, and is returned as a function.

    `studied`, a study of the same module at the same sizes, gives the decision and saves the search.
    """
    if graph.shortened:  # its model is all that there is to go by
        if studied is None and (studied := study(graph, module, compiler, goal)) is None:
            return module
        return Variant(module, goal, studied.model, studied.decision, _report(graph, studied, None), [])
    facts = (compiler.name, headroom, studied and studied.decision.plan.schedule)
    key = cache.module_key(graph, module, goal, *facts) if graph.runs and compiler.fuses else None
    known, known_guards = cache.load(key), len(graph.shape_env.guards)

    def plan(model: StepModel) -> Decision:
        if studied is not None and studied.model.graph(goal.dims) == model.graph(goal.dims):
            return studied.decision
        return decided(model, goal, headroom)

    with progress("compiling" if graph.runs else "tracing backward"), _compiling(graph, cached=bool(key)):
        start = known if isinstance(known, _Record) else _Record.blank()
        try:
            run, record = _compile(graph, module, compiler, goal.dims, plan, start, bool(key))
        except PartlyCached:
            run, record = _compile(graph, module, compiler, goal.dims, plan, _Record.blank(), True)
    if record is not known:
        cache.store(key, record)
    if graph.has_overlays:
        run = torch_aot.without_alias_checks(run)
    if record.study is None:
        return run
    found = record.study._replace(seconds=record.study.seconds + (studied.seconds if studied else 0))
    guards = [] if graph.in_dynamo else [guard.expr for guard in graph.shape_env.guards[known_guards:]]
    report = _report(graph, found, record.scheduled)
    return Variant(refusing_double_backward(run), goal, found.model, found.decision, report, guards)


def _report(graph: DynamoGraph, found: PlanningResult, scheduled: Timeline | None) -> Plan:
    modelled = plan_for(found.model, found.decision)
    return dataclasses.replace(
        modelled,
        timeline=scheduled or modelled.timeline,
        planning_seconds=found.seconds,
        holds_outputs=not graph.returns_loss,
    )


def _compile(
    graph: DynamoGraph,
    module: fx.GraphModule,
    compiler: Compiler,
    dims: Dims,
    plan: Callable[[StepModel], Decision],
    known: _Record,
    cached: bool,
) -> tuple[Run, _Record]:
    """Returns `known` itself if torch's caches held all that it stands for."""
    record = known

    def split(module: fx.GraphModule, outputs: int, parameters: Sequence[int]) -> torch_aot.GraphPair:
        nonlocal record
        start = time.perf_counter()
        joint, order, model = _read(graph, module, outputs, parameters, compiler, dims)
        found = PlanningResult(model, plan(model), time.perf_counter() - start)
        if known.study is None:
            record = _Record(known.token, found)
        elif not _plans_alike(known.study, found):
            record = _Record.blank()._replace(study=found)
        return partition(joint, order, found.decision.plan.schedule)

    partitioner, key = torch_aot.as_partitioner(split), (lambda: record.token) if cached else None
    run, scheduled = compiler.compile(module, graph.inputs, partitioner, graph.runs, key)
    if scheduled is None or scheduled == record.scheduled:
        return run, record
    # A token must never stand for two schedules.
    token = record.token if record.scheduled is None else _Record.blank().token
    return run, _Record(token, record.study, scheduled)


def _plans_alike(first: PlanningResult, second: PlanningResult) -> bool:
    same_model = (first.model.ops, first.model.buffers) == (second.model.ops, second.model.buffers)
    return same_model and first.decision == second.decision


@contextlib.contextmanager
def _compiling(graph: DynamoGraph, cached: bool) -> Iterator[None]:
    settings = {
        "enable_remote_autograd_cache": False,
        "force_non_lazy_backward_lowering": True,  # its allocations decide whether the plan stands
        **({} if cached else {"enable_autograd_cache": False}),  # a hit would skip the planner
    }
    with torch_aot.functorch_config.patch(settings), torch_donation.noting_donations(), graph.tracing():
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
