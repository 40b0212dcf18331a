"""Values whose batch is not a dimension of a dense tensor, and values that remember the batch's size."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import rnn

from fxstruct._structure.objects import CONTAINERS
from fxstruct._structure.spec import Kind, Node, Spec


class Batching(NamedTuple):
    """How to count, split and concatenate the examples in one kind of value, along a dimension."""

    size: Callable[[Any, int], int]
    split: Callable[[Any, list[int], int], Iterable[Any]]  # into parts of these lengths
    join: Callable[[list[Any], int], Any]


def _pack(sequences: Sequence[Tensor], like: rnn.PackedSequence) -> rnn.PackedSequence:
    lengths = [len(sequence) for sequence in sequences]
    is_sorted = like.sorted_indices is None and lengths == sorted(lengths, reverse=True)
    return rnn.pack_sequence(list(sequences), enforce_sorted=is_sorted)


def _unpack(packed: rnn.PackedSequence) -> list[Tensor]:
    padded, lengths = rnn.pad_packed_sequence(packed, batch_first=True)
    return [row[:length] for row, length in zip(padded.unbind(), lengths.tolist(), strict=True)]


def _nest(rows: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.nested.as_nested_tensor(list(rows), layout=like.layout)


def _runs(examples: Sequence[Tensor], lengths: list[int]) -> list[Sequence[Tensor]]:
    ends = itertools.accumulate(lengths)
    return [examples[end - length : end] for end, length in zip(ends, lengths, strict=True)]


# Torch's own ways to split and join sparse tensors have no backward, and their values' have.


def _split_sparse(tensor: Tensor, lengths: list[int], dim: int) -> Iterator[Tensor]:
    tensor, dim = tensor.coalesce(), dim % tensor.dim()
    if dim >= tensor.sparse_dim():
        raise ValueError("it is sparse in other dimensions only")
    for end, length in zip(itertools.accumulate(lengths), lengths, strict=True):
        inside = (tensor.indices()[dim] >= end - length) & (tensor.indices()[dim] < end)
        indices = _shifted(tensor.indices()[:, inside], dim, length - end)
        yield _sparse(indices, tensor.values()[inside], tensor, dim, length)


def _join_sparse(parts: list[Tensor], dim: int) -> Tensor:
    shape = torch.cat([part.detach() for part in parts], dim).shape
    parts, dim = [part.coalesce() for part in parts], dim % len(shape)
    if dim >= parts[0].sparse_dim():
        raise ValueError("it is sparse in other dimensions only")
    starts = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    indices = [_shifted(part.indices(), dim, start) for part, start in zip(parts, starts, strict=False)]
    values = torch.cat([part.values() for part in parts])
    return _sparse(torch.cat(indices, 1), values, parts[0], dim, shape[dim])


def _shifted(indices: Tensor, dim: int, offset: int) -> Tensor:
    indices = indices.clone()
    indices[dim] += offset
    return indices


def _sparse(indices: Tensor, values: Tensor, like: Tensor, dim: int, size: int) -> Tensor:
    shape = (*like.shape[:dim], size, *like.shape[dim + 1 :])
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()


_DENSE = Batching(
    lambda value, dim: value.shape[dim],
    lambda value, lengths, dim: value.split(lengths, dim),
    lambda parts, dim: torch.cat(parts, dim),
)
_SPARSE = Batching(_DENSE.size, _split_sparse, _join_sparse)
_NESTED = Batching(
    lambda tensor, _: tensor.size(0),
    lambda tensor, lengths, _: [_nest(run, tensor) for run in _runs(tensor.unbind(), lengths)],
    lambda parts, _: _nest([row for part in parts for row in part.unbind()], parts[0]),
)
_PACKED = Batching(
    lambda packed, _: int(packed.batch_sizes[0]),
    lambda packed, lengths, _: [_pack(run, packed) for run in _runs(_unpack(packed), lengths)],
    lambda parts, _: _pack([sequence for part in parts for sequence in _unpack(part)], parts[0]),
)


def batching_of(value: Any, dim: int) -> Batching | None:
    """Return how to split and join `value`, or None if it only holds other values."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return _NESTED if dim == 0 else _DENSE
        return _SPARSE if value.is_sparse else _DENSE
    if isinstance(value, rnn.PackedSequence):
        return _PACKED
    # Such as a TensorDict. It has a batch size of its own, which only its own methods keep right.
    rank = len(getattr(value, "batch_size", ())) if hasattr(type(value), "__torch_function__") else 0
    return _DENSE if -rank <= dim < rank else None


_COUNT = re.compile(
    r"_*(n|b|bs|bsz|size|len|length|count|rows|batch|batch_?(size|len)|n(um)?_?(rows|samples|examples|graphs))"
)


def remembered_sizes(
    spec: Spec, shapes: Sequence[Sequence[int]], dim: int, *, in_mappings: bool
) -> Iterator[tuple[str, object]]:
    """The path and value of each number or shape that describes the batch, and would go stale with it.

    A `torch.Size` counts if it is how one of `shapes` begins. A number could be anything, so it counts only
    under a name that says it is a size.
    """
    counts = {shape[dim] for shape in shapes}
    prefixes = {tuple(shape[:end]) for shape in shapes for end in range(dim % len(shape) + 1, len(shape) + 1)}
    whole = {tuple(shape) for shape in shapes if len(shape) > 1}
    for row in sorted(spec.holders()):
        node = spec.nodes[row]
        is_instance = node.cls not in CONTAINERS
        if node.kind is Kind.REGISTERED:
            parts = node.context if isinstance(node.context, (tuple, list)) else ()
            for part in (node.context, *parts):
                if isinstance(part, torch.Size) and part in prefixes:
                    yield spec.row_paths[row], part
        for position, child in enumerate(node.children):
            value = _numbers(spec, spec.nodes[child])
            if type(value) is int:
                name = node.label(position).strip(".[]'").lower()
                stale = value in counts and (is_instance or in_mappings) and bool(_COUNT.fullmatch(name))
            else:
                stale = value in prefixes if isinstance(value, torch.Size) else is_instance and value in whole
            if stale:
                yield spec.row_paths[row] + node.label(position), value


def _numbers(spec: Spec, node: Node) -> object:
    """The integer, or the sequence of them, that `node` is."""
    if node.cls in (int, torch.Size):
        return node.context
    if node.cls in (tuple, list) and all(spec.nodes[child].cls is int for child in node.children):
        return tuple(spec.nodes[child].context for child in node.children)
    return None
