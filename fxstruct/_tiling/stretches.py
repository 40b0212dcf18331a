"""Finding the row-wise stretches of a block: all that lies between the operators that mix its rows.

A chain starts where a value widens. A stretch starts at the block's input, so it also takes in the norms
and the residual stream.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fxstruct._compat import torch_fakes
from fxstruct._config import ENOUGH_ROWS
from fxstruct._sizes import Size
from fxstruct._tiling import rules
from fxstruct._tiling.chains import Chain, ChainFinder, Obstacle
from fxstruct._tiling.reading import GraphReading
from fxstruct._tiling.splits import Split, splits_in
from fxstruct._tiling.terms import Term, gradient_path

Rows = tuple[Size, Split | None]  # the length of a tiled axis, and where a term has it


class Stretches(NamedTuple):
    chains: list[Chain]  # one with a piece for each stretch, or none
    whole_bytes: int  # of the results that stay whole
    obstacle: Obstacle | None  # the call that makes the most bytes whole, other than attention and the output
    hides_a_gradient: bool = False  # a loop also reads an output, and so would not send a gradient through it


class StretchFinder(ChainFinder):
    """`inputs` are those that are not weights. In a graph read by batch, rows are items of the batch."""

    def __init__(self, reading: GraphReading, inputs: Sequence[Term]) -> None:
        super().__init__(reading, smallest_bytes=0)
        self.hidden = max(inputs, key=lambda term: (term.requires_grad, term.distinct))
        sizes = zip(self.hidden.shape[:-1], self.hidden.example.shape, strict=False)
        rows = {size: torch_fakes.hint(example) for size, example in sizes}
        enough = max(2, min(ENOUGH_ROWS, max(rows.values(), default=0)))
        self.lengths = [size for size in rows if rows[size] >= enough]
        if reading.by_batch:
            self.lengths = list(self.hidden.shape[:1])
        self.outers = dict.fromkeys(math.prod(t.shape[:dim]) for t in self.maker for dim in range(t.rank))
        self.inputs, self.data = set(inputs), set(inputs)
        for call in reading.calls:
            if not call.is_movable and not self.data.isdisjoint(call.operands):
                self.data.update(reading.terms_of(call.value))
            for term in call.makes:
                if not self.data.isdisjoint(term.operands):
                    self.data.add(term)

    def stretches(self) -> Stretches:
        wide = self._row_wise()
        chain = self._chain(wide, ()) if wide else None
        whole = (self.data - self.inputs).difference(chain.wide if chain else ())
        obstacles = [
            obstacle
            for term, obstacle in self.whole.items()
            if term in whole and obstacle.call.node.op != "output"
            if self.reading.by_batch or "attention" not in obstacle.call.name
        ]
        weights = Counter[str]()
        for obstacle in obstacles:
            weights[obstacle.cause] += obstacle.term.bytes
        worst = max(obstacles, key=lambda obstacle: weights[obstacle.cause], default=None)
        whole_bytes = _bytes(term for term in whole if not term.is_view)
        return Stretches([chain] if chain else [], whole_bytes, worst, self._reads_an_output(chain))

    def _reads_an_output(self, chain: Chain | None) -> bool:
        outputs = {term for term in self.reading.calls[-1].operands if term.requires_grad}
        for piece in chain.pieces if chain else ():
            read = (term for result in piece.results for term in gradient_path([result]) - {result})
            if outputs.intersection(piece.results).intersection(read):
                return True
        return False

    def _row_wise(self) -> list[Term]:
        """Return the terms that need never be whole, by following the rows forward from the inputs."""
        tiled: dict[Term, set[Rows]] = {}
        for term in self.tileable:
            sources = [operand for operand in term.operands if operand in tiled]
            if term not in self.data or (term.is_view and not sources):
                continue
            options = list(self._options(term, tiled))
            least = min((needs for _, needs in options), key=_bytes, default=frozenset(sources))
            for operand in least:
                del tiled[operand]
                call = self.maker[term]
                self.whole[operand] = Obstacle(operand, call, f"{call.name} mixes its rows")
            if (rows := {rows for rows, needs in options if needs <= least}) and term not in self.whole:
                tiled[term] = rows
        crossing = self._crossing()
        return [term for term in tiled if term not in crossing]

    def _options(self, term: Term, tiled: dict[Term, set[Rows]]) -> Iterator[tuple[Rows, frozenset[Term]]]:
        """Yield each way to tile `term`, with the tiled operands that would have to be whole for it."""
        for length, (dim, size) in itertools.product(self.lengths, enumerate(term.shape)):
            for split in splits_in(length, dim, size, self.outers):
                for strategy in rules.strategies(term, split, lambda dim, size: ()):
                    reads = list(itertools.zip_longest(term.operands, strategy.placements))
                    if any(placement and operand in self.data for operand, placement in reads):
                        needs = (t for t, where in reads if t in tiled and (length, where) not in tiled[t])
                        yield (length, split), frozenset(needs)

    def _crossing(self) -> set[Term]:
        """The narrow terms that a later stretch reads, which it would otherwise have to compute again."""
        stretch, numbers = 0, dict[Term, int]()
        for call in self.reading.calls:
            if not call.is_movable and not call.is_query and not self.data.isdisjoint(call.operands):
                stretch += 1
            numbers |= dict.fromkeys(call.makes, stretch)
        return {
            term
            for term, number in numbers.items()
            if term.elements <= self.hidden.elements and any(numbers[u] > number for u in self.users[term])
        }


def _bytes(terms: Iterable[Term]) -> int:
    return sum(term.bytes for term in terms)
