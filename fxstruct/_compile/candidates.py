"""The tiling candidates of one Dynamo graph: versions with more and more of it tiled."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from fxstruct._budget import Parsed, format_bytes
from fxstruct._compat import torch_fakes
from fxstruct._compile.graph import DynamoGraph
from fxstruct._config import (
    HIDDEN_WIDENING,
    MAX_TILING_CANDIDATES,
    OUTSIDE_TILE_DIVISOR,
    OUTSIDE_TILES,
    SMALLEST_TILED_BYTES,
)
from fxstruct._deferred.outputs import with_deferred_outputs
from fxstruct._errors import OptionError, logger
from fxstruct._ir.cost import ample_tile
from fxstruct._ir.origin import origin_of
from fxstruct._ir.step import StepModel
from fxstruct._sizes import Dims, evaluator
from fxstruct._tiling.chains import Chain, Survey, survey
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.module import loops_of
from fxstruct._tiling.operator import OperatorLauncher, prepare
from fxstruct._tiling.reading import GraphReading, read
from fxstruct._tiling.rewriting import as_module, rewrite


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The user's options. `budget` is the whole step's."""

    tile: bool = True
    defer: bool | None = None
    budget: Parsed | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.tile, bool):
            raise OptionError(
                f"tile={self.tile!r} must be True or False. The planner chooses how many tiles."
            )
        if self.defer is not None and not isinstance(self.defer, bool):
            raise OptionError(f"defer={self.defer!r} must be True, False or None.")
        if self.defer and not self.tile:
            raise OptionError("defer=True needs tiling, which tile=False forbids. Leave one of them out.")


class Build(NamedTuple):
    module: fx.GraphModule
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]]  # gives the compiled module the graph's outputs


@dataclasses.dataclass(frozen=True, eq=False)
class TilingCandidate:
    """A graph with some of its chains tiled. The number of tiles is still open."""

    reading: GraphReading
    chains: Sequence[Chain]

    @functools.cached_property
    def loops(self) -> dict[str, Loop]:
        """The distinct loops by key, widest first."""
        return {loop.key: loop for chain in self.chains for loop in _loops_of(chain)}

    @property
    def costs_nothing(self) -> bool:
        """Whether no tile is computed twice, so that it may beat a plan that only recomputes."""
        return all(map(_is_free, self.chains))

    def build(self, tiles: Mapping[str, int], fuses: bool, budget: Parsed | None) -> Build:
        rewritten = rewrite(self.reading, self.chains, OperatorLauncher(dict(tiles), fuses))
        tile_bytes = budget // OUTSIDE_TILE_DIVISOR if isinstance(budget, int) else None
        ample = ample_tile(next(iter(self.loops.values())).outputs[0].device) if self.loops else None
        outside = EagerLauncher(2 if tile_bytes else OUTSIDE_TILES, tile_bytes, ample)
        wrap = functools.partial(with_deferred_outputs, outputs=rewritten.deferred, launcher=outside)
        return Build(as_module(self.reading.owner, rewritten), wrap)

    def tiled_lines(self, tiles: Mapping[str, int], model: StepModel, dims: Dims) -> tuple[str, ...]:
        places = {loop.key: _place(chain) for chain in reversed(self.chains) for loop in _loops_of(chain)}
        calls = Counter(op.loop[0] for op in model.ops[: model.boundary] if op.loop)
        return tuple(
            f"{places[key]}{f' and {calls[key] - 1} like it' if calls[key] > 1 else ''}: "
            f"{format_bytes(evaluator(dims)(loop.widest_bytes))} in {tiles[key]} tiles"
            f"{', with early gradients' if loop.has_early_gradients else ''}"
            for key, loop in self.loops.items()
        )

    def deferred_lines(self) -> tuple[str, ...]:
        return tuple(
            f"the output of {_place(chain)}: {format_bytes(term.bytes)}, shape {list(term.example.shape)}"
            for chain in self.chains
            for piece in chain.deferred
            for term in piece.results
        )


def _loops_of(chain: Chain) -> list[Loop]:
    return [loop for piece in chain.pieces for loop in loops_of(piece.tiled.program)]


def _place(chain: Chain) -> str:
    origin = origin_of(chain.first_call.node)
    return origin.module or " at ".join(filter(None, (chain.first_call.name, origin.source)))


class TilingCandidates:
    def __init__(self, graph: DynamoGraph) -> None:
        self._graph = graph
        self._surveys: dict[tuple[bool, int], Survey] = {}
        self._failure: str | None = None
        self._levels: dict[frozenset[object], TilingCandidate] = {}

    @functools.cached_property
    def _reading(self) -> GraphReading | None:
        graph = self._graph
        try:
            return read(graph.module, graph.fakes, graph.fake_mode)
        except Exception as error:  # the graph is then planned whole, as it can always be
            self._failure = f"The graph cannot be tiled, because it does not run on fake tensors: {error!r}."
            logger.info(self._failure)
            return None

    def _survey(self, defer: bool, dims: Dims) -> Survey:
        """Return the chains to tile at `dims`, by a threshold scaled to the sizes at which it was traced."""
        first = torch_fakes.size_hints(self._graph.shape_env)
        growth = math.prod(max(1, size // max(1, first.get(symbol, size))) for symbol, size in dims.items())
        key = (defer, smallest := SMALLEST_TILED_BYTES >> (growth.bit_length() - 1))
        if key not in self._surveys:
            reading = self._reading if self._largest_bytes * HIDDEN_WIDENING >= smallest else None
            self._surveys[key] = survey(reading, defer, smallest) if reading else Survey([], [])
        return self._surveys[key]

    @functools.cached_property
    def _largest_bytes(self) -> int:
        bodies = (body for body in self._graph.module.modules() if isinstance(body, fx.GraphModule))
        values = (node.meta.get("example_value") for body in bodies for node in body.graph.nodes)
        tensors = (value for value in values if type(value) is torch_fakes.FakeTensor and not value.is_nested)
        return max((math.prod(map(torch_fakes.hint, t.shape)) * t.element_size() for t in tensors), default=0)

    def levels(self, defer: bool, dims: Dims) -> list[TilingCandidate]:
        """Return the candidates. Each tiles what the one before does, and the widest remaining chains."""
        chains = sorted(self._survey(defer, dims).chains, key=lambda chain: -chain.widest.bytes)
        ends, first = [], 0
        for index, chain in enumerate(chains):
            is_narrower = 2 * chain.widest.bytes <= chains[first].widest.bytes
            if is_narrower or (_is_free(chains[first]) and not _is_free(chain)):
                ends.append(first := index)
        return [
            self._candidate(chains[:end]) for end in (*ends[: MAX_TILING_CANDIDATES - 1], len(chains)) if end
        ]

    def _candidate(self, chains: Sequence[Chain]) -> TilingCandidate:
        key = frozenset(term for chain in chains for term in chain.wide)
        assert self._reading is not None
        return self._levels.setdefault(key, TilingCandidate(self._reading, chains))

    def prepare(self, candidate: TilingCandidate) -> None:
        for loop in candidate.loops.values():
            prepare(loop, torch_fakes.size_hints(self._graph.shape_env))

    def obstacle(self, defer: bool, dims: Dims) -> str | None:
        """What keeps the widest value whole, if that is wider than all that can be tiled."""
        chains, obstacles = self._survey(defer, dims)
        tiled = {term for chain in chains for term in chain.wide}
        found = max((o for o in obstacles if o.term not in tiled), key=lambda o: o.term.bytes, default=None)
        if found is None:
            return self._failure
        origin, term = origin_of(found.call.node), found.term
        place = ", ".join(filter(None, (origin.module, origin.source))) or found.call.node.name
        size = f"{format_bytes(term.bytes)}, shape {list(term.example.shape)},"
        return f"A tensor of {size} cannot be tiled: {found.cause} ({place})."


def _is_free(chain: Chain) -> bool:
    return all(loop.has_early_gradients for loop in _loops_of(chain))
