"""Tiles that Inductor compiles, for loops that run in eager mode."""

import dataclasses
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_modes
from fxstruct._config import LIVE_FUSED_TILES
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.log_softmax import fuse_log_softmax_gather
from fxstruct._tiling.loop import Loop, TensorSpec
from fxstruct._tiling.operator import TILES, run_traced
from fxstruct._tiling.program import Instruction, Program
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.traced import TracedTile

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class CompilingLauncher(EagerLauncher):
    """Runs tiles that are compiled once, for every length and number of rows."""

    live_tiles = LIVE_FUSED_TILES

    def forward(self, loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        if _splits_a_weight(loop, inputs):
            return super().forward(loop, inputs, sizes)
        return self._run(loop, False, inputs, (), sizes)

    def gradients(
        self, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        if _splits_a_weight(loop, inputs):
            return super().gradients(loop, inputs, cotangents, sizes)
        return self._run(loop, True, inputs, cotangents, sizes)

    def _run(
        self,
        loop: Loop,
        gradients: bool,
        inputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        sizes: Sizes,
    ) -> list[Tensor]:
        general, lifted = _for_any_length(loop)
        known = {**sizes, **lifted}
        tile = _traced(general, gradients, known)
        with torch_modes.no_modes():  # Dynamo would compile the tile again for each stack of modes
            return run_traced(tile, loop, gradients, self.count(loop, sizes), True, inputs, cotangents, known)


def _splits_a_weight(loop: Loop, inputs: Sequence[Tensor]) -> bool:
    """Such a tile holds the whole batch, so it would be compiled again for every length."""
    pairs = zip(loop.inputs, inputs, strict=True)
    return any(spec.split and torch_engine.is_weight(tensor) for spec, tensor in pairs)


def _traced(loop: Loop, gradients: bool, hints: Sizes) -> TracedTile:
    if (loop.key, gradients) not in TILES:
        fused = dataclasses.replace(loop, body=fuse_log_softmax_gather(loop.body, is_compiled=True))
        TILES[loop.key, gradients] = TracedTile(fused, gradients, hints)
    return TILES[loop.key, gradients]


def _for_any_length(loop: Loop) -> tuple[Loop, Sizes]:
    """Return a loop with the same tile and one key at any length, and the values of its new symbols.

    The length also shows in the count that a mean divides by.
    """
    lifted: dict[sympy.Symbol, int] = {}

    def without_count(step: Instruction) -> Instruction:
        count = step.arguments.get("other")
        if step.op is not aten.div.Tensor or type(count) is not int or count < 2:
            return step
        symbol = sympy.Symbol(f"count{len(lifted)}", integer=True, positive=True)
        lifted[symbol] = count
        return Instruction(step.op, step.arguments | {"other": symbol})

    def without_length(spec: TensorSpec) -> TensorSpec:
        if spec.split is None:
            return spec
        shape = tuple(0 if dim == spec.split.dim else size for dim, size in enumerate(spec.shape))
        return dataclasses.replace(spec, shape=shape, split=dataclasses.replace(spec.split, offset=0))

    body = Program(tuple(map(without_count, loop.body.steps)), loop.body.outputs)
    inputs, outputs = (tuple(map(without_length, specs)) for specs in (loop.inputs, loop.outputs))
    general = dataclasses.replace(loop, body=body, inputs=inputs, outputs=outputs, length=0, widest_bytes=0)
    return general, lifted
