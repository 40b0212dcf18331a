"""The rules of tiling, by operator: what a tile must read to give its part of the result.

Most operators just list their *axes*: the directions along which their work is independent. An operator
that is not here is never tiled.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fxstruct._regions.operators import is_attention
from fxstruct._sizes import Size
from fxstruct._tiling.decompositions import ELEMENTWISE_LOSSES
from fxstruct._tiling.splits import SUM, Placement, Split, quotient, same
from fxstruct._tiling.terms import Arguments, Term

aten = torch.ops.aten

_POOLS = ("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices")


class Axis(NamedTuple):
    result: int | None  # the result's dimension. None: the operator sums along the axis.
    operands: Sequence[int | None]  # each operand's dimension. None, or left out: every tile reads all of it.


class Strategy(NamedTuple):
    """How a tile computes its part of a term."""

    placements: Sequence[Placement | None]  # of each operand, as in `Axis`
    op: Any = None  # with `arguments`, in place of the term's own
    arguments: Arguments | None = None


Axes = Callable[[Term], Iterable[Axis]]
Splits = Callable[[int, Size], Iterable[Split]]  # the ways to tile a dimension of this size


def has_rule(term: Term) -> bool:
    return term.name in _RESIZING or _axes_of(term) is not None


def axes_of(term: Term) -> Iterable[Axis]:
    axes = _axes_of(term)
    return axes(term) if axes else ()


def strategies(term: Term, placement: Placement, splits: Splits) -> Iterator[Strategy]:
    """Yield each way to compute a tile of `term` that has `placement`, from tiles of its operands."""
    if placement is SUM:
        yield from _through_linear(term)
    elif term.name in _RESIZING:
        yield from _RESIZING[term.name](term, placement)
    for axis in axes_of(term):
        if placement is SUM and axis.result is None:
            pairs = zip(term.operands, axis.operands, strict=False)
            operand, dim = next((operand, dim) for operand, dim in pairs if dim is not None)
            yield from (_along(axis, split) for split in splits(dim, operand.shape[dim]))
        elif placement is not SUM and axis.result == placement.dim:
            yield _along(axis, placement)


def _along(axis: Axis, split: Split) -> Strategy:
    return Strategy([None if dim is None else split.along(dim) for dim in axis.operands])


def _axes_of(term: Term) -> Axes | None:
    if term.op is None or term.is_random:
        return None
    if term.is_batched:
        return _batch
    if term.name in ("max", "min") and len(term.operands) == 2:
        return _pointwise
    return _AXES.get(term.name, _pointwise if torch.Tag.pointwise in term.op.tags else None)


def _through_linear(term: Term) -> Iterator[Strategy]:
    """Yield the strategies that pass partial sums through a linear operator, on to a scalar loss."""
    count = len(term.operands)
    if not all(t.example.is_floating_point() for t in (term, *term.operands[:1])):
        return
    narrows = count and term.example.element_size() < term.operands[0].example.element_size()
    if term.name in ("neg", "clone", "alias", "_to_copy") and not narrows:
        yield Strategy([SUM])
    elif term.name in ("add", "sub") and count == 2:
        yield Strategy([SUM, SUM])
    elif term.name == "div" and isinstance(term.get("self"), Term) and term.get("rounding_mode") is None:
        yield Strategy([SUM])
    elif term.name == "mul":
        yield from (Strategy([None] * index + [SUM]) for index in range(count))


def _aligned(operand: Term, shape: Sequence[Size], dim: int) -> int | None:
    """The dimension of `operand` that meets `dim` when it is broadcast to `shape`, if it is not repeated."""
    own = dim - len(shape) + operand.rank
    return own if own >= 0 and operand.shape[own] != 1 else None


def _dims(term: Term, name: str = "dim") -> set[int]:
    """The dimensions of the first operand that an argument names. If it names none, all of them."""
    named, rank = term.get(name), term.operands[0].rank
    named = named if isinstance(named, (tuple, list)) else () if named is None else (named,)
    return {dim % max(rank, 1) for dim in named or range(rank)}


def _pointwise(term: Term) -> Iterator[Axis]:
    for dim in range(term.rank):
        yield Axis(dim, [_aligned(operand, term.shape, dim) for operand in term.operands])


def is_batched(name: str, arguments: Arguments) -> bool:
    """Whether this is a kernel for a whole batch, which a tile could run on some of its items.

    Only a loop over a whole encoder does. A chain ends there, and leaves the result to be stored.
    """
    is_batched_kernel = is_attention(name) or name == "convolution" or name.endswith(_POOLS)
    return is_batched_kernel and not arguments.get("dropout_p")


def _batch(term: Term) -> Iterator[Axis]:
    source, *others = term.operands
    if not term.part and source.rank == term.rank > 2:
        aligned = [_aligned(other, term.shape, 0) for other in others if is_attention(term.name)]
        yield Axis(0, [0, *aligned])


def _product(equation: str) -> Axes:
    """A matrix product. An operand before those of the equation is a bias."""
    *factors, result = equation.replace("->", ",").split(",")

    def axes(term: Term) -> Iterator[Axis]:
        biases = term.operands[: -len(factors)]
        for label in dict.fromkeys("".join(factors)):
            dims = [factor.index(label) if label in factor else None for factor in factors]
            if label in result:
                dim = result.index(label)
                yield Axis(dim, [*(_aligned(bias, term.shape, dim) for bias in biases), *dims])
            elif not biases:
                yield Axis(None, dims)

    return axes


def _permuted(order: Callable[[Term], Sequence[int]]) -> Axes:
    return lambda term: (Axis(dim, [source % term.rank]) for dim, source in enumerate(order(term)))


def _swapped(term: Term) -> list[int]:
    order, first, second = list(range(term.rank)), term.get("dim0"), term.get("dim1")
    if order:
        order[first], order[second] = order[second], order[first]
    return order


def _across(name: str) -> Axes:
    """The axes of an operator that keeps the rank, and works along the dimensions in argument `name`."""

    def axes(term: Term) -> Iterator[Axis]:
        for dim in sorted(set(range(term.rank)) - _dims(term, name)):
            if all(t.rank == term.rank and same(t.shape[dim], term.shape[dim]) for t in term.operands):
                yield Axis(dim, [dim] * len(term.operands))

    return axes


def _reduction(term: Term) -> Iterator[Axis]:
    rank, reduced = term.operands[0].rank, _dims(term)
    kept = [dim for dim in range(rank) if dim not in reduced]
    yield from (Axis(dim if term.rank == rank else index, [dim]) for index, dim in enumerate(kept))
    if term.name == "sum" and rank:
        yield from (Axis(None, [dim]) for dim in sorted(reduced))


def _stack(term: Term) -> Iterator[Axis]:
    new = term.get("dim") % term.rank
    return (Axis(dim, [dim - (dim > new)] * len(term.operands)) for dim in range(term.rank) if dim != new)


def _norm(term: Term) -> Iterator[Axis]:
    return (Axis(dim, [dim]) for dim in range(term.rank - len(term.get("normalized_shape"))))


def _pad(term: Term) -> Iterator[Axis]:
    pad = term.get("pad")
    padded = {term.rank - 1 - index // 2 for index, amount in enumerate(pad) if amount != 0}
    return (Axis(dim, [dim]) for dim in range(term.rank) if dim not in padded)


def _gather(term: Term) -> Iterator[Axis]:
    yield from _across("dim")(term)
    yield from (Axis(dim, [None, dim]) for dim in _dims(term))


def _scatter_add(term: Term) -> Iterator[Axis]:
    """Lowering has made its first operand zeros, here and in `_index_add` and `_index_put`."""
    _, index, source = term.operands
    yield from _across("dim")(term)
    for dim in _dims(term):
        if index.rank and same(index.shape[dim], source.shape[dim]):
            yield Axis(None, [None, dim, dim])


def _index_add(term: Term) -> Iterator[Axis]:
    (along,) = _dims(term)
    yield from (Axis(dim, [dim, None, dim]) for dim in range(term.rank) if dim != along)
    if term.rank and term.operands[1].rank:
        yield Axis(None, [None, 0, along])


def _looked_up(source: Term, first: int, indices: Sequence[Term], shape: Sequence[Size]) -> Iterator[Axis]:
    """Indices into the dimensions of `source` from `first` on, which give a result of `shape`."""
    end = first + len(shape) - source.rank + len(indices)
    for dim in range(len(shape)):
        if first <= dim < end:
            yield Axis(dim, [None, *(_aligned(index, shape[first:end], dim - first) for index in indices)])
        else:
            yield Axis(dim, [dim if dim < first else dim - len(shape) + source.rank])


def _adjacent_indices(term: Term) -> tuple[int, list[Term]]:
    """The first dimension that is indexed, and the indices. There are none if they are masks or apart."""
    given = [(dim, index) for dim, index in enumerate(term.get("indices")) if index is not None]
    adjacent = given[-1][0] - given[0][0] == len(given) - 1
    plain = adjacent and all(index.example.dtype in (torch.int64, torch.int32) for _, index in given)
    return given[0][0], [index for _, index in given if plain]


def _index(term: Term) -> Iterable[Axis]:
    first, indices = _adjacent_indices(term)
    return _looked_up(term.operands[0], first, indices, term.shape) if indices else ()


def _index_select(term: Term) -> Iterable[Axis]:
    (dim,) = _dims(term)
    return _looked_up(term.operands[0], dim, term.operands[1:], term.shape) if term.rank else ()


def _embedding(term: Term) -> Iterable[Axis]:
    plain = not term.get("scale_grad_by_freq") and not term.get("sparse")
    return _looked_up(term.operands[0], 0, term.operands[1:], term.shape) if plain else ()


def _index_put(term: Term) -> Iterator[Axis]:
    (first, indices), values = _adjacent_indices(term), term.operands[-1]
    if term.get("accumulate") and indices and all(index.shape == indices[0].shape for index in indices):
        shape = (*term.shape[:first], *indices[0].shape, *term.shape[first + len(indices) :])
        for dim in range(indices[0].rank):
            yield Axis(None, [None, *[dim] * len(indices), _aligned(values, shape, first + dim)])


def _nll_loss(term: Term) -> Iterable[Axis]:
    """With no reduction: classes are the second dimension, and every other one is independent."""
    return (Axis(dim, [dim + (dim > 0), dim]) for dim in range(term.rank))


def _distances(term: Term) -> Iterator[Axis]:
    """From each row of the first operand to each row of the second."""
    rows = term.rank - 2
    yield from (axis for axis in _pointwise(term) if axis.result is not None and axis.result < rows)
    yield Axis(rows, [term.operands[0].rank - 2])
    yield Axis(rows + 1, [None, term.operands[1].rank - 2])


def _resampling(term: Term) -> Iterable[Axis]:
    return Axis(0, [0]), Axis(1, [1])


def _view(term: Term, split: Split) -> Iterator[Strategy]:
    """Yield a strategy for each dimension of the operand that holds the whole tiled axis."""
    before = math.prod(term.shape[: split.dim]) * split.outer
    through = quotient(math.prod(term.shape[: split.dim + 1]), split.inner)
    source = term.operands[0]
    if term.example.dtype != source.example.dtype or through is None:
        return
    for dim in range(source.rank):
        outer = quotient(before, math.prod(source.shape[:dim]))
        inner = quotient(math.prod(source.shape[: dim + 1]), through)
        if outer is not None and inner is not None:
            arguments = {"self": source, "shape": split.tile_shape(term.shape)}
            yield Strategy([Split(dim, outer, inner, split.offset)], aten.reshape.default, arguments)


def _expand(term: Term, split: Split) -> Iterator[Strategy]:
    dim = _aligned(term.operands[0], term.shape, split.dim)
    arguments = term.arguments | {"size": split.tile_shape(term.shape)}
    yield Strategy([None if dim is None else split.along(dim)], term.op, arguments)


def _filled(term: Term, split: Split) -> Iterator[Strategy]:
    yield Strategy([], term.op, term.arguments | {"size": split.tile_shape(term.shape)})


def _slice(term: Term, split: Split) -> Iterator[Strategy]:
    """A slice along the tiled axis moves the tiles, as the shift between logits and labels does."""
    source, start = term.operands[0], term.get("start") or 0
    if split.dim not in _dims(term) or term.get("step") != 1:
        return
    if same(source.shape[split.dim], term.shape[split.dim]):
        start = 0
    elif split.outer != 1 or split.inner != 1 or not isinstance(start, int):
        return
    elif start < 0:
        if not isinstance(size := source.shape[split.dim], int):
            return
        start = max(0, size + start)
    shifted = dataclasses.replace(split, offset=split.offset + start)
    yield Strategy([shifted], aten.alias.default, {"self": source})


def _table(*rows: tuple[Any, str]) -> dict[str, Any]:
    return {name: rule for rule, names in rows for name in names.split()}


_AXES: dict[str, Axes] = _table(
    # Beside every operator that torch tags as pointwise.
    (_pointwise, "_to_copy alias clone detach fill full_like ones_like zeros_like masked_fill where"),
    (_pointwise, "celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu mish relu silu"),
    (_pointwise, "softplus softshrink threshold _prelu_kernel floor_divide rsub"),
    (_pointwise, " ".join(ELEMENTWISE_LOSSES)),
    (_product("ik,kj->ij"), "mm addmm"),
    (_product("bik,bkj->bij"), "bmm baddbmm"),
    (_product("ik,k->i"), "mv addmv"),
    (_product("k,k->"), "dot"),
    (_distances, "_cdist_forward _euclidean_dist"),
    (_resampling, "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"),
    (_resampling, "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_bilinear2d_aa"),
    (_permuted(lambda term: range(term.rank)[::-1]), "t"),
    (_permuted(_swapped), "transpose"),
    (_permuted(lambda term: term.get("dims")), "permute"),
    (_across("dim"), "_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp sort topk glu"),
    (_across("dim"), "cat slice split split_with_sizes scatter"),
    (_across("dims"), "flip roll"),
    (_reduction, "sum prod amax amin max min argmax argmin any all logsumexp linalg_vector_norm"),
    (_reduction, "var std var_mean std_mean select unbind"),
    (lambda term: (Axis(dim, [dim]) for dim in range(term.rank - 1)), "frozen_product"),
    (_stack, "stack"),
    (_norm, "native_layer_norm _fused_rms_norm"),
    (_pad, "constant_pad_nd"),
    (_gather, "gather"),
    (_index, "index"),
    (_index_select, "index_select"),
    (_embedding, "embedding"),
    (_scatter_add, "scatter_add"),
    (_index_add, "index_add"),
    (_index_put, "index_put"),
    (_nll_loss, "nll_loss_forward nll_loss2d_forward"),
)
# Operators whose arguments hold sizes or positions, which a tile must rewrite.
_RESIZING: dict[str, Callable[[Term, Split], Iterable[Strategy]]] = _table(
    (_view, "view _unsafe_view squeeze unsqueeze"),
    (_expand, "expand"),
    (_filled, "zeros ones full new_zeros new_ones new_full"),
    (_slice, "slice"),
)
