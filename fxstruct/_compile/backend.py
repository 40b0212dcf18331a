"""The entry point for `torch.compile`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxstruct._budget import Budget, parse_budget
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.ledger import Ledger
from fxstruct._compile.lowering import Run, Variant, make_compiler
from fxstruct._compile.owners import ledger_for
from fxstruct._compile.variants import Variants
from fxstruct._errors import Error, OptionError, reject_unknown
from fxstruct._model.planning import Goal
from fxstruct._report.plan import Plan

OPTIONS = ("budget", "compiler")


class Backend:
    """A `torch.compile` backend. `plans` lists the plan of every graph it has compiled, oldest first."""

    __name__ = "fxstruct"

    def __init__(self, budget: Budget | None = None, compiler: str = "inductor") -> None:
        make_compiler(compiler)
        self._budget, self._compiler = budget, compiler
        self.plans: list[Plan] = []
        self._ledger = None if budget is None else Ledger(parse_budget(budget))

    def __deepcopy__(self, memo: Any) -> "Backend":
        return self  # Lightning copies the arguments of torch.compile, and compiles again with the copies

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, (self._budget, self._compiler)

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
            compiler = make_compiler(self._compiler, mode)
            return self._compile(Variants(DynamoGraph(module, inputs), compiler, self.plans), inputs)
        except Error as error:
            return functools.partial(_raise, error)

    def _compile(self, variants: Variants, inputs: Sequence[object]) -> Run:
        graph, ledger = variants.graph, self._ledger and self._ledger_for(inputs)
        variant = variants.fit(
            ledger.first_goal(graph, inputs) if ledger else Goal(None, graph.dims_of(inputs))
        )
        if not isinstance(variant, Variant):  # it needs no backward
            return variant
        if ledger is None:
            return variant.run
        graph.leave_dynamo()
        return functools.partial(self._run, variants)

    def _run(self, variants: Variants, *args: object) -> object:
        return self._ledger_for(args).run(variants, *args)

    def _ledger_for(self, args: Sequence[object]) -> Ledger:
        assert self._ledger is not None
        return self._ledger


class _BackendByName(Backend):
    """Made anew for each graph, so the budget belongs to the model that is running."""

    def _ledger_for(self, args: Sequence[object]) -> Ledger:
        return ledger_for(super()._ledger_for(args).budget, args)


def backend(*, budget: Budget | None = None, compiler: str = "inductor", **unknown: Any) -> Backend:
    """A backend for `torch.compile` that recomputes marked regions, and more if `budget` needs it.

        backend = fxstruct.backend(budget="6GiB")
        model.compile(backend=backend)
        ...
        print(backend.plans[-1])

    `budget` bounds the bytes live at once in a forward and backward: an int, a size such as "6GiB", a
    share of the peak without checkpointing, or "min". `compiler` is "inductor", or "eager" to run the
    planned graphs without a C++ or Triton toolchain.
    """
    reject_unknown(unknown, OPTIONS, "fxstruct.backend")
    return Backend(budget, compiler)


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
