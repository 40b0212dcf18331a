"""One tile's gradients, in pieces that add straight into one buffer for each input.

Autograd would give every tile a gradient of the weight's full size. For a product or a lookup, the
tile hands back the factors instead.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._tiling.loop import Loop
from fxstruct._tiling.program import Input, Instruction
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.terms import Arguments, flat

aten = torch.ops.aten

Adder = Callable[[Tensor, Tensor, Tensor], object]  # the buffer, a step's gradient, and its other operand


class Factored(NamedTuple):
    """A use of a whole input whose gradient is never formed for one tile alone."""

    input: int
    step: Instruction
    name: str  # of the input among the step's arguments
    other: str
    add: Adder


class TileGradients(NamedTuple):
    outputs: list[Tensor]  # empty unless the loop has early gradients
    direct: list[Tensor | None]  # for each input
    factors: list[tuple[Tensor | None, Tensor]]  # for each factored use


def has_mixed_product(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether cuBLAS can add a product of 16-bit matrices straight into a float32 one."""
    if device.type != "cuda" or torch.version.hip:
        return False
    if dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not total.is_contiguous():  # the gradient of a transposed weight
        total, left, right = total.t(), right.t(), left.t()
    if left.dtype == total.dtype or total.is_cpu:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
    elif has_mixed_product(left.dtype, left.device):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # a float32 product would not use the tensor cores
        total.add_(left @ right)


def _add_to_left(total: Tensor, gradient: Tensor, right: Tensor) -> None:
    _add_product(total, gradient, right.mH)


def _add_to_right(total: Tensor, gradient: Tensor, left: Tensor) -> None:
    _add_product(total, left.mH, gradient)


def _add_rows(dim: int, total: Tensor, gradient: Tensor, index: Tensor) -> None:
    aten.index_put_(total, [*[None] * (dim % total.dim()), index], gradient.to(total.dtype), accumulate=True)


def _uses(step: Instruction) -> Iterator[tuple[str, str, Adder]]:
    arguments = step.arguments
    if step.op is aten.mm.default or (step.op is aten.addmm.default and arguments.get("alpha", 1) == 1):
        left = "mat1" if "mat1" in arguments else "self"
        yield from ((left, "mat2", _add_to_left), ("mat2", left, _add_to_right))
    elif step.op is aten.index_select.default:
        yield "self", "index", functools.partial(_add_rows, arguments["dim"])
    elif step.op is aten.embedding.default and arguments.get("padding_idx", -1) < 0:
        yield "weight", "indices", functools.partial(_add_rows, 0)
    elif step.op is aten.index.Tensor and not any(arguments["indices"][:-1]) and arguments["indices"][-1]:
        yield "self", "indices", functools.partial(_add_rows, len(arguments["indices"]) - 1)


def factored_uses(loop: Loop) -> list[Factored]:
    return [
        Factored(value.index, step, name, other, add)
        for step in loop.body.steps
        for name, other, add in _uses(step)
        if isinstance(value := step.arguments[name], Input)
        if (spec := loop.inputs[value.index]).requires_grad and spec.split is None
    ]


def tile_gradients(
    loop: Loop, tiles: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
) -> TileGradients:
    """Forward and backward of one tile. `cotangents` has an entry for each output that needs a gradient."""
    leaves = [t.detach().requires_grad_(s.requires_grad) for t, s in zip(tiles, loop.inputs, strict=True)]
    uses = factored_uses(loop)
    edges, others = list[Any](), list[Tensor]()

    def call(step: Instruction, arguments: Arguments) -> Any:
        own = [use for use in uses if use.step is step]
        result = step.op(**arguments | {use.name: arguments[use.name].detach() for use in own})
        for use in own:
            # An edge, because the result itself would stay alive.
            edges.append(torch.autograd.graph.get_gradient_edge(result.requires_grad_()))
            others.append([*flat({use.other: arguments[use.other]})][-1].detach())
        return result

    # A region around the loop must not see what a tile saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        outputs = loop.body.run(leaves, sizes, call)
    expected = (output for output, spec in zip(outputs, loop.outputs, strict=True) if spec.requires_grad)
    roots = [pair for pair in zip(expected, cotangents, strict=True) if pair[0].requires_grad]
    wanted = [leaf for leaf in leaves if leaf.requires_grad] + edges
    # A device's own thread may free this tile's gradients only after the next tile has begun.
    with torch.autograd.set_multithreading_enabled(False):
        found: Iterator[Tensor | None] = iter(
            torch.autograd.grad([r for r, _ in roots], wanted, [c for _, c in roots], allow_unused=True)
            if roots
            else [None] * len(wanted)
        )
    return TileGradients(
        outputs=[output.detach() for output in outputs] if loop.has_early_gradients else [],
        direct=[next(found) if leaf.requires_grad else None for leaf in leaves],
        factors=list(zip(found, others, strict=True)),
    )
