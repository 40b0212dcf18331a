"""Naming the way out when a compiled backward is differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat.torch_engine import compiled_node
from fxstruct._errors import Error


def refusing_double_backward(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a compiled graph so that a double backward raises an error that names the fix."""

    def call(*args: object) -> object:
        outputs = run(*args)
        if (node := compiled_node(outputs)) is not None:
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
