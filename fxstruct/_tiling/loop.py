"""A loop over tiles, as data: its body, and how each input is cut and each output put together."""

import dataclasses
import functools
import hashlib
from typing import NamedTuple

import sympy
import torch

from fxstruct._sizes import Size
from fxstruct._tiling.program import Program
from fxstruct._tiling.splits import ROWS, Split


class AmpleTile(NamedTuple):
    """A tile that runs at full speed, so that a larger one only takes more memory."""

    rows: float
    widest_bytes: float

    def tiles_in(self, rows: int, widest_bytes: int) -> int:
        return int(min(rows / self.rows, widest_bytes / self.widest_bytes))


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a loop. With no split, an input is read whole and an output is summed."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    layout: tuple[int, ...]  # its dimensions, outermost in memory first
    split: Split | None
    requires_grad: bool

    @property
    def tile_shape(self) -> tuple[Size, ...]:
        return self.split.tile_shape(self.shape) if self.split else self.shape


@dataclasses.dataclass(frozen=True)
class Loop:
    body: Program
    length: Size
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Backward is linear in the gradient of a lone scalar, so forward can find each tile's gradients while
    # the tile is at hand, and backward only scales them.
    has_early_gradients: bool
    widest_bytes: Size  # of any value in the body, were it whole
    saved_bytes: Size = dataclasses.field(default=0, repr=False)  # for its backward, likewise
    unsaved: frozenset[int] = dataclasses.field(default=frozenset(), repr=False)  # inputs, by the plain model
    # One forward of all tiles: the arithmetic of its products, and the bytes that its other steps move.
    flops: Size = dataclasses.field(default=0, repr=False)
    moved_bytes: Size = dataclasses.field(default=0, repr=False)

    @functools.cached_property
    def symbols(self) -> list[sympy.Symbol]:
        specs = (*self.inputs, *self.outputs)
        sizes = [self.length, self.widest_bytes, *(size for spec in specs for size in spec.shape)]
        sizes += (size for p in specs if p.split for size in (p.split.outer, p.split.inner, p.split.offset))
        found = self.body.symbols().union(*(getattr(size, "free_symbols", ()) for size in sizes))
        return sorted(found - {ROWS}, key=str)

    @functools.cached_property
    def key(self) -> str:
        """Equal for equal loops, in every process."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def __str__(self) -> str:
        return f"loop_{self.key}"
