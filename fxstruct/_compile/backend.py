"""The entry point for `torch.compile`."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxstruct._budget import Budget, parse_budget
from fxstruct._compile.eager import EagerCompiler
from fxstruct._compile.graph import Compiler, Graph, Variant
from fxstruct._compile.inductor.compiler import InductorCompiler
from fxstruct._compile.ledger import Ledger
from fxstruct._compile.planning import Goal
from fxstruct._errors import Error, OptionError, near_matches, reject_unknown
from fxstruct._report.plan import Plan

COMPILERS = ("inductor", "eager")
OPTIONS = ("budget", "compiler")


def make_compiler(name: str, mode: str | None = None) -> Compiler:
    if name not in COMPILERS:
        raise OptionError(f"There is no compiler {name!r}. {near_matches(str(name), COMPILERS)}")
    if name == "inductor":
        return InductorCompiler(mode)
    if mode is not None:
        raise OptionError(f'mode={mode!r} tunes Inductor, and has no meaning with compiler="eager".')
    return EagerCompiler()


class Backend:
    """A `torch.compile` backend. `plans` lists the plan of every graph it has compiled, oldest first."""

    __name__ = "fxstruct"

    def __init__(self, budget: Budget | None, compiler: str) -> None:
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
            return self._compile(
                Graph(module, inputs, make_compiler(self._compiler, mode), self.plans), inputs
            )
        except Error as error:
            return functools.partial(_raise, error)

    def _compile(self, graph: Graph, inputs: Sequence[Any]) -> Callable[..., Any]:
        ledger = self._ledger
        variant = graph.fit(ledger.first_goal(graph, inputs) if ledger else Goal(None, graph.dims_of(inputs)))
        if not isinstance(variant, Variant):  # it needs no backward
            return variant
        if ledger is None:
            return variant.run
        graph.leave_dynamo()
        return functools.partial(ledger.run, graph)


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


_by_options: "weakref.WeakValueDictionary[str, Ledger]" = weakref.WeakValueDictionary()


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
        compile_graph = backend(**options or {})
    except Error as error:
        return functools.partial(_raise, error)
    if compile_graph._ledger is not None:  # the graphs of one step must share a ledger
        compile_graph._ledger = _by_options.setdefault(
            repr(compile_graph._ledger.budget), compile_graph._ledger
        )
    return compile_graph(module, inputs, **settings)


def _raise(error: Error, *args: Any) -> None:
    """Raised while Dynamo compiles, the error would reach the user wrapped in one of Dynamo's."""
    raise error
