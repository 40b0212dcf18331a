"""Inductor's entry points, lowering and scheduler, and the guard around each patch of them."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fxstruct._compat import torch_dynamo, torch_fakes
from fxstruct._compat.lookup import TESTED_RELEASES, on_first_use
from fxstruct._errors import Error, warn_once

__getattr__ = on_first_use(
    __name__,
    'compiler="inductor"',
    compile_fx="torch._inductor.compile_fx:compile_fx",
    compile_fx_inner="torch._inductor.compile_fx:compile_fx_inner",
    inductor_config="torch._inductor.config:",
    inductor_mode_options="torch._inductor:list_mode_options",
    inductor_ir="torch._inductor.ir:",
    inductor_state="torch._inductor.virtualized:V",
    inductor_lowering="torch._inductor.lowering:",
    GraphLowering="torch._inductor.graph:GraphLowering",
    InductorChoices="torch._inductor.choices:InductorChoices",
)
_this = sys.modules[__name__]
_failed_patches: set[Hashable] = set()


@contextlib.contextmanager
def optional(purpose: str) -> Iterator[None]:
    """Around a patch that changes no result. If torch has changed under it, warn once and go on without."""
    try:
        yield
    except (AttributeError, TypeError, Error) as error:
        warn_once(
            _failed_patches,
            purpose,
            f"torch {torch.__version__} does not let the backend {purpose} ({error}), so a step may take "
            f"more memory than its plan says. The tested releases are {TESTED_RELEASES}.",
        )


def as_lowering(function: Any, example: Callable[..., Tensor] | None = None) -> Any:
    """Declare that Inductor calls `function` on an IR value. `example` describes a result that differs."""
    function._inductor_lowering_function = True
    function._inductor_lowering_output_metadata_fn = example
    function._inductor_lowering_output_metadata_is_input = None if example else 0
    return function


def prefers_channels_last(graph: fx.Graph) -> bool:
    """Whether Inductor will convert the operands of every convolution in this graph."""
    return bool(_this.GraphLowering.decide_layout_opt(graph.owning_module, is_inference=False))


def is_ordering_only(dependency: Any) -> bool:
    return type(dependency).__name__ == "WeakDep" and getattr(dependency, "is_fake", False)


def keep_waiting_for_writes(node: Any) -> None:
    """Keep a kernel behind the in-place writes that it reads, when fusion changes its loops.

    The scheduler then reads its dependencies anew, under the names that they had before the writes
    (before torch 2.14), and may move the kernel ahead of them.
    """
    if not (node.mutation_renames and hasattr(node, "_compute_attrs")):
        return
    read_anew = node._compute_attrs

    def read_and_rename(*args: Any, **kwargs: Any) -> None:
        read_anew(*args, **kwargs)
        node.set_read_writes(node.read_writes.rename(node.mutation_renames))

    node._compute_attrs = read_and_rename


def report_output_strides(lowering: Any) -> None:
    """Tell AOTAutograd the layouts that a forward gives its saved tensors, as a full compile would."""
    reported = torch_dynamo.TracingContext.get().output_strides
    hints = torch_fakes.size_hints(lowering._shape_env)
    for output in lowering.graph_outputs if reported is not None else ():
        strides = output.get_stride() if is_tensor(output) else None
        reported.append(None if strides is None else tuple(int(sympy.S(s).xreplace(hints)) for s in strides))


def compile_keeping_strides(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
    """Compile a part of a graph that is being compiled. Its results have the strides that were traced."""
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.all_input_nodes)))
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with torch_dynamo.TracingContext.report_output_strides():  # not to be taken for the whole graph's
        compiled: Callable[[list[Any]], Any] = _this.compile_fx_inner(module, inputs, is_inference=True)
    return compiled


def is_tensor(value: Any) -> bool:
    """Whether a value of Inductor's IR is a tensor."""
    return isinstance(value, _this.inductor_ir.IRNode) and bool(value.has_tensor_output())


def scheduler_hooks(before_fusion: Any, after_fusion: Any) -> dict[str, Any]:
    return {"_pre_fusion_custom_pass": before_fusion, "_post_fusion_custom_pass": after_fusion}
