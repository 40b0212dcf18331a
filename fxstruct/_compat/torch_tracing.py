"""What tracing has to see and to set."""

import contextlib
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxstruct._compat import patches
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "transform",
    device_constructors="torch.utils._device:_device_constructors",
    sdpa_backends="torch.nn.attention:_cur_sdpa_kernel_backends",
    set_sdpa_backends="torch.nn.attention:_sdpa_kernel",
    DeviceContext="torch.utils._device:DeviceContext",
)


# Torch's transformers read a mask to see whether it is causal. That is only a hint, and they apply the mask.
_NO_CAUSAL_HINT = patches.SharedPatch(
    lambda: torch.nn.modules.transformer,
    "_detect_is_causal_mask",
    lambda _: lambda mask, is_causal=None, size=None: is_causal is True,
)


@contextlib.contextmanager
def claiming_to_compile() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries skip their checks on data."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        with patches.holding(_NO_CAUSAL_HINT):
            yield
    finally:
        torch.compiler._is_compiling_flag = before


codegen_of: Callable[[fx.Graph], Any] = operator.attrgetter("_codegen")


def return_unchanged(graph: fx.Graph) -> None:
    """Stop an exported graph's generated code from unflattening what the graph returns."""
    codegen = codegen_of(graph)
    if hasattr(codegen, "pytree_info"):
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=None)


def running_tracer() -> fx.Tracer | None:
    """The innermost FX tracer on this thread: that of `symbolic_trace`, `make_fx` or export."""
    if not (torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_compiling()):
        return None
    code = inspect.unwrap(fx.Tracer.trace).__code__  # Dynamo wraps it
    frames = (f for f, _ in traceback.walk_stack(sys._getframe()) if f.f_code is code)
    return next((frame.f_locals["self"] for frame in frames), None)


def under_overrides(function: Any) -> Any:
    """The method that `patches.overriding` has replaced by `function`, or else `function`."""
    while inspect.isroutine(function) and getattr(function, "__globals__", None) is vars(patches):
        function = function.__wrapped__  # type: ignore[union-attr]
    return function


def _root_arguments(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """FX may rewrite the code of a root, and it wraps the `math` functions in each method's globals."""
    tracer, root, *rest = args
    for module in tracer.root.modules():
        if (forward := under_overrides(type(module).forward)) is not type(module).forward:
            tracer._autowrap_search.append(inspect.getmodule(forward) or sys)
    method = under_overrides(root)
    rewritten, arguments = own(tracer, method, *rest, **kwargs)
    return root if rewritten is method else rewritten, arguments


# These tools read the code and the globals of a `forward`, which must be the method's and not the override's.
SEEING_THROUGH_OVERRIDES = (
    patches.overriding(fx.Tracer, "create_args_for_root", _root_arguments),
    patches.SharedPatch(
        lambda: torch._jit_internal,
        "get_closure",
        lambda own: lambda function: own(under_overrides(function)),
    ),
)
