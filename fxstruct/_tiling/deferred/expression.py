"""What a deferred tensor stands for, how one more call extends it, and how it is computed."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_modes
from fxstruct._errors import logger
from fxstruct._regions.operators import DENSE_MATMULS
from fxstruct._tiling import rules
from fxstruct._tiling.chains import widens
from fxstruct._tiling.deferred.calls import CACHED_CALLS, FakeCall
from fxstruct._tiling.deferred.policy import Policy, Start
from fxstruct._tiling.deferred.sources import Source
from fxstruct._tiling.program import Program
from fxstruct._tiling.propagate import tile_terms
from fxstruct._tiling.terms import Arguments, Term, ancestry, mapped

aten = torch.ops.aten


class LazyExpression(NamedTuple):
    """The term that a deferred tensor stands for, and the real tensors that it is computed from."""

    term: Term
    wide: frozenset[Term]
    sources: Mapping[Term, Source]
    starts: frozenset[Start]
    policy: Policy


MAX_LAZY_TERMS = 96  # an expression that never narrows is computed before it grows without bound


def extend(
    call: FakeCall, operands: Sequence[LazyExpression | Tensor], policy: Policy, start: Start
) -> list[LazyExpression] | None:
    """Return an expression for each result of `call`, or None if it should be made on whole tensors."""
    pairs = list(zip(call.operands, operands, strict=True))
    own = {term: operand.term for term, operand in pairs if isinstance(operand, LazyExpression)}
    arguments: dict[int, Arguments] = {}  # the results of one operator go on sharing theirs
    for term in call.terms:
        if term not in own:
            given = mapped(term.arguments, lambda value: own[value] if isinstance(value, Term) else value)
            own[term] = dataclasses.replace(term, arguments=arguments.setdefault(id(term.arguments), given))
    made = [own[result.term] for result in call.results]
    history = ancestry(made)
    # A residual stream would hold all its summands.
    if len(history) > MAX_LAZY_TERMS + len(made) or sum(map(_adds_a_whole_tensor, history)) > 1:
        return None
    earlier = [operand for operand in operands if isinstance(operand, LazyExpression)]
    wide = _wide(history, frozenset().union(*(expr.wide for expr in earlier)), policy.wide_bytes)
    if not wide:
        return None
    sources = {term: source for expr in earlier for term, source in expr.sources.items()}
    for term, operand in pairs:
        if isinstance(operand, Tensor) and term in own and term.op is None:
            sources[own[term]] = Source(operand)
    starts = frozenset().union(*(expr.starts for expr in earlier)) or frozenset({start})
    return [LazyExpression(term, wide, sources, starts, policy) for term in made]


def after_write(before: LazyExpression, written: LazyExpression) -> LazyExpression:
    """Return `written` as a view if `before` was one, since autograd treats writes to a view differently."""
    if not before.term.op.is_view:
        return written
    term = written.term
    view = Term(term.example, aten.alias.default, {"self": term}, requires_grad=term.requires_grad)
    return written._replace(term=view, wide=written.wide | {view})


def _adds_a_whole_tensor(term: Term) -> bool:
    given = [operand for operand in term.operands if operand.op is None] if term.name == "add" else []
    return any(t.elements == term.elements > 1 and 0 not in t.example.stride() for t in given)


def _wide(history: Sequence[Term], known: frozenset[Term], wide_bytes: int) -> frozenset[Term]:
    """Return the terms that must never be whole: `known`, those that widen, and those that stay wide."""
    wide = set(known)
    for term in history:
        if term in wide or not rules.has_rule(term):
            continue
        if wide.isdisjoint(term.operands):
            is_wide = term.bytes >= wide_bytes and widens(term)
        else:
            widest, first = max(t.elements for t in wide), min(wide, key=lambda t: t.number)
            # A product ends a chain that began with a product or an embedding, but not one over graph edges.
            ends = term.name in DENSE_MATMULS and first.name in (*DENSE_MATMULS, "embedding")
            is_wide = 2 * term.elements > widest or (term.bytes >= wide_bytes and not ends)
        if is_wide:
            wide.add(term)
    return frozenset(wide)


@dataclasses.dataclass(frozen=True)
class _ChainKey:
    """Equal for chains that differ only in their sources. Terms from one dry run share their example."""

    structure: tuple[object, ...]
    terms: Sequence[Term] = dataclasses.field(compare=False)
    results: Sequence[Term] = dataclasses.field(compare=False)
    wide: Collection[Term] = dataclasses.field(compare=False)


def tiled_program(results: Sequence[Term], wide: Collection[Term]) -> tuple[Program, list[Term]] | None:
    """Return a program in which no `wide` term is whole, and its inputs. None if there is no such program."""
    terms = ancestry(results)
    position = {term: index for index, term in enumerate(terms)}.__getitem__
    structure = [(id(t.example), id(t.op), t in wide, *map(position, t.operands)) for t in terms]
    found = _tile(_ChainKey((*structure, *map(position, results)), terms, results, wide))
    return found and (found[0], [terms[index] for index in found[1]])


@functools.lru_cache(CACHED_CALLS)
def _tile(chain: _ChainKey) -> tuple[Program, list[int]] | None:
    try:
        tiled = tile_terms(chain.results, chain.wide)
        return tiled.program, list(map(chain.terms.index, tiled.inputs))
    except Exception as error:  # deciding never raises, since the whole tensor will do
        logger.debug("%s cannot be tiled: %r", chain.results, error)
        return None


def evaluate(
    results: Sequence[Term],
    read: Callable[[Term], Tensor],
    views: Mapping[Term, Callable[[Mapping[Term, Tensor]], Tensor]],
) -> dict[Term, Tensor]:
    """Compute `results` whole, with the plain model's operators. `views` says how to take some of them."""
    terms = ancestry(results, views.__contains__)
    last_reader = {operand: term for term in terms for operand in term.operands}
    values: dict[Term, Tensor] = {}
    with torch_modes.no_autocast():  # the terms hold their casts
        for term in terms:
            if term in views:
                values[term] = views[term](values)
            elif term.op is None:
                values[term] = read(term)
            elif term.part is None:
                values[term] = _run(term, values)
            elif term not in values:
                siblings = [t for t in terms if t.arguments is term.arguments and t not in views]
                parts = _run(term, values)
                values |= {sibling: parts[sibling.part] for sibling in siblings}
                del parts
            for operand in term.operands:
                if last_reader[operand] is term and operand not in results:
                    values.pop(operand, None)
    return values


def _run(term: Term, values: Mapping[Term, Tensor]) -> Any:
    arguments = mapped(term.arguments, lambda value: values[value] if isinstance(value, Term) else value)
    if term.op in (aten.view.default, aten._unsafe_view.default) and not arguments["self"].is_contiguous():
        return arguments["self"].reshape(arguments["size"])  # a kernel may choose another layout than a fake
    return term.op(**arguments)
