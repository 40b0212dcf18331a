"""A whole loop as one operator, so that a compiler's work does not grow with the number of tiles."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fxstruct._compat import torch_modes
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.sweep import buffer_for, sweep_forward, sweep_gradients
from fxstruct._tiling.traced import TracedTile

Phase = tuple[str, bool]  # a loop's key, and whether it finds gradients

TILES: dict[Phase, TracedTile] = {}  # graphs name their loops by key, so these last as long as the process

_library = torch.library.Library("fxstruct", "FRAGMENT")
_library.define(
    "tiled(str key, bool gradients, int tiles, bool fuses, Tensor[] inputs, Tensor[] cotangents, "
    "SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.flexible_layout,),
)


def prepare(loop: Loop, hints: Mapping[sympy.Symbol, int]) -> None:
    """Trace what `loop` will need. That takes autograd, so it cannot wait until the operator runs."""
    needed = {False: not loop.has_early_gradients, True: any(spec.requires_grad for spec in loop.outputs)}
    for gradients, is_needed in needed.items():
        if is_needed and (loop.key, gradients) not in TILES:
            TILES[loop.key, gradients] = TracedTile(loop, gradients, hints)


def run_traced(
    tile: TracedTile,
    loop: Loop,
    gradients: bool,
    tiles: int,
    fuses: bool,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    sizes: Sizes,
) -> list[Tensor]:
    """Run one phase of `loop`, with `tile` in place of its body."""
    # torch makes a graph's first call under a dispatch mode. With other keys later, the tile would recompile.
    with torch.no_grad(), torch_modes.below_autograd():
        if gradients:
            kernel = functools.partial(tile.gradients, fuses)
            return sweep_gradients(loop, tiles, inputs, cotangents, sizes, kernel)
        return sweep_forward(loop, tiles, inputs, sizes, functools.partial(tile.outputs, fuses))


def _run(
    key: str,
    gradients: bool,
    tiles: int,
    fuses: bool,
    inputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    sizes: Sequence[int],
) -> list[Tensor]:
    tile = TILES[key, gradients]
    known = dict(zip(tile.loop.symbols, sizes, strict=True))
    return run_traced(tile, tile.loop, gradients, tiles, fuses, inputs, cotangents, known)


def _results(key: str, gradients: bool, *others: Any) -> list[Tensor]:
    """The fake kernel: tensors like those that `_run` returns."""
    loop = TILES[key, gradients].loop
    specs = [*(loop.outputs if loop.has_early_gradients or not gradients else ())]
    specs += (spec for spec in loop.inputs if gradients and spec.requires_grad)
    sizes = dict(zip(loop.symbols, others[-1], strict=True))
    return [buffer_for(spec, sizes) for spec in specs]


_library.impl("tiled", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxstruct::tiled", _results, lib=_library)
TILED = torch.ops.fxstruct.tiled.default


@dataclasses.dataclass(frozen=True)
class OperatorLauncher:
    tiles: Mapping[str, int]  # by a loop's key
    fuses: bool  # Inductor compiles the tile

    def forward(self, loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        known = [sizes[symbol] for symbol in loop.symbols]
        return list(TILED(loop.key, False, self.tiles[loop.key], self.fuses, inputs, (), known))

    def gradients(
        self, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        known = [sizes[symbol] for symbol in loop.symbols]
        return list(TILED(loop.key, True, self.tiles[loop.key], self.fuses, inputs, cotangents, known))
