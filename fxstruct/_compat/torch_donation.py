"""Letting Inductor's backward overwrite the tensors that forward saved, in every supported release.

torch does so too, but a backward that is compiled ahead could then never retain its graph. Here AOTAutograd
is told that nothing is donated, and the generated code copies a tensor first if the graph is retained.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, fx

from fxstruct._compat import torch_aot, torch_dynamo, torch_inductor, torch_tensors
from fxstruct._compat.lookup import on_first_use
from fxstruct._compat.patches import SharedPatch

__getattr__ = on_first_use(
    __name__, 'compiler="inductor"', Wrapper="torch._inductor.codegen.wrapper:PythonWrapperCodegen"
)
_this = sys.modules[__name__]

_KEY = "fxstruct_may_be_overwritten"
_COPY_IF_RETAINED = (
    "if torch._C._autograd._get_current_graph_task_keep_graph(): "
    "{0} = {0}.new_empty_strided({0}.size(), {0}.stride()).copy_({0})"
)


def _noting(collect: Callable[..., list[int]]) -> Callable[..., list[int]]:
    def note(forward: fx.GraphModule, backward: fx.GraphModule, metadata: object) -> list[int]:
        inputs = backward.graph.find_nodes(op="placeholder")
        tensors = {node: value for node in inputs if isinstance(value := node.meta.get("val"), Tensor)}
        storages = {
            node: torch_tensors.storage_key(t) for node, t in tensors.items() if torch_tensors.is_ordinary(t)
        }
        views = Counter(storages.values())
        for node in map(inputs.__getitem__, collect(forward, backward, metadata)):
            node.meta[_KEY] = node in storages and views[storages[node]] == 1
        return []

    return note


def _copying_first(reuse: Callable[..., None]) -> Callable[..., None]:
    def codegen_inplace_reuse(wrapper: Any, old: Any, new: Any) -> None:
        if isinstance(old, torch_inductor.inductor_ir.DonatedBuffer):
            wrapper.writeline(_COPY_IF_RETAINED.format(old.get_name()))
        reuse(wrapper, old, new)

    return codegen_inplace_reuse


_NOTING = SharedPatch(lambda: torch_aot.aot_compiler, "collect_bw_donated_buffer_idxs", _noting)
_COPYING_FIRST = SharedPatch(lambda: _this.Wrapper, "codegen_inplace_reuse", _copying_first)
_PURPOSE = "overwrite saved tensors"


@contextlib.contextmanager
def noting_donations() -> Iterator[None]:
    """Around AOTAutograd's partitioning. Marks the saved tensors that backward may overwrite."""
    with contextlib.ExitStack() as patches:
        with torch_inductor.optional(_PURPOSE):
            patches.enter_context(_NOTING)
        yield


def donate_nothing() -> None:
    """While a graph is compiled. With donation off, torch leaves the list unset and refuses to retain."""
    torch_dynamo.TracingContext.get().fw_metadata.bw_donated_idxs = []


@contextlib.contextmanager
def donating(backward: fx.GraphModule) -> Iterator[None]:
    """Around Inductor's compile of a backward that was partitioned under `noting_donations`."""
    config, metadata = torch_inductor.inductor_config, torch_dynamo.TracingContext.get().fw_metadata
    inputs = backward.graph.find_nodes(op="placeholder")
    donate_nothing()  # even if torch's own choice could not be intercepted
    with contextlib.ExitStack() as patches:
        patches.callback(donate_nothing)
        with torch_inductor.optional(_PURPOSE):
            if not (config.cpp_wrapper or config.fx_wrapper or config.triton.cudagraphs):  # no Python there
                patches.enter_context(_COPYING_FIRST)  # nothing is donated without it
                metadata.bw_donated_idxs = [index for index, node in enumerate(inputs) if node.meta.get(_KEY)]
        yield
