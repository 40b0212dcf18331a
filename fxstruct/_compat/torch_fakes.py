"""Fake tensors and their symbolic sizes."""

import concurrent.futures
import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxstruct._compat import torch_autograd, torch_dynamo, torch_inductor, torch_modes
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "the backend and tiling",
    is_fake="torch._subclasses.fake_tensor:is_fake",
    FakeTensor="torch._subclasses.fake_tensor:FakeTensor",
    FakeTensorMode="torch._subclasses.fake_tensor:FakeTensorMode",
    ShapeEnv="torch.fx.experimental.symbolic_shapes:ShapeEnv",
    python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
    interpret="torch.utils._sympy.interp:sympy_interp",
    PythonArithmetic="torch.utils._sympy.reference:PythonReferenceAnalysis",
    ConstantSource="torch._dynamo.source:ConstantSource",
    DimDynamic="torch.fx.experimental.symbolic_shapes:DimDynamic",
    fake_tensors="torch._subclasses.fake_tensor:",
)
_this = sys.modules[__name__]


def as_fakes(context: Any, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's example inputs as AOTAutograd will see them, with their dynamic dimensions."""

    mode_of = _this.fake_tensors.maybe_get_fake_mode

    def fake(value: Any) -> Any:
        if not isinstance(value, Tensor) or mode_of(value) is context.fake_mode:
            return value
        known = context.tensor_to_context.get(value)
        source = known.tensor_source if known else None
        return context.fake_mode.from_tensor(
            value, static_shapes=known is None, symbolic_context=known, source=source, trace=False
        )

    return [fake(value) for value in inputs]


def data_dependent_errors() -> tuple[type[Exception], ...]:
    fakes = _this.fake_tensors
    return fakes.DataDependentOutputException, fakes.DynamicOutputShapeException, GuardOnDataDependentSymNode


def symbolic_fake_mode() -> Any:
    return _this.FakeTensorMode(shape_env=_this.ShapeEnv(), allow_non_fake_inputs=True)


@contextlib.contextmanager
def running_on_fakes(fake_mode: Any) -> Iterator[None]:
    """Run operators on fake tensors, unseen by whatever is recording or compiling."""
    with contextlib.ExitStack() as stack:
        while (hooks := torch_autograd.top_hooks(True)) is not None:
            torch_autograd.pop_hooks()
            stack.callback(torch_autograd.push_hooks, *hooks)
        stack.enter_context(torch_modes.no_modes())
        if fake_mode.shape_env is not None:
            stack.enter_context(torch_dynamo.tracing(None))
            stack.enter_context(_this.python_dispatcher())
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.enter_context(fake_mode)
        yield


@functools.cache
def prepare_for_threads() -> object:
    """Call before a fake mode is entered on a thread that will end.

    In a CUDA build with no GPU, the first fake mode gives the whole process a device guard that its own
    thread frees on ending. So that mode is entered on a thread that lasts as long as what this returns.
    """

    def enter() -> None:
        with _this.FakeTensorMode():
            pass

    thread = concurrent.futures.ThreadPoolExecutor(1)
    thread.submit(enter).result()
    return thread


def silence_errors_on(thread_name: str) -> None:
    """A fake kernel that raises also logs a traceback, even if its caller expects the error."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addFilter(lambda record: not str(record.threadName).startswith(thread_name))


def hint(size: int | torch.SymInt) -> int:
    """The size in the example, read without adding a guard. 0 if only the data settles it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def evaluate(size: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """`size` with ints or SymInts for its symbols. Anything but an expression is returned as it is."""
    if not isinstance(size, sympy.Expr):
        return size
    return int(size) if size.is_Integer else _this.interpret(_this.PythonArithmetic, values, size)


def new_size(shape_env: Any, name: str, example: int) -> torch.SymInt:
    """A size that is equal to no other, whatever their examples."""
    source = _this.ConstantSource(name)
    symbol = shape_env.create_symbol(example, source, dynamic_dim=_this.DimDynamic.DYNAMIC)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=example, source=source)
    return size


def static_fake_mode() -> Any:
    """A kernel that asks one of its fakes for an address raises, and does not get null."""
    with torch_inductor.functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return _this.FakeTensorMode(allow_non_fake_inputs=True, static_shapes=True)
