"""Propagating a split along a chain, from its narrow results back to its inputs."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from fxstruct._compat import torch_fakes
from fxstruct._config import ENOUGH_ROWS
from fxstruct._regions.operators import DENSE_MATMULS
from fxstruct._sizes import Size
from fxstruct._tiling import rules
from fxstruct._tiling.loop import Loop, TensorSpec
from fxstruct._tiling.picking import with_rows_picked_first
from fxstruct._tiling.program import Input, Program, ProgramBuilder, Value
from fxstruct._tiling.splits import SUM, Placement, Split, splits_in
from fxstruct._tiling.terms import Term, ancestry, detached, gradient_path, mapped

_LINEAR = ("add", "sub", "neg", "sum", "cat", "stack", "clone", "_to_copy")

Wanted = tuple[Term, Placement | None]


class Untileable(Exception):
    """No tile of `term` can be computed from tiles of its operands."""

    def __init__(self, term: Term) -> None:
        super().__init__(term.name)
        self.term = term


class Tiled(NamedTuple):
    program: Program  # some of its steps are loops
    inputs: list[Term]
    rows: int  # of its shortest loop in the example, up to ENOUGH_ROWS


def tile_terms(
    results: Sequence[Term],
    wide: Collection[Term],
    given: Collection[Term] = (),
    lengths: Collection[Size] = (),
) -> Tiled:
    """A program for `results` in which no `wide` term is ever whole. It reads leaves and `given` terms.

    If there are `lengths`, each loop is along an axis of one of those.
    """
    if picked := with_rows_picked_first(results, wide, given):
        with contextlib.suppress(Untileable):  # the error must name one of the caller's terms
            return _tile(*picked, given, lengths)
    return _tile(results, wide, given, lengths)


def _tile(
    results: Sequence[Term], wide: Collection[Term], given: Collection[Term], lengths: Collection[Size]
) -> Tiled:
    chain = _Propagation(results, wide, given)
    if lengths:
        chain.settle(lengths)
    needed, loops = set(results), list[_Draft]()
    for term in reversed(chain.terms):
        if term not in needed or chain.is_input(term):
            continue
        if term in wide:
            raise Untileable(term)
        narrows = any(operand in chain.wide for operand in term.operands)
        is_loss = term in chain.dependent and term.rank == 0 and term.requires_grad
        if loops and narrows and (joined := loops[-1].joined_by(term)):
            loops[-1] = joined
        elif (narrows or is_loss) and (draft := chain.best_draft(term)) and (narrows or chain.suits(draft)):
            loops.append(draft)
        elif narrows:
            raise Untileable(chain.obstacle or term)
        else:
            needed.update(term.operands)
            continue
        needed.update(source for source, _ in loops[-1].inputs())
    return _write(results, chain, loops)


ROWS_GIVEN_UP = 4  # times fewer rows that a loop may have, in return for running on to the loss


class _Propagation:
    """The terms that lead to some results, and the search for each one's tiling strategy."""

    def __init__(self, results: Sequence[Term], wide: Collection[Term], given: Collection[Term]) -> None:
        self._given = given
        self.terms = ancestry(results, self.is_input)
        self.wide = {term for term in self.terms if term in wide and not self.is_input(term)}
        self.dependent = set(self.wide)
        for term in self.terms:
            if not self.is_input(term) and not self.dependent.isdisjoint(term.operands):
                self.dependent.add(term)
        shaped = [term for term in self.terms if term in self.dependent]
        self.lengths = {
            size: rows
            for term in shaped
            for size, example in zip(term.shape, term.example.shape, strict=True)
            if (rows := torch_fakes.hint(example)) > 1
        }
        self._outers = dict.fromkeys(math.prod(t.shape[:dim]) for t in shaped for dim in range(t.rank))
        self._strategies: dict[tuple[Size, Term, Placement], rules.Strategy | None] = {}
        self.obstacle: Term | None = None  # the first wide term that has no rule

    def settle(self, lengths: Collection[Size]) -> None:
        """Allow only these axes, and search from the inputs on, so that a deep chain does not recurse far."""
        self.lengths = {length: rows for length, rows in self.lengths.items() if length in lengths}
        for term, length in itertools.product(self.terms, self.lengths):
            for dim, size in enumerate(term.shape):
                for split in self.splits(length, dim, size):
                    self.strategy(term, split, length)

    def is_input(self, term: Term) -> bool:
        return term.op is None or term in self._given

    def splits(self, length: Size, dim: int, size: Size) -> Iterator[Split]:
        return splits_in(length, dim, size, self._outers)

    def placement_of(self, term: Term, length: Size) -> Placement | None:
        splits = (split for dim, size in enumerate(term.shape) for split in self.splits(length, dim, size))
        placements: list[Placement] = [*splits, SUM]
        return next((placement for placement in placements if self.strategy(term, placement, length)), None)

    def strategy(self, term: Term, placement: Placement | None, length: Size) -> rules.Strategy | None:
        """Return how a tile computes its part of `term`, or None if that must be an input of the loop."""
        is_broadcast = term.distinct < term.elements  # as an input it would need a whole gradient
        if placement is None or self.is_input(term) or not (term in self.dependent or is_broadcast):
            return None
        key = (length, term, placement)
        if key not in self._strategies:
            options = rules.strategies(term, placement, lambda dim, size: self.splits(length, dim, size))
            possible = (w for w in options if all(self._is_within_reach(*o, length) for o in _reads(term, w)))
            self._strategies[key] = None if placement is SUM and term in self.wide else next(possible, None)
            if not rules.has_rule(term) and term in self.wide:
                self.obstacle = term
        return self._strategies[key]

    def _is_within_reach(self, term: Term, placement: Placement | None, length: Size) -> bool:
        may_be_input = placement is not SUM and term not in self.wide
        return bool(self.strategy(term, placement, length)) or may_be_input

    def best_draft(self, term: Term) -> "_Draft | None":
        """Return the best loop for `term`: enough rows, then the fewest bytes read or summed whole."""
        placements = ((length, self.placement_of(term, length)) for length in self.lengths)
        drafts = [_Draft(self, length, {term: placement}) for length, placement in placements if placement]
        drafts = [draft for draft in drafts if any(value in self.wide for value, _ in draft.values())]

        def preference(draft: _Draft) -> tuple[int, int, int]:
            rows = self.lengths[draft.length]
            repeated = sum(source.bytes for source, split in draft.inputs() if split is None)
            summed = 2 * term.bytes if draft.outputs[term] is SUM else 0
            return -min(rows, ENOUGH_ROWS), repeated + summed, -rows

        return min(drafts, key=preference, default=None)

    def suits(self, draft: "_Draft") -> bool:
        """Whether a loop that goes on to the loss has nearly as many rows as one that stops early."""
        rows = self.lengths[draft.length]
        narrowing = (t for t in self.terms if t not in self.wide and not self.wide.isdisjoint(t.operands))
        shorter = (self.best_draft(term) for term in narrowing if not self.is_input(term))
        lengths = (self.lengths[other.length] for other in shorter if other)
        return rows >= ENOUGH_ROWS or all(length <= ROWS_GIVEN_UP * rows for length in lengths)


def _reads(term: Term, strategy: rules.Strategy) -> list[Wanted]:
    return list(itertools.zip_longest(term.operands, strategy.placements[: len(term.operands)]))


@dataclasses.dataclass(eq=False)
class _Draft:
    """A loop that may still gain outputs."""

    chain: _Propagation
    length: Size
    outputs: dict[Term, Placement]

    def values(self) -> dict[Wanted, rules.Strategy | None]:
        """What the body computes and what it is handed, operands first."""
        found: dict[Wanted, rules.Strategy | None] = {}
        pending: list[Wanted] = list(self.outputs.items())
        while pending:
            if (wanted := pending.pop()) not in found:
                strategy = found[wanted] = self.chain.strategy(*wanted, self.length)
                pending += _reads(wanted[0], strategy) if strategy else ()
        return dict(sorted(found.items(), key=lambda item: item[0][0].number))

    def inputs(self) -> list[Wanted]:
        return [wanted for wanted, strategy in self.values().items() if strategy is None]

    def joined_by(self, term: Term) -> "_Draft | None":
        """Return this loop with `term` as one more output, or None if its tiles cannot compute that."""
        placement = self.chain.placement_of(term, self.length)
        if not placement or term in ancestry((source for source, _ in self.inputs()), self.chain.is_input):
            return None
        return _Draft(self.chain, self.length, {term: placement, **self.outputs})

    def loop(self) -> Loop:
        writer, inputs, values = ProgramBuilder(), self.inputs(), self.values()
        written: dict[Wanted, Value] = {wanted: Input(index) for index, wanted in enumerate(inputs)}
        for (term, placement), strategy in values.items():
            if strategy is not None:
                operands = iter([written[wanted] for wanted in _reads(term, strategy)])
                arguments = mapped(
                    strategy.arguments or term.arguments,
                    lambda value: next(operands) if isinstance(value, Term) else value,  # noqa: B023
                )
                written[term, placement] = writer.write(strategy.op or term.op, arguments, term.part)
        computed = [term for (term, _), strategy in values.items() if strategy]
        widest = max(computed, key=lambda term: 0 if term.is_view else term.bytes)
        left_factors = {t: t.operands[-2] for t in computed if t.name in DENSE_MATMULS}
        left_factors |= {t: t.operands[0] for t in computed if t.name == "frozen_product"}
        others = [term for term in computed if not term.is_view and term not in left_factors]
        # In float16, gradients underflow unless the loss scale comes first.
        early = not any(term.example.dtype is torch.float16 and term.requires_grad for term in computed)
        trained = [term for term in self.outputs if term.requires_grad]
        early &= len(trained) == 1 and trained[0].rank == 0 and trained[0].example.is_floating_point()
        path, saved = gradient_path(self.outputs), _saved(computed)
        return Loop(
            body=writer.program([written[wanted] for wanted in self.outputs.items()]),
            length=self.length,
            inputs=tuple(_spec(*wanted, path) for wanted in inputs),
            outputs=tuple(_spec(*wanted, path) for wanted in self.outputs.items()),
            has_early_gradients=early,
            widest_bytes=_bytes(widest),
            saved_bytes=sum(_bytes(term) for term in saved.intersection(computed) if not term.is_view),
            unsaved=frozenset(index for index, (term, _) in enumerate(inputs) if term not in saved),
            flops=sum(2 * math.prod(t.shape) * left.shape[-1] for t, left in left_factors.items()),
            moved_bytes=sum(_bytes(t) for term in others for t in (term, *term.operands)),
        )


def _saved(computed: Sequence[Term]) -> set[Term]:
    """What autograd is likely to save for a tile's terms: the operands of all that is not linear."""
    found = set()
    for term in computed:
        is_scaling = term.name in ("mul", "div") and len(term.operands) == 1
        if term.requires_grad and not (term.is_view or is_scaling or term.name in _LINEAR):
            for operand in term.operands:
                found.update(ancestry([operand], lambda viewed: not viewed.is_view))
    return found


def _bytes(term: Term) -> Size:
    return math.prod(term.shape) * term.example.element_size()


def _spec(term: Term, placement: Placement | None, trained: Collection[Term]) -> TensorSpec:
    example = term.example
    layout = sorted(range(term.rank), key=lambda dim: -torch_fakes.hint(example.stride()[dim]))
    split = placement if isinstance(placement, Split) else None
    return TensorSpec(term.shape, example.dtype, example.device, tuple(layout), split, term in trained)


def _write(results: Sequence[Term], chain: _Propagation, drafts: Sequence[_Draft]) -> Tiled:
    """Write the program for `results`, with one instruction for each loop."""
    writer, inputs = ProgramBuilder(), list[Term]()
    made_by = {term: draft for draft in drafts for term in draft.outputs}
    values: dict[Term, Value] = {}

    def value_of(term: object) -> object:
        if not isinstance(term, Term):
            return term
        if term in values:
            return values[term]
        if chain.is_input(term):
            values[term] = Input(len(inputs))
            inputs.append(term)
        elif draft := made_by.get(term):
            loop = draft.loop()
            given = [  # what the body reads only through `detach` gets no gradient, not even zeros
                value_of(t if spec.requires_grad else detached(t))
                for (t, _), spec in zip(draft.inputs(), loop.inputs, strict=True)
            ]
            arguments = {"inputs": tuple(given)}
            values.update({t: writer.write(loop, arguments, part) for part, t in enumerate(draft.outputs)})
        else:
            values[term] = writer.write(term.op, mapped(term.arguments, value_of), term.part)
        return values[term]

    outputs: list[Value] = []
    for term in results:  # equal results were separate tensors, and one may yet be written in place
        value_of(term)
        value = values[term]
        outputs.append(writer.write(rules.aten.clone.default, {"self": value}) if value in outputs else value)
    rows = min([ENOUGH_ROWS, *(chain.lengths[draft.length] for draft in drafts)])
    return Tiled(writer.program(outputs), inputs, rows)
