"""Finding the chains worth tiling: values that widen, stay wide for a while, and narrow again."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fxstruct._regions.operators import DENSE_MATMULS
from fxstruct._sizes import Size
from fxstruct._tiling import rules
from fxstruct._tiling.propagate import Tiled, Untileable, tile_terms
from fxstruct._tiling.reading import GraphReading, NodeCall
from fxstruct._tiling.terms import Term, ancestry

# Times smaller than the smallest large value: where the search for longer chains stops.
_CHAIN_SEARCH_RANGE = 1024
# Times narrower than a chain: the values between it and its loss that join its loop, and the ends at
# which it stops growing.
_LOSS_NARROWING, _ENOUGH_NARROWING = 16, 32
_LOOKUPS = ("index", "index_select", "embedding")


def widens(term: Term) -> bool:
    """Whether `term` is much larger than the data it is made from. A weight's cast or transpose is not."""
    sizes = [operand.distinct for operand in term.operands]
    if term.name in DENSE_MATMULS:
        source = min(sizes[-2:])
    elif term.name in _LOOKUPS:
        source = max(sizes[1:])
    else:
        source = sum(sizes) if term.name in ("cat", "stack") else max(sizes, default=0)
    return not term.is_view and term.elements >= 2 * source


class ChainPart(NamedTuple):
    """A program that replaces some calls, and goes where the last of them was."""

    tiled: Tiled
    results: list[Term]
    after: NodeCall


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    wide: list[Term]
    calls: list[NodeCall]  # that the pieces replace
    pieces: list[ChainPart]

    @property
    def rows(self) -> int:
        return min(piece.tiled.rows for piece in self.pieces)

    @property
    def first_call(self) -> NodeCall:
        return next(call for call in self.calls if self.wide[0] in call.makes)


class Obstacle(NamedTuple):
    """Why a wide value stays whole."""

    term: Term
    call: NodeCall
    cause: str


class ChainFinder:
    lengths: Sequence[Size] = ()  # of the axes to tile along, if that is settled

    def __init__(self, reading: GraphReading, smallest_bytes: int) -> None:
        self.reading, self.smallest_bytes = reading, smallest_bytes
        self.maker = {term: call for call in reading.calls for term in call.makes}
        self.users: dict[Term, list[Term]] = defaultdict(list)
        self.whole: dict[Term, Obstacle] = {}
        for term, call in reading.aliased.items():
            self.whole[term] = Obstacle(term, call, f"{call.name} writes to it in place")
        for call in reading.calls:
            if not call.is_movable and not call.is_query:
                cause = "it is returned" if call.node.op == "output" else f"{call.name} cannot run in tiles"
                self.whole |= {term: Obstacle(term, call, cause) for term in call.operands}
            for term in call.makes:
                for operand in term.operands:
                    self.users[operand].append(term)
                    if not rules.has_rule(term):
                        self.whole[operand] = Obstacle(operand, call, f"{term.name} has no rule for tiles")
        self.tileable = [term for term in self.maker if rules.has_rule(term)]
        self.data = set(self._wide(0, ()))  # what is not made from weights alone

    def _wide(self, elements: int, excluded: Collection[Term]) -> dict[Term, None]:
        wide: dict[Term, None] = {}
        for term in self.tileable:
            is_large = term.elements >= elements and term not in excluded
            if is_large and (any(operand in wide for operand in term.operands) or widens(term)):
                wide[term] = None
        return wide

    def find(self) -> list[Chain]:
        """Return the chains of the graph.

        The size that counts as wide is halved in each round. A longer chain replaces those inside it only if
        it halves what stays whole, and keeps half of their rows.
        """
        large = [term.elements for term in self.data if term.bytes >= self.smallest_bytes]
        found: list[tuple[Chain, int]] = []
        tried: set[frozenset[Term]] = set()
        for power in range(int(math.log2(max(large))), -1, -1) if large else ():
            for wide in self._connected(self._wide(2**power, self.whole)):
                members, border = frozenset(wide), self._border(wide)
                width = max(term.elements for term in wide)
                inside = [entry for entry in found if not members.isdisjoint(entry[0].wide)]
                bar = max((old for _, old in inside), default=width)
                is_large = max(term.bytes for term in wide) >= self.smallest_bytes
                is_large &= not inside or (4 * bar >= self.smallest_bytes and _ENOUGH_NARROWING * bar > width)
                if is_large and 2 * border <= bar and members not in tried:
                    tried.add(members)
                    chain = self._chain(wide, [other for other, _ in found if other not in dict(inside)])
                    if chain and all(2 * chain.rows >= old.rows for old, _ in inside):
                        found = [*(entry for entry in found if entry not in inside), (chain, border)]
            if 2**power * _CHAIN_SEARCH_RANGE < min(large):
                break
        return [chain for chain, _ in found]

    def _connected(self, wide: dict[Term, None]) -> Iterator[list[Term]]:
        """Yield the groups of wide terms that are linked by an operator."""
        left = dict(wide)
        while left:
            group = [left.popitem()[0]]
            for term in group:
                siblings = (operand for user in self.users[term] for operand in user.operands)
                for neighbour in (*term.operands, *self.users[term], *siblings):
                    if neighbour in left:
                        del left[neighbour]
                        group.append(neighbour)
            yield sorted(group, key=lambda term: term.number)

    def _border(self, wide: Sequence[Term]) -> int:
        """The elements that go into the chain, or that come out of it, whichever are more."""
        members = set(wide)
        results = {user for term in wide for user in self.users[term]} - members
        sources = ({operand for term in wide for operand in term.operands} - members) & self.data
        return max(sum(term.elements for term in results), *(term.distinct for term in sources), 1)

    def _narrow_calls(self, wide: Sequence[Term]) -> set[NodeCall]:
        """The calls on narrow values that lead from the chain back into it, or on to a scalar."""
        members, limit = set(wide), max(term.elements for term in wide) // _LOSS_NARROWING
        reached = [*dict.fromkeys(user for term in wide for user in self.users[term] if user not in members)]
        for term in reached:
            for user in self.users[term] if term.elements <= limit else ():
                if user.elements <= limit and rules.has_rule(user) and user not in reached:
                    reached.append(user)
        ends = [*wide, *(term for term in reached if term.rank == 0 and term.requires_grad)]
        within = members.union(reached)
        path = ancestry(ends, lambda term: term not in within)
        return {self.maker[term] for term in path if term in within}

    def _chain(self, wide: list[Term], others: Sequence[Chain]) -> Chain | None:
        """Return the chain that tiles `wide`, or None if it overlaps `others` or cannot be tiled."""
        members, taken = set(wide), {call for other in others for call in other.calls}
        movable = [call for call in self.reading.calls if call.is_movable]
        core = {call for call in movable if not members.isdisjoint((*call.makes, *call.operands))}
        if not taken.isdisjoint(core):
            return None
        calls = core | self._narrow_calls(wide) - taken
        made = {term for call in calls for term in call.makes}
        # Unpacking a tuple, or a cast that does nothing, makes no term and goes with its operand.
        calls |= {call for call in movable if not call.makes and made.intersection(call.operands)}
        try:
            pieces = self._pieces(members, calls, made)
        except Untileable as error:
            call = self.maker.get(error.term) or self.reading.overwritten_at[error.term]
            cause = f"{call.name} needs all of it at once"
            self.whole.setdefault(wide[0], Obstacle(max(wide, key=lambda term: term.bytes), call, cause))
            return None
        ordered = sorted(calls, key=lambda call: call.position)
        return Chain(wide, ordered, pieces) if pieces else None

    def _pieces(self, wide: set[Term], calls: set[NodeCall], made: set[Term]) -> list[ChainPart]:
        """Return the programs that replace `calls`.

        The calls are put off until another call needs one of their results, and a piece is placed there.
        """
        reading = self.reading
        readers = [call for call in reading.calls if call not in calls and not call.is_query]
        wanted = {term for call in readers for term in call.operands if term in made and term not in wide}
        given = {term for term in reading.locations if term not in made and not self._is_broadcast(term)}

        def piece(results: list[Term], after: NodeCall) -> ChainPart:
            tiled = tile_terms(results, wide, given, self.lengths)
            for source in tiled.inputs:
                writer = reading.overwritten_at.get(source)
                if writer and writer not in calls and writer.position <= after.position:
                    raise Untileable(source)
                if source not in given:
                    raise Untileable(results[0])
            return ChainPart(tiled, results, after)

        pieces, waiting, last = [], list[Term](), reading.calls[0]
        for call in reading.calls:
            if call in calls:
                waiting += (term for term in call.makes if term in wanted)
                last = call
            elif not call.is_query and any(term in waiting for term in call.operands):
                pieces.append(piece(waiting, last))
                given.update(waiting)
                waiting = []
        return pieces

    def _is_broadcast(self, term: Term) -> bool:
        """Whether this view repeats a tensor of the graph, so that each tile should make it itself."""
        return term.is_view and term.distinct < term.elements and term.operands[0] in self.reading.locations
