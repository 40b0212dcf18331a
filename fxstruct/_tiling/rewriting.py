"""Putting tiled chains into their graph, in place of the calls that they stand for."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from fxstruct._compat import torch_sizes
from fxstruct._model.sizes import expression
from fxstruct._tiling.chains import Chain, Piece
from fxstruct._tiling.function import Launcher
from fxstruct._tiling.module import TiledChain, symbols_of
from fxstruct._tiling.program import Program
from fxstruct._tiling.reading import Call, Reading
from fxstruct._tiling.terms import Term

_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "source_fn_stack")
_VALUE_KEYS = ("val", "example_value", "tensor_meta", "unbacked_bindings")


class DeferredOutput(NamedTuple):
    """An output that the graph no longer computes. It returns the program's operands after its own outputs."""

    positions: list[int]
    program: Program
    symbols: list[sympy.Symbol]
    operands: range  # where the tensors, and then the sizes, are among the outputs
    wide_bytes: int


def rewrite(chains: Sequence[Chain], launcher_for: Callable[[Chain], Launcher]) -> list[DeferredOutput]:
    """Changes the graphs that the chains were read from."""
    deferred = []
    for reading in dict.fromkeys(chain.reading for chain in chains):
        own = [chain for chain in chains if chain.reading is reading]
        deferred += _Rewriter(reading, own).rewrite(launcher_for)
    return deferred


class _Rewriter:
    def __init__(self, reading: Reading, chains: Sequence[Chain]) -> None:
        self.reading, self.chains, self.graph = reading, chains, reading.owner.graph
        self.replaced = {call.node for chain in chains for call in chain.calls}
        self.computed: dict[Term, fx.Node] = {}

    def rewrite(self, launcher_for: Callable[[Chain], Launcher]) -> list[DeferredOutput]:
        pieces = [(chain, piece) for chain in self.chains for piece in chain.pieces]
        for chain, piece in sorted(pieces, key=lambda pair: pair[1].after.position):
            self._insert(chain, piece, launcher_for(chain))
        deferred = [self._defer(chain, piece) for chain in self.chains for piece in chain.deferred]
        for call in self.reading.calls:
            if call.is_query and not self.replaced.isdisjoint(call.reads):
                self._answer(call)
            elif call.node not in self.replaced:
                self._rewire(call)
        for node in reversed(list(self.graph.nodes)):
            if node in self.replaced:
                self.graph.erase_node(node)
        self.reading.owner.recompile()
        return deferred

    def _insert(self, chain: Chain, piece: Piece, launcher: Launcher) -> None:
        owner, after = self.reading.owner, piece.after
        name = next(name for i in range(2**20) if not hasattr(owner, name := f"tiled_{i}"))
        has_grad = not after.has_grad and any(term.requires_grad for term in piece.results)
        owner.add_submodule(name, TiledChain(piece.tiled, launcher, has_grad))
        # It is in the regions of its place, and is reported under the module that starts it.
        meta = {key: value for key, value in after.node.meta.items() if key not in _VALUE_KEYS}
        meta |= {key: value for key, value in chain.first_call.node.meta.items() if key in _ORIGIN_KEYS}
        with self.graph.inserting_before(after.node):
            node = self.graph.call_module(name, tuple(self._operands(piece)))
            results = [
                self.graph.call_function(operator.getitem, (node, i)) for i in range(len(piece.results))
            ]
        for new in (node, *results):
            new.meta.update(meta)
        for term, result in zip(piece.results, results, strict=True):
            self.computed[term] = result
            if isinstance(home := self.reading.homes.get(term), tuple) and home[1] is None:
                result.meta.update({key: value for key, value in home[0].meta.items() if key in _VALUE_KEYS})

    def _defer(self, chain: Chain, piece: Piece) -> DeferredOutput:
        output = piece.after.node
        values: Any = output.args[0]
        positions = [i for i, node in enumerate(values) if piece.after.reads.get(node) == piece.results]
        with self.graph.inserting_before(output):
            operands = self._operands(piece)
        output.args = ((*(None if i in positions else node for i, node in enumerate(values)), *operands),)
        return DeferredOutput(
            positions,
            piece.tiled.program,
            symbols_of(piece.tiled),
            range(len(values), len(values) + len(operands)),
            min(term.bytes for term in chain.wide),
        )

    def _operands(self, piece: Piece) -> list[fx.Node]:
        return [*map(self._node_of, piece.tiled.inputs), *map(self._size, symbols_of(piece.tiled))]

    def _node_of(self, term: Term) -> fx.Node:
        if term in self.computed:
            return self.computed[term]
        if isinstance(home := self.reading.homes[term], str):
            return self.graph.get_attr(home)
        node, part = home
        return node if part is None else self.graph.call_function(operator.getitem, (node, part))

    def _size(self, symbol: sympy.Symbol) -> fx.Node:
        for call in self.reading.calls:
            if call.node in self.replaced:
                continue
            if isinstance(call.value, torch.SymInt) and expression(call.value) == symbol:
                return call.node
            for dim, size in enumerate(call.value.shape if isinstance(call.value, Tensor) else ()):
                if expression(size) == symbol:
                    return self.graph.call_function(torch.ops.aten.sym_size.int, (call.node, dim))
        raise LookupError(f"nothing in the graph has the size {symbol}")

    def _answer(self, call: Call) -> None:
        """A question about the shape of a value that no longer exists."""

        def answer(value: Any) -> Any:
            if not isinstance(size := expression(value), sympy.Expr):
                return size
            tracer = fx.proxy.GraphAppendingTracer(self.graph)
            known = {symbol: fx.Proxy(self._size(symbol), tracer) for symbol in size.free_symbols}
            return torch_sizes.evaluate(size, known).node

        with self.graph.inserting_before(call.node):
            if isinstance(call.value, torch.Size):
                value = self.graph.call_function(torch.Size, (list(map(answer, call.value)),))
            else:
                value = answer(call.value)
        self.replaced.add(call.node)
        for user in list(call.node.users):
            _substitute(user, {call.node: value})

    def _rewire(self, call: Call) -> None:
        new: dict[fx.Node, Any] = {}
        with self.graph.inserting_before(call.node):
            for source, terms in call.reads.items():
                is_gone = source in self.replaced or any(term in self.computed for term in terms)
                if is_gone and terms and source in call.node.all_input_nodes:
                    nodes = tuple(map(self._node_of, terms))
                    new[source] = nodes[0] if isinstance(self.reading.env[source], Tensor) else nodes
        if new:
            _substitute(call.node, new)


def _substitute(node: fx.Node, new: dict[fx.Node, Any]) -> None:
    node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda source: new.get(source, source))
