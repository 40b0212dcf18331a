"""Running the wide chains of a graph in tiles."""

from collections.abc import Sequence

from torch import Tensor, fx

from fxstruct._budget import parse_bytes
from fxstruct._compat import torch_fakes, torch_pytree
from fxstruct._errors import OptionError, TraceError
from fxstruct._tiling.chains import ChainFinder
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.reading import read
from fxstruct._tiling.rewriting import rewrite

# Bytes. Tiles of a smaller value cost more in launches than they save.
_SMALLEST_TILED_BYTES = 512 * 2**10


def tile(
    graph: fx.GraphModule,
    args: Sequence[object] | None = None,
    *,
    tiles: int = 8,
    wider_than: int | str = _SMALLEST_TILED_BYTES,
) -> fx.GraphModule:
    """Run each chain that widens and narrows again in `tiles` tiles, so that its wide values are never whole.

        graph = fxstruct.passes.tile(torch.fx.symbolic_trace(model), (x,), tiles=16)

    Args:
        graph: Any FX graph.
        args: Example arguments. A graph from `torch.export` or Dynamo has its own.
        tiles: How many tiles each chain runs in.
        wider_than: Only chains with a value of at least this many bytes are tiled.

    Returns:
        `graph`, changed in place. It takes other sizes of any dimension that the graph leaves free, and
        keeps the example's dtypes and autocast.
    """
    if not isinstance(graph, fx.GraphModule):
        raise OptionError(f"tile takes a GraphModule, not a {type(graph).__name__}. Trace the model first.")
    if not isinstance(tiles, int) or isinstance(tiles, bool) or tiles < 1:
        raise OptionError(f"tiles={tiles!r} is not a number of tiles. Give a positive int.")
    smallest_bytes = parse_bytes(wider_than)
    fakes, fake_mode = _recorded_fakes(graph) if args is None else _fakes_of(graph, args)
    try:
        read(graph, fakes, fake_mode)  # the first run finds out which sizes are equal
        reading = read(graph, fakes, fake_mode)
    except torch_fakes.data_dependent_errors() as error:
        raise TraceError(
            f"tile runs the graph on fake tensors, and it reads a tensor's data in Python ({error}). "
            "Tile the part of the model that does not."
        ) from error
    rewrite(reading, ChainFinder(reading, smallest_bytes).find(), EagerLauncher(tiles))
    return graph


def _fakes_of(graph: fx.GraphModule, args: Sequence[object]) -> tuple[list[object], object]:
    if not isinstance(args, (tuple, list)):
        raise OptionError(f"args must be a tuple of example arguments, not a {type(args).__name__}.")
    fake_mode = torch_fakes.symbolic_fake_mode()
    flat = graph.graph.process_inputs(*args)
    return list(torch_pytree.tree_map_only(Tensor, fake_mode.from_tensor, flat)), fake_mode


def _recorded_fakes(graph: fx.GraphModule) -> tuple[list[object], object]:
    metas = [node.meta for node in graph.graph.find_nodes(op="placeholder")]
    fakes = [meta.get("example_value", meta.get("val")) for meta in metas]
    modes = [fake.fake_mode for fake in fakes if isinstance(fake, torch_fakes.FakeTensor)]
    if not modes:
        raise OptionError("This graph does not record its inputs. Pass examples: tile(graph, (x,)).")
    return fakes, modes[0]
