"""What a deferred tensor stands for, and how one more call extends it."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_pytree, torch_tensors
from fxstruct._config import MAX_LAZY_TERMS
from fxstruct._deferred.sources import Source
from fxstruct._errors import logger
from fxstruct._regions.operators import DENSE_MATMULS
from fxstruct._tape.geometry import needing_grad
from fxstruct._tiling import rules
from fxstruct._tiling.chains import widens
from fxstruct._tiling.function import EagerLauncher, run_program
from fxstruct._tiling.lowering import Lowering, storage_of
from fxstruct._tiling.propagate import Tiled, tile_terms
from fxstruct._tiling.terms import Term, ancestry, leaf

_thread = threading.local()


@dataclasses.dataclass(eq=False)
class Policy:
    """What to defer, and how finely to tile it."""

    wide_bytes: int
    launcher: EagerLauncher
    widths: list[int] = dataclasses.field(default_factory=list)  # the bytes of each chain that it started
    declined: set[int] = dataclasses.field(default_factory=set)  # the bytes of results that were too small
    is_active: bool = False  # the forward is still running, and its writes are seen
    follow: Callable[[list[Tensor]], None] | None = None  # is shown what is computed after forward


class LazyExpression(NamedTuple):
    """The term that a deferred tensor stands for, and the real tensors that it is computed from."""

    term: Term
    wide: frozenset[Term]
    sources: Mapping[Term, Source]
    policy: Policy

    def whole(self) -> Tensor:
        """Compute the tensor with the plain model's operators, and with its autograd graph."""
        return self.run(tile_terms([self.term], ()))[0]

    def run(self, tiled: Tiled, inputs: Sequence[Tensor] | None = None) -> list[Tensor]:
        with torch_tensors.no_torch_function(), torch.inference_mode(False), torch.enable_grad():
            inputs = inputs or [self.sources[term].read(not self.policy.is_active) for term in tiled.inputs]
            results = run_program(tiled.program, inputs, {}, self.policy.launcher)
        if self.policy.follow:
            self.policy.follow(results)
        return results


class FakeResult(NamedTuple):
    """One tensor that a call returns or writes."""

    expr: LazyExpression
    same_as: int | None  # the operand that it is
    view_of: int | None  # the operand whose memory it shares


class FakeCall(NamedTuple):
    value: Any  # with fakes for tensors
    results: dict[int, FakeResult]  # by the id of a fake
    written: list[int]  # operands


def run_on_fakes(
    function: Callable[..., Any],
    arguments: tuple[Sequence[Any], Mapping[str, Any]],
    operands: Sequence[tuple[Tensor, LazyExpression | Tensor]],
    policy: Policy,
) -> FakeCall | None:
    """Run a call on fakes. `operands` pairs each of its tensors with an expression or a real value.

    None says that the call must be made for real, which also raises whatever is wrong with it.
    """
    if not hasattr(_thread, "fake_mode"):
        _thread.fake_mode = torch_fakes.FakeTensorMode()
    given = [value for _, value in operands]
    counter = _row_counter(arguments[0][1]) if function is Tensor.__getitem__ else None
    with torch_tensors.no_torch_function(), torch_fakes.running_on_fakes(_thread.fake_mode):
        fakes = [_fake_like(value) for value in given]
        terms = [_term_of(value, fake, value is counter) for value, fake in zip(given, fakes, strict=True)]
        fake_of = {id(tensor): fake for (tensor, _), fake in zip(operands, fakes, strict=True)}
        lowering = Lowering(list(zip(fakes, terms, strict=True)))
        try:
            value = lowering.run(
                function, *torch_pytree.tree_map_only(Tensor, lambda t: fake_of[id(t)], arguments)
            )
        except Exception as error:
            logger.debug("%s cannot be deferred: %r", function, error)
            return None
        tensors = [t for t in (*torch_pytree.tree_leaves(value), *lowering.written) if isinstance(t, Tensor)]
        made = [lowering.result(tensor) for tensor in tensors]
    history = ancestry(made)
    if not lowering.is_exact or not made or len(history) > MAX_LAZY_TERMS or any(map(_is_unfit, history)):
        return None
    if sum(map(_adds_a_whole_tensor, history)) > 1:  # a residual stream, which would hold all its summands
        return None
    exprs = [value for value in given if isinstance(value, LazyExpression)]
    wide = _wide(history, frozenset().union(*(expr.wide for expr in exprs)), policy.wide_bytes)
    if not wide:
        return None
    sources = {term: source for expr in exprs for term, source in expr.sources.items()}
    with torch_tensors.no_torch_function():
        for term, operand in zip(terms, given, strict=True):
            if isinstance(operand, Tensor) and term.op is None:
                sources[term] = Source(operand)
    positions = {id(fake): index for index, fake in enumerate(fakes)}
    results = {}
    for tensor, term in zip(tensors, made, strict=True):
        base = next((i for i, fake in enumerate(fakes) if storage_of(fake) == storage_of(tensor)), None)
        expr = LazyExpression(term, wide, sources, policy)
        results[id(tensor)] = FakeResult(expr, positions.get(id(tensor)), base)
    return FakeCall(value, results, [positions[id(fake)] for fake in lowering.written])


def _row_counter(index: object) -> Tensor | None:
    """Return the first index of `matrix[arange(rows), columns]`, recognised by its values, or None."""
    rows = index[0] if isinstance(index, tuple) and len(index) == 2 else None
    if type(rows) is not Tensor or rows.dim() != 1 or rows.dtype is not torch.int64:
        return None
    return rows if torch.equal(rows, torch.arange(len(rows), device=rows.device)) else None


def _term_of(value: LazyExpression | Tensor, fake: Tensor, counts_rows: bool) -> Term:
    if counts_rows:
        return Term(fake, torch.ops.aten.arange.default, {"end": len(fake), "device": fake.device})
    return value.term if isinstance(value, LazyExpression) else leaf(fake)


def _fake_like(value: LazyExpression | Tensor) -> Tensor:
    example = value.term.example if isinstance(value, LazyExpression) else value
    fake = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)
    if not (value.term if isinstance(value, LazyExpression) else value).requires_grad:
        return fake
    with torch.enable_grad():
        return needing_grad(fake)


def _is_unfit(term: Term) -> bool:
    """Whether `term` must run at once: it draws random numbers, or moves a tensor to free a device."""
    if term.op is None:
        return False
    moves = term.name == "_to_copy" and term.example.device != term.operands[0].example.device
    return (moves and term.elements > 1) or torch.Tag.nondeterministic_seeded in term.op.tags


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
