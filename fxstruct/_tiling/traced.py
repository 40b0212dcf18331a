"""A loop's tile as a graph with its backward written out, for a compiler to run and a planner to weigh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fxstruct._compat import torch_dynamo, torch_fakes, torch_modes
from fxstruct._sizes import expression
from fxstruct._tiling.gradients import TileGradients, tile_gradients
from fxstruct._tiling.loop import Loop, TensorSpec
from fxstruct._tiling.splits import ROWS, Sizes

aten = torch.ops.aten

_EXAMPLE_ROWS = 37  # unlike any width


class TracedTile:
    """One phase of a tile, for any number of rows: its outputs, or its gradients."""

    def __init__(self, loop: Loop, gradients: bool, hints: Mapping[sympy.Symbol, int]) -> None:
        self.loop, self._symbols = loop, [ROWS, *loop.symbols]
        fake_mode = torch_fakes.symbolic_fake_mode()
        examples = {**hints, ROWS: _EXAMPLE_ROWS}
        sizes = {s: torch_fakes.new_size(fake_mode.shape_env, s.name, examples[s]) for s in self._symbols}
        self.renaming = {expression(size): symbol for symbol, size in sizes.items()}  # to the loop's symbols
        self.hints = {expression(size): examples[symbol] for symbol, size in sizes.items()}
        specs = [*loop.inputs, *(spec for spec in loop.outputs if gradients and spec.requires_grad)]
        self._varying_dims = [
            [dim for dim, size in enumerate(spec.tile_shape) if getattr(size, "free_symbols", None)]
            for spec in specs
        ]
        with torch_fakes.running_on_fakes(fake_mode), torch_modes.no_autocast(), torch.no_grad():
            tiles = [_example(spec, sizes) for spec in specs]
            phase = self._gradients if gradients else self._outputs
            traced = make_fx(lambda known, tensors: phase(known, tensors))(list(sizes.values()), tiles)
        self.module = _flat_module(traced)

    def _outputs(self, sizes: Sequence[int], tiles: Sequence[Tensor]) -> list[Tensor]:
        return self.loop.body.run(tiles, dict(zip(self._symbols, sizes, strict=True)))

    def _gradients(self, sizes: Sequence[int], tensors: Sequence[Tensor]) -> list[Tensor | None]:
        count, known = len(self.loop.inputs), dict(zip(self._symbols, sizes, strict=True))
        found = tile_gradients(self.loop, tensors[:count], tensors[count:], known)
        return [*found.outputs, *found.direct, *(tensor for pair in found.factors for tensor in pair)]

    @functools.cached_property
    def _fused(self) -> Callable[..., Any]:
        self.module.recompile()  # Dynamo skips code that was generated while it was compiling
        # Padding a product would copy its weight, which no plan counts.
        return torch.compile(self.module, options={"emulate_precision_casts": True, "shape_padding": False})

    def outputs(self, fuses: bool, tiles: Sequence[Tensor], sizes: Sizes) -> Sequence[Any]:
        known = [sizes[symbol] for symbol in self._symbols]
        tiles = [tile.detach() for tile in tiles]  # or a compiler would guard on what they are views of
        run = self.module.forward
        # One compilation serves the short last tile and every later size, but Dynamo sets one row apart.
        if fuses and sizes[ROWS] > 1:
            run, known = self._fused, list(map(torch_dynamo.DynamicInt, known))
            for tile, dims in zip(tiles, self._varying_dims, strict=True):
                torch_dynamo.maybe_mark_dynamic(tile, dims)
        results: Sequence[Any] = run(*known, *tiles)
        return results

    def gradients(
        self, fuses: bool, tiles: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> TileGradients:
        flat = list(self.outputs(fuses, [*tiles, *cotangents], sizes))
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
