"""Compiling one block of a limited model, so that the model's own plan decides what the block stores.

Forward runs as library calls and fused groups under the limit's recording. Backward is compiled whole, and
recomputes element-wise results itself. So one compile serves every partition that a plan may choose.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxstruct._compat import (
    patches,
    torch_aot,
    torch_autograd,
    torch_checkpoint,
    torch_donation,
    torch_dynamo,
    torch_inductor,
)
from fxstruct._compile.cache import source_digest
from fxstruct._compile.double_backward import refusing_double_backward
from fxstruct._compile.fused_groups import with_fused_groups
from fxstruct._compile.lowering import Run

_AUTOGRAD_SETTINGS = {
    # Save the fewest bytes that need no library call to be repeated.
    "ban_recompute_materialized_backward": False,
    "ban_recompute_used_far_apart": False,
    "ban_recompute_long_fusible_chains": False,
    "donated_buffer": False,  # a saved tensor may be read again, by a replay or a second backward
    "check_custom_op_aliasing": False,
    "bundled_autograd_cache": True,  # the other kind holds a forward only as one piece of Inductor's code
    "force_non_lazy_backward_lowering": True,  # while these settings hold
}


def compile_block(module: fx.GraphModule, inputs: Sequence[object], **_: object) -> Run:
    """The Dynamo backend of `limit(compile=True)`. Pickles name this function."""
    config: Any = torch.compiler.config
    tag = config.cache_key_tag + source_digest()  # apart from Inductor's own forwards
    with torch_aot.functorch_config.patch(_AUTOGRAD_SETTINGS), config.patch(cache_key_tag=tag):
        run = torch_inductor.compile_fx(
            module, inputs, inner_compile=_compile_graph, config_patches={"emulate_precision_casts": True}
        )
    run = torch_dynamo.with_random_values_as_traced(module, inputs, run)
    run = torch_aot.without_alias_checks(refusing_double_backward(run))

    def call(*args: object) -> object:
        with patches.intercepting_functions(None):  # the recording follows its operators one by one
            return run(*args)

    return call


def uncompiled_block(module: fx.GraphModule) -> Run:
    """The block for `compiler="eager"`. Two of Dynamo's operators are only right under a compiler."""
    for body in (inner for inner in module.modules() if isinstance(inner, fx.GraphModule)):
        for node in body.graph.nodes:
            if node.target is torch_checkpoint.checkpoint_op:  # its second run would draw other numbers
                node.target, node.kwargs = operator.call, {}
            elif node.target is torch_autograd.traced_function:
                node.target = torch_autograd.apply_traced
        body.recompile()
    return functools.partial(torch_dynamo.run_uncompiled, module)


def _compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    torch_donation.donate_nothing()
    if options.get("is_backward") or options.get("is_inference"):
        return torch_inductor.compile_fx_inner(module, inputs, **options)
    return with_fused_groups(module, torch_inductor.compile_keeping_strides)
