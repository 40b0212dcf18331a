"""Moving a lookup of rows from the end of a chain to its start.

`head(x)[rows]` reads all of the logits, so no tile can compute its part. `head(x[rows])` is the same tensor,
and is an ordinary chain that never computes the other rows. A small slice is a lookup too.
"""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes
from fxstruct._tiling import rules
from fxstruct._tiling.lowering import Lowering
from fxstruct._tiling.splits import same
from fxstruct._tiling.terms import Term, ancestry, mapped

_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze")
_PARTS = ("slice", "select", "split", "split_with_sizes", "unbind")
_REORDERS = (*_PARTS, "transpose", "permute")


class _RowsInteract(Exception):
    """A row of some term cannot be computed from one row of each operand."""


def with_rows_picked_first(
    results: Sequence[Term], wide: Collection[Term], given: Collection[Term]
) -> tuple[list[Term], set[Term]] | None:
    """Return equal results that pick rows before they widen, and their wide terms. None if nothing moves."""
    terms = [t for t in ancestry(results, given.__contains__) if t.op is not None and t not in given]
    found, new = {term for term in terms if term in wide}, dict[Term, Term]()
    for term in terms:
        own = term
        if not new.keys().isdisjoint(term.operands):
            arguments = mapped(term.arguments, lambda v: new.get(v, v) if isinstance(v, Term) else v)
            own = dataclasses.replace(term, arguments=arguments)
        if (lead := _lead_of(own)) and own.operands[0] in found and found.isdisjoint(own.operands[1:]):
            with contextlib.suppress(_RowsInteract):
                own, made = _Picking(own, lead, found).moved()
                found.update(made if term in found else ())
        if own is not term:
            new[term] = own
            found.update([own] if term in found else ())
    return ([new.get(term, term) for term in results], found) if new else None


def _lead_of(term: Term) -> int:
    """Return by how many leading dimensions `term` picks rows of its operand, or 0 if it picks none."""
    is_small_part = term.name in _PARTS and 2 * term.elements <= term.operands[0].elements
    if term.name == "index":
        indices = term.get("indices")
        are_integers = all(i is not None and i.example.dtype in (torch.int64, torch.int32) for i in indices)
        lead = len(indices) if are_integers else 0
    elif term.name == "index_select" or is_small_part:
        lead = term.get("dim") % max(1, term.operands[0].rank) + 1
    else:
        return 0
    return lead if lead < term.operands[0].rank else 0


class _Picking:
    """Records the new chain on fakes. Rows are numbered through the first `lead` dimensions of a term."""

    def __init__(self, lookup: Term, lead: int, wide: Collection[Term]) -> None:
        self._lookup, self._lead, self._wide = lookup, lead, wide
        self._made: list[Tensor] = []
        self._picked: dict[tuple[Term, int, int], tuple[Tensor, Tensor]] = {}

    def moved(self) -> tuple[Term, list[Term]]:
        """Return a term that equals the lookup, and the terms that stand for wide ones in it."""
        with torch_fakes.running_on_fakes(self._lookup.example.fake_mode), torch.enable_grad():  # type: ignore[attr-defined]
            self._lowering = lowering = Lowering([])
            result = lowering.run(self._run, (), {})
        if not lowering.is_exact:
            raise _RowsInteract
        return lowering.term_of(result), [lowering.term_of(tensor) for tensor in self._made]

    def _run(self) -> Tensor:
        source, *indices = self._lookup.operands
        # The same lookup among row numbers checks the indices, and resolves negative ones.
        numbers = self._numbers(source, self._lead)
        rows = self._call(self._lookup, [numbers, *map(self._lowering.fake_of, indices)])
        # A copy, since backward would hold all the numbers through a slice of them.
        picked = self._rows_of(source, rows.reshape(-1).clone(), self._lead)
        return self._note(picked.reshape(self._lookup.example.shape))

    def _numbers(self, term: Term, lead: int) -> Tensor:
        sizes = term.example.shape[:lead]
        numbers = torch.arange(math.prod(sizes), device=term.example.device)
        return numbers.view(*sizes, *[1] * (term.rank - lead))

    def _note(self, tensor: Tensor) -> Tensor:
        self._made.append(tensor)
        return tensor

    def _rows_of(self, term: Term, rows: Tensor, lead: int) -> Tensor:
        """Return those rows along the first dimension, in a tensor that has the rank of `term`."""
        key = term, id(rows), lead
        if key not in self._picked:
            shape = (rows.shape[0], *[1] * (lead - 1), *term.example.shape[lead:])
            if term in self._wide:
                picked = self._note(self._note(self._computed(term, rows, lead)).reshape(shape))
            else:
                picked = self._lowering.fake_of(term).flatten(0, lead - 1)[rows].reshape(shape)
            self._picked[key] = rows, picked
        return self._picked[key][1]

    def _computed(self, term: Term, rows: Tensor, lead: int) -> Tensor:
        if not term.operands:
            raise _RowsInteract
        source = term.operands[0]
        if term.name in _RESHAPES and term.example.dtype == source.example.dtype:
            count = math.prod(term.shape[:lead])
            for own in range(1, source.rank):
                if same(math.prod(source.shape[:own]), count):
                    return self._rows_of(source, rows, own)
        if term.name in _REORDERS and (own := lead + source.rank - term.rank) and _moves_only_rows(term, own):
            numbers = self._call(term, [self._numbers(source, own)])
            return self._rows_of(source, numbers.reshape(-1)[rows], own)
        if term.name == "expand" and source.rank == term.rank and source.shape[lead:] == term.shape[lead:]:
            return self._broadcast_rows(source, term, rows, lead)
        axes = {axis.result: axis.operands for axis in rules.axes_of(term)}
        if not all(dim in axes for dim in range(lead)):
            raise _RowsInteract
        operands = []
        for number, operand in enumerate(term.operands):
            dims = [axes[dim][number] if number < len(axes[dim]) else None for dim in range(lead)]
            if all(dim is None for dim in dims) and operand not in self._wide:
                operands.append(self._lowering.fake_of(operand))
            elif operand.shape[:lead] == term.shape[:lead] and all(
                found == dim or term.shape[dim] == 1 for dim, found in enumerate(dims)
            ):
                operands.append(self._rows_of(operand, rows, lead))
            elif torch.Tag.pointwise in term.op.tags and operand.rank == term.rank:
                operands.append(self._broadcast_rows(operand, term, rows, lead))
            else:
                raise _RowsInteract
        return self._call(term, operands)

    def _broadcast_rows(self, operand: Term, term: Term, rows: Tensor, lead: int) -> Tensor:
        """Return the rows of `operand` that are broadcast to those `rows` of `term`."""
        numbers = self._numbers(operand, lead).expand_as(self._numbers(term, lead))
        return self._rows_of(operand, numbers.reshape(-1)[rows], lead)

    def _call(self, term: Term, operands: Sequence[Tensor]) -> Tensor:
        if any(getattr(value, "free_symbols", None) for value in term.arguments.values()):
            raise _RowsInteract
        given = iter(operands)
        result = term.op(**mapped(term.arguments, lambda v: next(given) if isinstance(v, Term) else v))
        return result if term.part is None else result[term.part]  # type: ignore[no-any-return]


def _moves_only_rows(view: Term, lead: int) -> bool:
    """Whether `view` leaves alone all but the first `lead` dimensions of its operand."""
    rank = view.operands[0].rank
    if view.name == "permute":
        return all(source % rank == dim for dim, source in enumerate(view.get("dims")) if dim >= lead)
    named = (view.get(name) for name in ("dim", "dim0", "dim1"))
    return all(dim % rank < lead for dim in named if dim is not None)
