"""Dynamo: hiding code from it, and running its graphs."""

import contextlib
import gc
import importlib.metadata
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import fx

from fxstruct._compat import torch_modes
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "torch.compile",
    eval_frame="torch._dynamo.eval_frame:",
    dynamo_config="torch._dynamo.config:",
    dynamo_utils="torch._dynamo.utils:",
    TracingContext="torch._guards:TracingContext",
    tracing="torch._guards:tracing",
    register_backend="torch._dynamo:register_backend",
    maybe_mark_dynamic="torch._dynamo:maybe_mark_dynamic",
    DynamoError="torch._dynamo.exc:TorchDynamoException",
    RecompileLimitError="torch._dynamo.exc:FailOnRecompileLimitHit",
    DynamicInt="torch.fx.experimental.sym_node:DynamicInt",
)
_this = sys.modules[__name__]

LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # on 2.11, Dynamo cannot go through a `__dict__`

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, with its type kept."""
    return cast(Function, torch.compiler.disable(function))


def register_unless_installed(name: str, backend: Callable[..., object]) -> None:
    """A checkout that is not installed has no entry point. Dynamo refuses a name that has both."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name=name):
        _this.register_backend(backend, name=name)


def hide_from_dynamo(*functions: Any, recursive: bool = True) -> None:
    """Like `torch.compiler.disable`, at no cost for each call. Dynamo may still inline the functions."""
    frames, action = _this.eval_frame, _this.eval_frame.FrameAction
    skip = frames.FrameExecStrategy(action.SKIP, action.SKIP if recursive else action.DEFAULT)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def guarding_hooks(function: Function) -> Function:
    """A compiled function that blocks share.

    Dynamo would give a block with hooks the graph of one without, and after eight kinds compile no more.
    """
    settings = {
        "skip_nnmodule_hook_guards": False,
        "recompile_limit": 256,
        "accumulated_recompile_limit": 4096,
    }

    def call(*args: Any, **kwargs: Any) -> Any:
        with _this.dynamo_config.patch(settings):
            return function(*args, **kwargs)

    return cast(Function, call)


@contextlib.contextmanager
def releasing_what_was_compiled() -> Iterator[None]:
    """An exception that Dynamo traces leaves the arguments in a cycle, which its own collection may miss."""
    frames = _this.dynamo_utils.curr_frame
    yield
    if _this.dynamo_utils.curr_frame != frames:
        gc.collect()


def keeping_eager_semantics() -> Any:
    """Dynamo would draw NumPy's random numbers from torch's generator."""
    return _this.dynamo_config.patch(trace_numpy=False)


def run_uncompiled(module: fx.GraphModule, *args: object) -> Any:
    """Run a graph as Dynamo wrote it. What the function modes do is in it already, so they are left out."""
    with torch_modes.only_function_modes([]):
        return module.forward(*args)


def with_random_values_as_traced(module: fx.GraphModule, inputs: Sequence[Any], run: Any) -> Any:
    """Dynamo traces Python's random draws as float32 and passes float64, which Inductor misreads."""
    names = (node.name for node in module.graph.find_nodes(op="placeholder"))
    dtypes = {i: inputs[i].dtype for i, name in enumerate(names) if name.startswith("random_value_")}

    def call(*args: Any) -> Any:
        return run(*(arg.to(dtypes[i]) if i in dtypes else arg for i, arg in enumerate(args)))

    return call if dtypes else run
