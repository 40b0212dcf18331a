"""Running a loop's tiles one after another, and putting their results together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fxstruct._compat import torch_sizes
from fxstruct._tiling.decompositions import summing_dtype
from fxstruct._tiling.gradients import TileGradients, factored_uses, tile_gradients
from fxstruct._tiling.loop import Loop, Port
from fxstruct._tiling.picks import with_picks
from fxstruct._tiling.splits import ROWS, Sizes

ForwardKernel = Callable[[Sequence[Tensor], Sizes], Sequence[Tensor]]
GradientKernel = Callable[[Sequence[Tensor], Sequence[Tensor], Sizes], TileGradients]


def buffer_for(port: Port, sizes: Sizes) -> Tensor:
    """Zeros, in which tiles put an output or an input's gradient. Sums are kept in at least 32 bits."""
    shape = [torch_sizes.evaluate(size, sizes) for size in port.shape]
    dtype = port.dtype if port.split else summing_dtype(port.dtype)
    return torch.empty_permuted(shape, port.layout, dtype=dtype, device=port.device).zero_()


class _Tile:
    def __init__(self, start: int, rows: int, sizes: Sizes) -> None:
        self._range = (start, rows, sizes)
        self.sizes = {**sizes, ROWS: rows}

    def cut(self, ports: Sequence[Port], tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(ports, tensors, strict=True)
        return [port.split.cut(tensor, *self._range) if port.split else tensor for port, tensor in pairs]

    def add(self, port: Port, total: Tensor, share: Tensor) -> None:
        window = port.split.window(total, *self._range) if port.split else total
        window.add_(share.reshape(window.shape))


def _tiles(loop: Loop, count: int, sizes: Sizes) -> Iterator[_Tile]:
    length = torch_sizes.evaluate(loop.length, sizes)
    rows = max(1, -(-length // count))
    return (_Tile(start, min(rows, length - start), sizes) for start in range(0, length, rows))


def sweep_forward(
    loop: Loop, count: int, inputs: Sequence[Tensor], sizes: Sizes, kernel: ForwardKernel | None = None
) -> list[Tensor]:
    """The loop's outputs, from `count` tiles."""
    kernel = kernel or loop.body.run
    totals = [buffer_for(port, sizes) for port in loop.outputs]
    for tile in _tiles(loop, count, sizes):
        _add_outputs(loop, tile, totals, kernel(tile.cut(loop.inputs, inputs), tile.sizes))
    return totals


def _add_outputs(loop: Loop, tile: _Tile, totals: Sequence[Tensor], shares: Sequence[Tensor]) -> None:
    for port, total, share in zip(loop.outputs, totals, shares, strict=False):
        tile.add(port, total, share)


def sweep_gradients(
    loop: Loop,
    count: int,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    sizes: Sizes,
    kernel: GradientKernel | None = None,
) -> list[Tensor]:
    """The outputs if the loop has early gradients, and then the gradient of each input that needs one."""
    kernel = kernel or functools.partial(
        tile_gradients, dataclasses.replace(loop, body=with_picks(loop.body))
    )
    uses = factored_uses(loop)
    differentiable = [port for port in loop.outputs if port.requires_grad]
    outputs = [buffer_for(port, sizes) for port in loop.outputs if loop.has_early_gradients]
    totals = {index: buffer_for(port, sizes) for index, port in enumerate(loop.inputs) if port.requires_grad}

    def add(tile: _Tile, found: TileGradients) -> None:
        _add_outputs(loop, tile, outputs, found.outputs)
        for index, gradient in enumerate(found.direct):
            if gradient is not None:
                tile.add(loop.inputs[index], totals[index], gradient)
        for use, (gradient, other) in zip(uses, found.factors, strict=True):
            if gradient is not None:
                use.add(totals[use.input], gradient, other)

    for tile in _tiles(loop, count, sizes):
        add(tile, kernel(tile.cut(loop.inputs, inputs), tile.cut(differentiable, cotangents), tile.sizes))
    return [*outputs, *totals.values()]


def run_whole(loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
    """The loop as one tile, which autograd can differentiate any number of times."""
    tile = _Tile(0, torch_sizes.evaluate(loop.length, sizes), sizes)
    return loop.body.run(tile.cut(loop.inputs, inputs), tile.sizes)
