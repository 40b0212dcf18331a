"""What a loop over tiles takes in memory and time, for any number of tiles."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fxstruct._config import TILE_COUNTS
from fxstruct._ir import cost
from fxstruct._ir.nodes import Role, outputs_of, roles_of
from fxstruct._ir.scratch import scratch
from fxstruct._ir.step import OperatorCost, StepModel, StepOp
from fxstruct._planner.graph import TileOption
from fxstruct._sizes import Dims, Size, bytes_of, elements, evaluator
from fxstruct._tiling.decompositions import summing_dtype
from fxstruct._tiling.gradients import factored_uses, has_mixed_product
from fxstruct._tiling.operator import TILED, TILES, Phase
from fxstruct._tiling.splits import ROWS
from fxstruct._tiling.traced import TracedTile

_LARGE_TILE = 4096  # rows, at which the step where a tile peaks is looked for
_SHORT_PRODUCT = 32  # a product of this many rows runs at half the rate of a long one


class _TileCost(NamedTuple):
    """Of one tile, in terms of `ROWS`."""

    workspace: Size
    flops: Size
    half: bool
    arithmetic: Size
    moved: Size
    kernels: int


def workspace_of(node: fx.Node, channels_last: bool = False) -> Size:
    """The memory that any library call takes for itself."""
    own = loop_op(StepOp((), ()), node).workspace if node.target is TILED else 0
    return own + scratch(node, channels_last)


def loop_op(op: StepOp, node: fx.Node) -> StepOp:
    """`op`, with the cost of the loop that `node` runs."""
    key, gradients, tiles, fuses = (
        cost.argument(node, name) for name in ("key", "gradients", "tiles", "fuses")
    )
    return _in_tiles(op._replace(loop=(key, gradients)), tiles, fuses)


def retiled(model: StepModel, tiles: Mapping[str, int]) -> StepModel:
    """The same step with another number of tiles in each loop. Its schedules stay valid."""
    ops = [_in_tiles(op, tiles[op.loop[0]], model.fuses) if op.loop else op for op in model.ops]
    return dataclasses.replace(model, ops=ops)


def tile_scopes(model: StepModel, dims: Dims) -> dict[str, list[TileOption]]:
    """For each loop's key, the numbers of tiles that are worth trying, and what each would take."""
    evaluate, rates = evaluator(model.all_dims(dims)), cost.rates_for(model.device)
    sizes, scopes = model.graph(dims).sizes, {}
    for key, phase in {op.loop[0]: op.loop for op in model.ops if op.loop}.items():
        loop, own = (
            TILES[phase].loop,
            {i: op for i, op in enumerate(model.ops) if op.loop and op.loop[0] == key},
        )
        rows = evaluate(loop.length)
        ample = cost.ample_tile(model.device).tiles_in(rows, evaluate(loop.widest_bytes))
        fewest = max((count for count in TILE_COUNTS if count <= ample), default=0)
        scopes[key] = options = list[TileOption]()
        for count in (count for count in reversed(TILE_COUNTS) if fewest <= count <= max(2, rows)):
            ops = {index: _in_tiles(op, count, model.fuses) for index, op in own.items()}
            found = {i: (evaluate(op.workspace), op.seconds(rates, sizes, evaluate)) for i, op in ops.items()}
            options.append(TileOption(count, found))
    return scopes


def _in_tiles(op: StepOp, tiles: int, fuses: bool) -> StepOp:
    assert op.loop is not None
    tile, rows = _tile_cost(op.loop, fuses), _rows(op.loop, tiles)
    effort = OperatorCost(
        _at(tiles * tile.flops, rows + _SHORT_PRODUCT),
        tile.half,
        (_at(tiles * tile.arithmetic, rows),),
        (_at(tiles * tile.moved, rows),),
        tiles * tile.kernels,
    )
    return op._replace(cost=effort, workspace=_at(_tile_cost(op.loop, False).workspace, rows))


def _rows(phase: Phase, tiles: int) -> Size:
    length = TILES[phase].loop.length
    return -(-length // tiles) if isinstance(length, int) else (length + tiles - 1) / tiles


@functools.lru_cache(4096)
def _at(size: Size, rows: Size) -> Size:
    found = sympy.expand(sympy.sympify(size).xreplace({ROWS: rows}))
    return int(found) if found.is_number else found


@functools.cache
def _tile_cost(phase: Phase, fuses: bool) -> _TileCost:
    """Memory is counted as if nothing were fused, which bounds what Inductor makes of the tile."""
    tile = TILES[phase]
    loop, nodes = tile.loop, [node for node in tile.module.graph.nodes if node.op != "output"]
    roles = roles_of(nodes, fuses=False)
    roles |= {node: Role.VIEW for node in nodes if node.target is torch.ops.aten.reshape.default}
    kernels = [node for node in nodes if roles[node] is Role.LIBRARY]
    products = [node for node in kernels if cost.flops(node) != 0]
    moving = products if fuses else kernels
    moved = sum(_bytes(other) for node in moving for other in (node, *node.all_input_nodes)) * (1 + fuses)
    flops = sum(map(cost.flops, products))
    workspace = _peak(tile, roles)
    for port in loop.inputs:
        if port.split and port.split.outer != 1:  # such a tile is copied out
            workspace += math.prod(port.tile_shape) * port.dtype.itemsize
        if phase[1] and port.requires_grad and not port.split:
            moved += 2 * math.prod(port.shape) * summing_dtype(port.dtype).itemsize
    uses = factored_uses(loop) if phase[1] else []
    for use, gradient in zip(reversed(uses), outputs_of(tile.module)[-2::-2], strict=False):
        port = loop.inputs[use.input]
        if gradient is not None and use.other.startswith(("mat", "self")):
            shared = port.shape[use.name != "mat2"]
            flops += 2 * shared * elements(gradient.meta["val"])
        if gradient is not None and port.dtype.itemsize < 4:
            if port.device.type == "cpu":
                workspace += 2 * _bytes(gradient)  # it is added up in 32 bits
            elif not has_mixed_product(port.dtype, port.device):
                workspace += math.prod(port.shape) * port.dtype.itemsize
    half = any(cost.tensors_of(node)[0].element_size() < 4 for node in products)
    workspace, flops, arithmetic, moved = (
        sympy.sympify(size).xreplace(tile.renaming)
        for size in (workspace, flops, sum(map(cost.arithmetic, kernels)), moved)
    )
    return _TileCost(workspace, flops, half, arithmetic, moved, len(kernels) + 2 * len(loop.inputs))


def _bytes(node: fx.Node) -> Size:
    return sum(map(bytes_of, cost.tensors_of(node)))


def _peak(tile: TracedTile, roles: Mapping[fx.Node, Role]) -> Size:
    """The most that the tile's own results take at once."""
    nodes = list(tile.module.graph.nodes)
    owner: dict[fx.Node, fx.Node] = {}
    last_use: dict[fx.Node, int] = {}
    for step, node in enumerate(nodes):
        owner[node] = owner[node.all_input_nodes[0]] if roles.get(node) in (Role.VIEW, Role.PART) else node
        last_use.update({owner[source]: step for source in (node, *node.all_input_nodes)})
    kernels = [(step, node) for step, node in enumerate(nodes) if roles.get(node) is Role.LIBRARY]
    live: list[Any] = [
        scratch(current) + sum(_bytes(node) for born, node in kernels if born <= step <= last_use[node])
        for step, current in kernels
    ]
    rows = {symbol: _LARGE_TILE for symbol, own in tile.renaming.items() if own == ROWS}
    return max(live, key=evaluator({**tile.hints, **rows}), default=0)
