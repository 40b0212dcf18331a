"""Which part of a tensor one tile sees."""

import dataclasses
import enum
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

import sympy
from torch import Tensor

from fxstruct._compat import torch_fakes
from fxstruct._sizes import Size

ROWS = sympy.Symbol("rows", integer=True, positive=True)  # the length of the tile at hand

Sizes = Mapping[sympy.Symbol, int]


@dataclasses.dataclass(frozen=True)
class Split:
    """A tile is a range along `dim`, counted from `offset`.

    A view may have merged the tiled axis with its neighbours. `dim` is then `outer` runs of the axis,
    each position of which is `inner` long.
    """

    dim: int
    outer: Size = 1
    inner: Size = 1
    offset: Size = 0

    def along(self, dim: int) -> "Split":
        return dataclasses.replace(self, dim=dim)

    def tile_shape(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return (*shape[: self.dim], self.outer * ROWS * self.inner, *shape[self.dim + 1 :])

    def window(self, tensor: Tensor, start: int, rows: int, sizes: Sizes) -> Tensor:
        """A view of one tile, with `dim` as three dimensions."""
        outer, inner, offset = (torch_fakes.evaluate(s, sizes) for s in (self.outer, self.inner, self.offset))
        runs: Tensor = tensor.unflatten(self.dim, (outer, tensor.shape[self.dim] // (outer * inner), inner))
        return runs.narrow(self.dim + 1, offset + start, rows)

    def tile_of(self, tensor: Tensor, start: int, rows: int, sizes: Sizes) -> Tensor:
        return self.window(tensor, start, rows, sizes).flatten(self.dim, self.dim + 2)


class _Partial(enum.Enum):
    SUM = enum.auto()


SUM: Literal[_Partial.SUM] = _Partial.SUM  # each tile gives a value of the whole shape, and these add up
Placement = Split | Literal[_Partial.SUM]


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size` over `divisor`, if that is whole for every value of their symbols."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor if divisor and size % divisor == 0 else None
    result = sympy.cancel(sympy.sympify(size) / divisor)
    if sympy.denom(sympy.together(result)) != 1 or not result.is_finite:
        return None
    return int(result) if result.is_Integer else result


def same(first: Size, second: Size) -> bool:
    return bool(first == second) or quotient(first, second) == 1


def splits_in(length: Size, dim: int, size: Size, outers: Iterable[Size]) -> Iterator[Split]:
    """The places where an axis of `length` may lie within a dimension of `size`: last, or after `outers`."""
    if (rest := quotient(size, length)) is not None:
        for outer in dict.fromkeys((rest, *outers)):
            if (inner := quotient(rest, outer)) is not None:
                yield Split(dim, outer, inner)
