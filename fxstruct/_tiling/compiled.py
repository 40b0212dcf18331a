"""Tiles that Inductor compiles, each traced once with its backward written out."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxstruct._compat import torch_dynamo, torch_fakes, torch_inductor, torch_modes
from fxstruct._compat.torch_tensors import is_parameter
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.gradients import TileGradients, tile_gradients
from fxstruct._tiling.log_softmax import fuse_log_softmax_gather
from fxstruct._tiling.loop import Loop, TensorSpec
from fxstruct._tiling.program import Instruction, Program
from fxstruct._tiling.splits import ROWS, Sizes
from fxstruct._tiling.sweep import sweep_forward, sweep_gradients

aten = torch.ops.aten

_EXAMPLE_ROWS = 37  # unlike any width
_tiles: dict[tuple[str, bool, str | None], "TracedTile"] = {}  # by loop, whether for gradients, and mode


class TracedTile:
    """One phase of a tile, for any number of rows: its outputs, or its gradients."""

    def __init__(self, loop: Loop, gradients: bool, hints: Sizes, mode: str | None) -> None:
        self.loop, self._symbols = loop, [ROWS, *loop.symbols]
        fake_mode = torch_fakes.symbolic_fake_mode()
        examples = {**hints, ROWS: _EXAMPLE_ROWS}
        sizes = {s: torch_fakes.new_size(fake_mode.shape_env, s.name, examples[s]) for s in self._symbols}
        specs = [*loop.inputs, *(spec for spec in loop.outputs if gradients and spec.requires_grad)]
        self._varying_dims = [
            [dim for dim, size in enumerate(spec.tile_shape) if getattr(size, "free_symbols", None)]
            for spec in specs
        ]
        with torch_fakes.running_on_fakes(fake_mode), torch_modes.no_autocast(), torch.no_grad():
            tiles = [_example(spec, sizes) for spec in specs]
            phase = self._gradients if gradients else self._outputs
            traced = make_fx(lambda known, tensors: phase(known, tensors))(list(sizes.values()), tiles)
        self._module = _flat_module(traced)
        # Padding a product would copy its weight, which no plan counts.
        options = torch_inductor.settings_for(mode) | {"shape_padding": False}
        self._fused = torch.compile(self._module, options=options)

    def _outputs(self, sizes: Sequence[int], tiles: Sequence[Tensor]) -> list[Tensor]:
        return self.loop.body.run(tiles, dict(zip(self._symbols, sizes, strict=True)))

    def _gradients(self, sizes: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor | None]:
        count, known = len(self.loop.inputs), dict(zip(self._symbols, sizes, strict=True))
        found = tile_gradients(self.loop, tensors[:count], tensors[count:], known)
        return [*found.outputs, *found.direct, *(tensor for pair in found.factors for tensor in pair)]

    def outputs(self, tiles: Sequence[Tensor], sizes: Sizes) -> Sequence[Any]:
        known = [sizes[symbol] for symbol in self._symbols]
        tiles = [tile.detach() for tile in tiles]  # or a compiler would guard on what they are views of
        run = self._module.forward
        # One compilation serves the short last tile and every later size, but Dynamo sets one row apart.
        if sizes[ROWS] > 1:
            run, known = self._fused, list(map(torch_dynamo.DynamicInt, known))
            for tile, dims in zip(tiles, self._varying_dims, strict=True):
                torch_dynamo.maybe_mark_dynamic(tile, dims)
        results: Sequence[Any] = run(*known, *tiles)
        return results

    def gradients(self, tiles: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes) -> TileGradients:
        flat = list(self.outputs([*tiles, *cotangents], sizes))
        first = len(self.loop.outputs) if self.loop.has_early_gradients else 0
        direct, factors = flat[first : first + len(tiles)], flat[first + len(tiles) :]
        return TileGradients(flat[:first], direct, list(zip(factors[::2], factors[1::2], strict=True)))


def _example(spec: TensorSpec, sizes: Mapping[sympy.Symbol, Any]) -> Tensor:
    shape = [torch_fakes.evaluate(size, sizes) for size in spec.tile_shape]
    return torch.empty_permuted(shape, spec.layout, dtype=spec.dtype, device=spec.device)


def _flat_module(traced: fx.GraphModule) -> fx.GraphModule:
    """It takes and returns plain sequences, and its tiles may be in other layouts than the examples."""
    graph = fx.Graph()
    graph.output(tuple(graph.graph_copy(traced.graph, {})))  # type: ignore[arg-type]
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    module = fx.GraphModule(traced, graph)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


@dataclasses.dataclass(frozen=True)
class CompilingLauncher(EagerLauncher):
    """Runs tiles that are compiled once, for every length and number of rows."""

    mode: str | None = None  # as for `torch.compile`
    live_tiles = 2  # a 16-bit head holds one, counted in its generated code

    def forward(self, loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        if _splits_a_weight(loop, inputs):
            return super().forward(loop, inputs, sizes)
        with self._traced(loop, sizes, gradients=False) as (tile, known):
            return sweep_forward(loop, self.count(loop, sizes), inputs, known, tile.outputs)

    def gradients(
        self, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        if _splits_a_weight(loop, inputs):
            return super().gradients(loop, inputs, cotangents, sizes)
        with self._traced(loop, sizes, gradients=True) as (tile, known):
            return sweep_gradients(loop, self.count(loop, sizes), inputs, cotangents, known, tile.gradients)

    @contextlib.contextmanager
    def _traced(self, loop: Loop, sizes: Sizes, gradients: bool) -> Iterator[tuple[TracedTile, Sizes]]:
        general, lifted = _for_any_length(loop)
        known = {**sizes, **lifted}
        if (key := (general.key, gradients, self.mode)) not in _tiles:
            fused = dataclasses.replace(general, body=fuse_log_softmax_gather(general.body, is_compiled=True))
            _tiles[key] = TracedTile(fused, gradients, known, self.mode)
        # Dynamo would compile the tile again for each stack of modes, and each set of dispatch keys.
        with torch_modes.no_modes(), torch.no_grad(), torch_modes.below_autograd():
            yield _tiles[key], known


def _splits_a_weight(loop: Loop, inputs: Sequence[Tensor]) -> bool:
    """Such a tile holds the whole batch, so it would be compiled again for every length."""
    pairs = zip(loop.inputs, inputs, strict=True)
    return any(spec.split and is_parameter(tensor) for spec, tensor in pairs)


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
