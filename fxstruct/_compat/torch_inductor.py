"""Inductor and AOTAutograd: their entry points, their settings and their caches on disk."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_dynamo
from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "the backend",
    compile_fx="torch._inductor.compile_fx:compile_fx",
    compile_fx_inner="torch._inductor.compile_fx:compile_fx_inner",
    inductor_config="torch._inductor.config:",
    inductor_mode_options="torch._inductor:list_mode_options",
    inductor_lowering="torch._inductor.lowering:",
    functorch_config="torch._functorch.config:",
    BoxedCodeGen="torch.fx.graph:_BoxedCodeGen",
    write_atomic="torch._inductor.codecache:write_atomic",
    cache_dir="torch._inductor.runtime.cache_dir_utils:cache_dir",
    OutputCode="torch._inductor.output_code:OutputCode",
    BundledCode="torch._functorch._aot_autograd.aot_autograd_result:BundledOutputCodeLoadable",
    BoxedBool="torch._inductor.utils:BoxedBool",
)
_this = sys.modules[__name__]


def compile_keeping_strides(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """Compile a part of a graph that is being compiled. Its results have the strides that were traced."""
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with torch_dynamo.TracingContext.report_output_strides():  # not to be taken for the whole graph's
        compiled: Callable[[list[Any]], Any] = _this.compile_fx_inner(module, inputs, is_inference=True)
    return compiled


def settings_for(mode: str | None) -> dict[str, Any]:
    """Inductor's settings for one of `torch.compile`'s modes, in a kernel that the tape runs and replays."""
    given = _this.inductor_mode_options(mode) if mode else {}
    # To time a kernel, Inductor allocates as much as the GPU's L2 cache, in the midst of a step.
    untimed = {"deterministic": True, "triton.autotune_pointwise": False}
    return {
        **(given if given.get("max_autotune", _this.inductor_config.max_autotune) else given | untimed),
        "emulate_precision_casts": True,  # or 16-bit values are rounded only where they are stored
        "triton.cudagraphs": False,  # a graph's next launch would overwrite results that are kept
    }


def donate_nothing() -> None:
    """While a graph is compiled. With donation off, torch leaves the list unset and refuses to retain."""
    torch_dynamo.TracingContext.get().fw_metadata.bw_donated_idxs = []


def boxed(function: Any) -> Any:
    """Declare that `function` takes its arguments as one list, which it may empty."""
    function._boxed_call = True
    return function


def boxed_copy(graph: fx.Graph) -> fx.Graph:
    """A copy of `graph` whose code takes one list of arguments, and empties it."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(_this.BoxedCodeGen())
    return copy


def without_alias_checks(run: Callable[..., Any]) -> Callable[..., Any]:
    """A first-call check of custom operators fails on `__torch_function__` subclasses."""

    def call(*args: Any) -> Any:
        with _this.functorch_config.patch(check_custom_op_aliasing=False):
            return run(*args)

    return call


def cache_folder() -> Path | None:
    """Return Inductor's cache folder, or None if the user has switched its caches off."""
    config = _this.inductor_config
    is_off = torch.compiler.config.force_disable_caches or config.force_disable_caches
    return None if is_off or not config.fx_graph_cache else Path(_this.cache_dir())
