"""Compiling one block, or one piece of a graph, so that the step's plan decides what it stores.

Forward runs as library calls and fused groups under the recording. Backward is compiled whole, and
recomputes element-wise results itself. So one compile serves every partition that a plan may choose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import patches, torch_dynamo, torch_inductor
from fxstruct._compat.torch_engine import compiled_nodes
from fxstruct._compile.fused_groups import with_fused_groups
from fxstruct._compile.scaling import scale_after_products
from fxstruct._context import context
from fxstruct._errors import Error
from fxstruct._runtime.cache import source_digest
from fxstruct._tape import stale

Run = Callable[..., Any]

_AUTOGRAD_SETTINGS = {
    # Save the fewest bytes that need no library call to be repeated.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "donated_buffer": False,  # a saved tensor may be read again, by a replay or a second backward
    "check_custom_op_aliasing": False,
    "joint_custom_pass": stale.guarded,
    "cse": False,  # it would merge two draws from one input
    "bundled_autograd_cache": True,  # the other kind holds a forward only as one piece of Inductor's code
    "force_non_lazy_backward_lowering": True,  # while these settings hold
}


def compile_block(
    module: fx.GraphModule, inputs: Sequence[object], mode: str | None = None, **_: object
) -> Run:
    """The Dynamo backend of `limit(compile=True)`. Pickles name this function."""
    config: Any = torch.compiler.config
    is_recorded = torch.is_grad_enabled() or context.recording is not None
    tag = f"{config.cache_key_tag}{source_digest()}{is_recorded}"  # apart from Inductor's own forwards
    with torch_inductor.functorch_config.patch(_AUTOGRAD_SETTINGS), config.patch(cache_key_tag=tag):
        run = torch_inductor.compile_fx(
            module,
            inputs,
            inner_compile=functools.partial(_compile_graph, is_recorded),
            config_patches=torch_inductor.settings_for(mode),
        )
    run = torch_dynamo.with_random_values_as_traced(module, inputs, run)
    run = torch_inductor.without_alias_checks(refusing_double_backward(run))

    def call(*args: object) -> object:
        with patches.intercepting_functions(None):  # the recording follows its operators one by one
            return run(*args)

    return call


def _compile_graph(is_recorded: bool, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    torch_inductor.donate_nothing()
    if options.get("is_backward"):
        scale_after_products(module)
        options["static_input_idxs"] = ()  # Inductor's own forward would have aligned what it saved
    if options.get("is_backward") or not is_recorded:
        return torch_inductor.compile_fx_inner(module, inputs, **options)
    return with_fused_groups(module, torch_inductor.compile_keeping_strides)


def deferring_errors(compile_graph: Callable[..., Run], *args: Any) -> Run:
    """Raise an `Error` when the graph runs. While it compiles, Dynamo would wrap it in one of its own."""
    try:
        return compile_graph(*args)
    except Error as error:
        return functools.partial(_raise, error)


def _raise(error: Error, *args: Any) -> None:
    raise error


def refusing_double_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a compiled graph so that a double backward raises an error that names the fix."""

    def call(*args: object) -> object:
        outputs = run(*args)
        for node in compiled_nodes(outputs):
            node.register_hook(_guard)
        return outputs

    return call


def _guard(gradients: Sequence[Tensor | None], _: object) -> None:
    """`create_graph=True` alone is legal, so the error waits until the graph that it made is run."""
    if torch.is_grad_enabled():
        for node in {gradient.grad_fn for gradient in gradients if gradient is not None}:
            if node is not None and node.name().startswith("CompiledFunctionBackward"):
                node.register_prehook(_refuse)


def _refuse(_: object) -> None:
    raise Error(
        "This is a double backward, as a gradient penalty needs, and torch.compile cannot differentiate a "
        "compiled backward. Leave this model uncompiled, and use fxstruct.limit or fxstruct.mark on it."
    )
