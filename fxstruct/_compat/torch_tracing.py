"""What tracing has to see and to set."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "transform",
    device_constructors="torch.utils._device:_device_constructors",
    sdpa_backends="torch.nn.attention:_cur_sdpa_kernel_backends",
    set_sdpa_backends="torch.nn.attention:_sdpa_kernel",
    DeviceContext="torch.utils._device:DeviceContext",
)


@contextlib.contextmanager
def claiming_to_compile() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries skip their checks on data."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


codegen_of: Callable[[fx.Graph], Any] = operator.attrgetter("_codegen")


def return_unchanged(graph: fx.Graph) -> None:
    """Stop an exported graph's generated code from unflattening what the graph returns."""
    codegen = codegen_of(graph)
    if hasattr(codegen, "pytree_info"):
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=None)
