"""The entry point for `torch.compile`."""

import copy
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._budget import Budget, parse_offload
from fxstruct._compat import torch_callers, torch_dynamo, torch_inductor
from fxstruct._compat.torch_callers import outermost_caller
from fxstruct._compile.block import Run, compile_block, deferring_errors
from fxstruct._compile.graph import Graph, dry_run
from fxstruct._compile.pieces import Compiler
from fxstruct._context import context
from fxstruct._errors import OptionError, reject_unknown, warn_once
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.dry.sizing import GraphSizes, check_options
from fxstruct._runtime.forward_only import signature_of
from fxstruct._runtime.limiter import Limiter
from fxstruct._runtime.rehearsal import rehearsed
from fxstruct._runtime.step import Plans, note_use
from fxstruct._runtime.tiling import whole_tensors
from fxstruct._structure.storages import history_of
from fxstruct._tiling.deferred.mode import only_deferring
from fxstruct._trace.ambient import restored_on_failure

OPTIONS = ("budget", "total", "compiler", "tile", "defer", "offload")
_limiters = WeakIdKeyDictionary()  # for each owner, a limiter for each set of options


class Backend:
    """A `torch.compile` backend. `plans` lists the plans that its graphs have run under, oldest first."""

    __name__ = "fxstruct"

    def __init__(
        self,
        budget: Budget | None = None,
        compiler: str = "inductor",
        total: int | str | None = None,
        tile: bool = True,
        defer: bool | None = None,
        offload: bool | int | str = False,
    ) -> None:
        check_options(compiler, tile, defer)
        self._options = budget, compiler, total, tile, defer, offload
        self._compiles, self._tile, self._defer = compiler == "inductor", tile, defer
        self._limiter = Limiter(MemoryBudget(budget, total), offload=parse_offload(offload))
        self.plans = Plans()

    def __deepcopy__(self, memo: Any) -> "Backend":
        return self  # Lightning copies the arguments of torch.compile, and compiles again with the copies

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, self._options

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Any = None,
        **_: Any,
    ) -> Run:
        return deferring_errors(self._compile, module, inputs, mode, options)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any], mode: str | None, options: Any) -> Run:
        self._check(mode, options)
        if context.is_in_block and self._compiles:
            return functools.partial(self._run_block, compile_block(module, inputs, mode))
        is_cut = not (self._limiter.runtime.budget.is_unlimited and context.step is None)
        graph = Graph(module, Compiler(mode) if self._compiles else None, is_cut)
        return functools.partial(self._run, graph, GraphSizes(self._defer))

    def _check(self, mode: str | None, options: object) -> None:
        if options:
            raise OptionError(f"Pass {options!r} to fxstruct.backend(), and not to torch.compile as well.")
        if mode is not None and not self._compiles:
            raise OptionError(f'mode={mode!r} tunes Inductor, and has no meaning with compiler="eager".')
        if mode is not None and torch_inductor.inductor_mode_options(mode).get("triton.cudagraphs"):
            message = f"mode={mode!r} runs without CUDA graphs, which would overwrite results that are kept."
            warn_once(self._limiter.runtime.budget.warned, "CUDA graphs", message)

    def _run_block(self, run: Run, *args: object) -> object:
        """A limited model's block is one piece, which the limit's own plan covers."""
        budget = self._limiter.runtime.budget
        if not (context.is_in_block or budget.is_unlimited) and torch.is_grad_enabled():
            message = "a block compiled under a limit now runs without it, and outside any budget."
            warn_once(budget.warned, "block", f"{message} Call torch.compiler.reset().")
        return run(*args)

    def _run(self, graph: Graph, sizes: GraphSizes, *args: Any) -> Any:
        step, outer = context.step, context.call
        with only_deferring(), restored_on_failure():
            if step is None or outer is None:
                return self._run_alone(graph, sizes, args)
            if not outer.is_traced:  # the limited model is followed already
                return graph.module.forward(*args)
            if torch.is_grad_enabled():
                self.plans.note(step)
            with step.executor.following(graph.call_of(args, self._tile and outer.tiles)):
                outputs = graph.module.forward(*args)
                return whole_tensors(outputs) if self._defer is False else outputs

    def _run_alone(self, graph: Graph, sizes: GraphSizes, args: tuple[Any, ...]) -> Any:
        """With no limit around it, the backend's own limiter has the step."""
        limiter, sizes = rehearsed(self._limiter_for(args), sizes)
        budget, is_first = limiter.runtime.budget, limiter.runtime.open_step() is None
        call = graph.call_of(args, self._tile and not budget.is_unlimited)
        if graph.has_backward:
            is_whole = graph.ends_step and is_first and all(a.is_leaf for a in args if isinstance(a, Tensor))
            call, defers = sizes.sized(call, functools.partial(dry_run, call), is_whole), False
        elif budget.is_unlimited or limiter.forward_calls.is_small(signature_of(call.path, args, {})):
            return graph.module.forward(*args)
        else:
            defers = self._defer is None and not isinstance(budget.budget, (str, float))
        with limiter.calling(call, graph.has_backward) as follow:
            if graph.has_backward and (step := context.step):
                self.plans.note(step)
                if is_first:
                    step.adopt(arg for arg in args if isinstance(arg, Tensor))
                    note_use(step, torch_callers.outermost_caller())
            outputs = graph.module.forward(*args)
            follow(outputs := outputs if defers or sizes.defers_outputs else whole_tensors(outputs))
        if graph.has_backward and (step := limiter.runtime.open_step()):
            step.monitor.allow_for_reader(outputs)
        return outputs

    def _limiter_for(self, args: Sequence[object]) -> Limiter:
        return self._limiter


class _BackendByName(Backend):
    """Made anew for each graph, so the budget belongs to the model that is running."""

    def _limiter_for(self, args: Sequence[object]) -> Limiter:
        return limiter_for(self._limiter, args)


def backend(
    *,
    budget: Budget | None = None,
    total: int | str | None = None,
    compiler: str = "inductor",
    tile: bool = True,
    defer: bool | None = None,
    offload: bool | int | str = False,
    **unknown: Any,
) -> Backend:
    """Make a backend for `torch.compile` that recomputes marked regions, and more if a budget needs it.

        backend = fxstruct.backend(budget="6GiB")
        model.compile(backend=backend)
        model(x).backward()
        print(backend.plans[-1])

    Args:
        budget: What one forward and backward may add: bytes, a size such as "6GiB", a share of the peak
            without checkpointing, or "min". A limited model brings its own.
        total: A bound on every tensor on the device, in place of `budget`.
        compiler: "inductor", or "eager" to run torch's own kernels, which needs no toolchain.
        tile: Whether wide results and large blocks may be computed in tiles.
        defer: Whether a wide output may be computed only if it is read. With None, only where the step
            would not fit otherwise.
        offload: The most host memory to pin for activations, as for `limit`.

    Returns:
        The backend. Its `plans` lists the plans that it has made, oldest first.
    """
    reject_unknown(unknown, OPTIONS, "fxstruct.backend")
    return Backend(budget, compiler, total, tile, defer, offload)


def compile_by_name(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """What `torch.compile(backend="fxstruct")` finds through the package's entry point."""

    def compile_graph() -> Run:
        reject_unknown(options or {}, OPTIONS, 'backend="fxstruct"')
        return _BackendByName(**options or {})(module, inputs, **settings)

    return deferring_errors(compile_graph)


torch_dynamo.register_unless_installed("fxstruct", compile_by_name)


def limiter_for(like: Limiter, args: Sequence[object]) -> Limiter:
    """The limiter of the model that is running, or of the model whose results are being carried on with.

    By name, `torch.compile` passes options and no object, and models of one class share their graphs.
    """
    previous, key = context.latest_limiter(), _options_of(like)
    caller = outermost_caller()  # a compiled module raises if its truth is tested
    owner = threading.current_thread() if caller is None else caller
    own: dict[str, Limiter] = _limiters.setdefault(owner, {})
    limiter = own.get(key) or own.setdefault(key, copy.deepcopy(like))
    if previous and previous is not limiter and _options_of(previous) == key and _continues(previous, args):
        return previous
    context.latest_limiter = weakref.ref(limiter)
    return limiter


def _options_of(limiter: Limiter) -> str:
    budget = limiter.runtime.budget
    return repr((budget.budget, budget.total, limiter.offload))  # 1 and 1.0 are different budgets


def _continues(limiter: Limiter, args: Sequence[object]) -> bool:
    """Whether `args` were computed from a call of the limiter's current step."""
    if (step := limiter.runtime.open_step()) is None or limiter.runtime.budget.is_unlimited:
        return False
    return any(map(step.has_returned, history_of(arg for arg in args if isinstance(arg, Tensor))))
