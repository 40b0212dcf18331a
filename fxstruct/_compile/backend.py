"""The entry point for `torch.compile`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxstruct._budget import Budget
from fxstruct._compat import torch_dynamo
from fxstruct._compile.block import compile_block, uncompiled_block
from fxstruct._compile.candidates import Tiling
from fxstruct._compile.executor import budget_now, goal_of_unknown_call, run_graph
from fxstruct._compile.forward_only import ForwardGraph
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Compiler, Run, Variant, make_compiler
from fxstruct._compile.owners import runtime_for
from fxstruct._compile.variants import Variants
from fxstruct._eager.compiled_blocks import is_in_block
from fxstruct._eager.executor import EagerExecutor
from fxstruct._errors import Error, OptionError, reject_unknown, warn_once
from fxstruct._report.plan import Plan
from fxstruct._runtime.budget import MemoryBudget
from fxstruct._runtime.step import Runtime, limited_step

OPTIONS = ("budget", "total", "compiler", "tile", "defer")


class Backend:
    """A `torch.compile` backend. `plans` lists the plan of every graph it has compiled, oldest first."""

    __name__ = "fxstruct"

    def __init__(
        self,
        budget: Budget | None = None,
        compiler: str = "inductor",
        total: int | str | None = None,
        tile: bool = True,
        defer: bool | None = None,
    ) -> None:
        make_compiler(compiler)
        self._budget, self._compiler, self._total = budget, compiler, total
        self._tiling = Tiling(tile, defer)
        self.plans: list[Plan] = []
        self._runtime = Runtime(MemoryBudget(budget, total))

    def __deepcopy__(self, memo: Any) -> "Backend":
        return self  # Lightning copies the arguments of torch.compile, and compiles again with the copies

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, (self._budget, self._compiler, self._total, self._tiling.tile, self._tiling.defer)

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Any = None,
        **_: Any,
    ) -> Callable[..., Any]:
        try:
            if options:
                raise OptionError(
                    f"Pass {options!r} to fxstruct.backend(), and not to torch.compile as well."
                )
            if is_in_block():
                return self._compile_block(module, inputs)
            return self._compile(DynamoGraph(module, inputs), make_compiler(self._compiler, mode), inputs)
        except Error as error:
            return functools.partial(_raise, error)

    def _compile_block(self, module: fx.GraphModule, inputs: Sequence[object]) -> Run:
        """The limit's own plan covers the block, so the backend makes none."""
        run = uncompiled_block(module) if self._compiler == "eager" else compile_block(module, inputs)

        def call(*args: object) -> object:
            if not (is_in_block() or self._runtime.budget.is_unlimited) and torch.is_grad_enabled():
                message = "a block compiled under a limit now runs without it, and outside any budget."
                warn_once(self._runtime.budget.warned, "block", f"{message} Call torch.compiler.reset().")
            return run(*args)

        return call

    def _compile(self, graph: DynamoGraph, compiler: Compiler, inputs: Sequence[object]) -> Run:
        runtime, tiling, step = self._runtime_for(inputs), self._tiling, limited_step()
        if step and (limited := step.executor(EagerExecutor)) and tiling.defer is None:
            tiling = dataclasses.replace(tiling, defer=limited.options.defers and tiling.tile)
        tiling = dataclasses.replace(tiling, budget=budget_now(runtime, inputs))
        variants = Variants(graph, compiler, self.plans, tiling)
        variant = variants.fit(goal_of_unknown_call(runtime, graph, inputs))
        graph.leave_dynamo()
        if not isinstance(variant, Variant):
            defers = tiling.tile and tiling.defer is not False
            return functools.partial(ForwardGraph(graph, variant, self._runtime_for, defers, compiler.fuses))
        return functools.partial(self._run, variants)

    def _run(self, variants: Variants, *args: object) -> object:
        return run_graph(self._runtime_for(args), variants, args)

    def _runtime_for(self, args: Sequence[object]) -> Runtime:
        """All the graphs of a limited model draw on its one budget."""
        return step.runtime if (step := limited_step()) else self._own_runtime(args)

    def _own_runtime(self, args: Sequence[object]) -> Runtime:
        return self._runtime


class _BackendByName(Backend):
    """Made anew for each graph, so the budget belongs to the model that is running."""

    def _own_runtime(self, args: Sequence[object]) -> Runtime:
        return runtime_for(self._runtime.budget, args)


def backend(
    *,
    budget: Budget | None = None,
    total: int | str | None = None,
    compiler: str = "inductor",
    tile: bool = True,
    defer: bool | None = None,
    **unknown: Any,
) -> Backend:
    """A backend for `torch.compile` that recomputes marked regions, and more if `budget` needs it.

        backend = fxstruct.backend(budget="6GiB")
        model.compile(backend=backend)
        ...
        print(backend.plans[-1])

    `budget` bounds the bytes live at once in a forward and backward: an int, a size such as "6GiB", a
    share of the peak without checkpointing, or "min". `total` instead bounds every tensor on the device.
    A limited model brings its own budget. `compiler` is "inductor", or "eager" to run the planned graphs
    without a C++ or Triton toolchain. `tile=False` forbids computing wide results in tiles. `defer` lets
    a wide output be computed only if it is read: by default, only where the budget cannot be met otherwise.
    """
    reject_unknown(unknown, OPTIONS, "fxstruct.backend")
    return Backend(budget, compiler, total, tile, defer)


def compile_by_name(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Callable[..., Any]:
    """What `torch.compile(backend="fxstruct")` finds through the package's entry point."""
    try:
        reject_unknown(options or {}, OPTIONS, 'backend="fxstruct"')
        compile_graph = _BackendByName(**options or {})
    except Error as error:
        return functools.partial(_raise, error)
    return compile_graph(module, inputs, **settings)


def _raise(error: Error, *args: Any) -> None:
    """Raised while Dynamo compiles, the error would reach the user wrapped in one of Dynamo's."""
    raise error


torch_dynamo.register_unless_installed("fxstruct", compile_by_name)
