"""Running a loop's tiles one after another, and putting their results together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes
from fxstruct._tiling.decompositions import summing_dtype
from fxstruct._tiling.gradients import TileGradients, factored_uses, tile_gradients
from fxstruct._tiling.log_softmax import fuse_log_softmax_gather
from fxstruct._tiling.loop import Loop, TensorSpec
from fxstruct._tiling.splits import ROWS, Sizes

ForwardKernel = Callable[[Sequence[Tensor], Sizes], Sequence[Tensor]]
GradientKernel = Callable[[Sequence[Tensor], Sequence[Tensor], Sizes], TileGradients]


def buffer_for(spec: TensorSpec, sizes: Sizes) -> Tensor:
    """Zeros, in which tiles put an output or an input's gradient. Sums are kept in at least 32 bits."""
    shape = [torch_fakes.evaluate(size, sizes) for size in spec.shape]
    dtype = spec.dtype if spec.split else summing_dtype(spec.dtype)
    return torch.empty_permuted(shape, spec.layout, dtype=dtype, device=spec.device).zero_()


class _Tile:
    def __init__(self, start: int, rows: int, sizes: Sizes) -> None:
        self._range = (start, rows, sizes)
        self.sizes = {**sizes, ROWS: rows}

    def slices(self, specs: Sequence[TensorSpec], tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(specs, tensors, strict=True)
        return [spec.split.tile_of(tensor, *self._range) if spec.split else tensor for spec, tensor in pairs]

    def add(self, specs: Sequence[TensorSpec], totals: Sequence[Any], parts: Sequence[Tensor | None]) -> None:
        for spec, total, part in zip(specs, totals, parts, strict=False):
            if part is not None:
                window = spec.split.window(total, *self._range) if spec.split else total
                window.add_(part.reshape(window.shape))


def _tiles(loop: Loop, count: int, sizes: Sizes) -> Iterator[_Tile]:
    length = torch_fakes.evaluate(loop.length, sizes)
    rows = max(1, -(-length // count))
    return (_Tile(start, min(rows, length - start), sizes) for start in range(0, length, rows))


def sweep_forward(
    loop: Loop, count: int, inputs: Sequence[Tensor], sizes: Sizes, kernel: ForwardKernel | None = None
) -> list[Tensor]:
    """The loop's outputs, from `count` tiles."""
    kernel = kernel or loop.body.run
    totals = [buffer_for(spec, sizes) for spec in loop.outputs]
    for tile in _tiles(loop, count, sizes):
        tile.add(loop.outputs, totals, kernel(tile.slices(loop.inputs, inputs), tile.sizes))
    return totals


def sweep_gradients(
    loop: Loop,
    count: int,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    sizes: Sizes,
    kernel: GradientKernel | None = None,
) -> list[Any]:
    """The outputs if the loop has early gradients, and then the gradient, or None, of each input."""
    if kernel is None:
        fused = dataclasses.replace(loop, body=fuse_log_softmax_gather(loop.body))
        kernel = functools.partial(tile_gradients, fused)
    uses = factored_uses(loop)
    differentiable = [spec for spec in loop.outputs if spec.requires_grad]
    outputs = [buffer_for(spec, sizes) for spec in loop.outputs if loop.has_early_gradients]
    totals: list[Any] = [buffer_for(spec, sizes) if spec.requires_grad else None for spec in loop.inputs]
    reached = set() if torch_fakes.evaluate(loop.length, sizes) else set(range(len(totals)))

    def run(tile: _Tile) -> None:  # a function, so that one tile's results are freed before the next runs
        found = kernel(tile.slices(loop.inputs, inputs), tile.slices(differentiable, cotangents), tile.sizes)
        tile.add(loop.outputs, outputs, found.outputs)
        tile.add(loop.inputs, totals, found.direct)
        reached.update(index for index, gradient in enumerate(found.direct) if gradient is not None)
        for use, (gradient, other) in zip(uses, found.factors, strict=True):
            if gradient is not None:
                use.add(totals[use.input], gradient, other)
                reached.add(use.input)

    for tile in _tiles(loop, count, sizes):
        run(tile)
    return outputs + [total if i in reached else None for i, total in enumerate(totals) if total is not None]


def run_whole(loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
    """The loop as one tile, which autograd can differentiate any number of times."""
    tile = _Tile(0, torch_fakes.evaluate(loop.length, sizes), sizes)
    return loop.body.run(tile.slices(loop.inputs, inputs), tile.sizes)
