"""Writing a graph again, with tiled chains in place of the calls that they stand for."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_fakes
from fxstruct._sizes import Size, expression
from fxstruct._structure import tensors_in
from fxstruct._tiling.chains import Chain, Piece
from fxstruct._tiling.function import Launcher
from fxstruct._tiling.module import TiledChain, symbols_of
from fxstruct._tiling.program import Program
from fxstruct._tiling.reading import GraphReading, NodeCall
from fxstruct._tiling.terms import Term, gradient_path
from fxstruct._tiling.tying import look_up_and_pass_on, lookup_in

_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "source_fn_stack")
_VALUE_KEYS = ("val", "example_value", "tensor_meta", "unbacked_bindings")


class DeferredOutput(NamedTuple):
    """An output that the graph no longer computes. It returns the program's operands after its outputs."""

    positions: list[int]
    program: Program
    symbols: list[sympy.Symbol]
    operands: range  # where the tensors, and then the sizes, are among the outputs
    wide_bytes: Size
    is_read: bool  # the graph computes other results from it, in tiles


class Rewritten(NamedTuple):
    graph: fx.Graph
    added: dict[str, nn.Module]  # the submodules that are new or replaced
    deferred: list[DeferredOutput]


def rewrite(reading: GraphReading, chains: Sequence[Chain], launcher: Launcher) -> Rewritten:
    """Return a copy of the graph that was read, with `chains` tiled."""
    writer = _GraphWriter(reading, [chain for chain in chains if chain.reading is reading], launcher)
    for call in reading.calls:
        writer.write(call)
    for name, region in reading.regions.items():
        if (body := rewrite(region, chains, launcher)).added:
            writer.added[name] = as_module(region.owner, body)
    return Rewritten(writer.graph, writer.added, writer.deferred)


def as_module(original: fx.GraphModule, rewritten: Rewritten) -> fx.GraphModule:
    """A module beside `original`, with all that a compiler has noted on that."""
    paths = (str(node.target) for node in rewritten.graph.nodes if node.op in ("get_attr", "call_module"))
    attributes = {path: rewritten.added.get(path) or operator.attrgetter(path)(original) for path in paths}
    module = fx.GraphModule(attributes, rewritten.graph)
    module.meta.update(original.meta)
    vars(module).update({name: value for name, value in vars(original).items() if name not in vars(module)})
    return module


class _GraphWriter:
    def __init__(self, reading: GraphReading, chains: Sequence[Chain], launcher: Launcher) -> None:
        self.reading, self.chains, self.launcher = reading, chains, launcher
        self.replaced = {call.node for chain in chains for call in chain.calls}
        self.pieces = {piece.after: (chain, piece) for chain in chains for piece in chain.pieces}
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        self.computed: dict[Term, fx.Node] = {}
        self.passed_on: dict[Term, fx.Node] = {}  # tied weights, as they come out of their lookups
        self.added: dict[str, nn.Module] = {}
        self.deferred: list[DeferredOutput] = []

    def write(self, call: NodeCall) -> None:
        if call in self.pieces:
            self._write_piece(*self.pieces[call])
        elif call.is_query and not self.replaced.isdisjoint(call.reads):
            self.copies[call.node] = self._answer(call.value)
        elif call.node.op == "output" and any(chain.deferred for chain in self.chains):
            self._write_deferring_output(call)
        elif call.node not in self.replaced and (lookup := lookup_in(call)) and self._is_tied(lookup, call):
            self._write_tied_lookup(call, lookup)
        elif call.node not in self.replaced:
            operands = {source: self._operand(call, source) for source in call.reads}
            copy = self.copies[call.node] = self.graph.node_copy(call.node, operands.get)
            vars(copy).update({name: v for name, v in vars(call.node).items() if name not in vars(copy)})

    def _is_tied(self, lookup: Term, call: NodeCall) -> bool:
        weight = lookup.operands[0]
        later = (piece for _, piece in self.pieces.values() if piece.after.position > call.position)
        return weight not in self.reading.overwritten_at and any(weight in p.tiled.inputs for p in later)

    def _write_tied_lookup(self, call: NodeCall, lookup: Term) -> None:
        weight, ids = lookup.operands
        arguments = (self._tiled_input(weight), self._node_of(ids), lookup.get("padding_idx"))
        both = self.graph.call_function(look_up_and_pass_on, arguments)
        rows, self.passed_on[weight] = (self.graph.call_function(operator.getitem, (both, i)) for i in (0, 1))
        for node in (both, self.passed_on[weight]):
            node.meta.update({key: value for key, value in call.node.meta.items() if key not in _VALUE_KEYS})
        rows.meta.update(call.node.meta)
        self.copies[call.node] = rows

    def _tiled_input(self, term: Term) -> fx.Node:
        return self.passed_on.get(term) or self._node_of(term)

    def _operand(self, call: NodeCall, source: fx.Node) -> Any:
        terms = call.reads[source]
        if source not in self.replaced and self.computed.keys().isdisjoint(terms):
            return self.copies[source]
        nodes = tuple(map(self._node_of, terms))
        return nodes[0] if isinstance(self.reading.env[source], Tensor) else nodes

    def _write_piece(self, chain: Chain, piece: Piece) -> None:
        names = (f"tiled_{index}" for index in itertools.count(len(self.added)))
        name = next(
            name for name in names if name not in self.added and not hasattr(self.reading.owner, name)
        )
        has_grad = not piece.after.has_grad and any(term.requires_grad for term in piece.results)
        self.added[name] = TiledChain(piece.tiled, self.launcher, has_grad)
        # It is in the regions of its place, and is reported under the module that starts it.
        meta = {key: value for key, value in piece.after.node.meta.items() if key not in _VALUE_KEYS}
        meta |= {key: value for key, value in chain.first_call.node.meta.items() if key in _ORIGIN_KEYS}
        last = next(iter(reversed(self.graph.nodes)))
        node = self.graph.call_module(name, tuple(self._operands(piece)))
        for index, term in enumerate(piece.results):
            result = self.computed[term] = self.graph.call_function(operator.getitem, (node, index))
            if isinstance(found := self.reading.locations.get(term), tuple) and found[1] is None:
                result.meta.update({key: value for key, value in found[0].meta.items() if key in _VALUE_KEYS})
        for new in itertools.takewhile(lambda other: other is not last, reversed(self.graph.nodes)):
            new.meta.update(meta)

    def _write_deferring_output(self, call: NodeCall) -> None:
        sources: Any = call.node.args[0]
        extra: list[fx.Node] = []
        for piece in (piece for chain in self.chains for piece in chain.deferred):
            positions = [index for index, node in enumerate(sources) if call.reads.get(node) == piece.results]
            start = len(sources) + len(extra)
            extra += self._operands(piece)
            trained = [term for term in piece.tiled.inputs if term.requires_grad]
            if trained and not self._has_backward():  # only a graph with a backward is planned and measured
                smallest = piece.tiled.inputs.index(min(trained, key=lambda term: term.bytes))
                index = start - len(sources) + smallest
                extra[index] = self.graph.call_function(torch.clone, (extra[index],))
            operands = range(start, len(sources) + len(extra))
            # Two bytes an element, so that what is cast down on the way to the output is wide as well.
            wide_bytes = 2 * math.prod(piece.results[0].shape)
            program, symbols = piece.tiled.program, symbols_of(piece.tiled)
            narrow = (term for chain in self.chains for other in chain.pieces for term in other.results)
            is_read = piece.results[0] in gradient_path(narrow)
            self.deferred.append(DeferredOutput(positions, program, symbols, operands, wide_bytes, is_read))
        gone = {position for output in self.deferred for position in output.positions}
        kept = fx.map_arg(
            [None if i in gone else s for i, s in enumerate(sources)], lambda s: self._operand(call, s)
        )
        self.graph.output((*kept, *extra)).meta.update(call.node.meta)

    def _has_backward(self) -> bool:
        """Whether the new graph computes anything that needs a gradient, beside views of its inputs."""
        kept = (
            c for c in self.reading.calls if c.node.op.startswith("call_") and c.node not in self.replaced
        )
        computing = (call for call in kept if not call.makes or not all(term.is_view for term in call.makes))
        results = (tensor for call in computing for tensor in tensors_in(call.value))
        return bool(self.pieces) or any(tensor.requires_grad for tensor in results)

    def _operands(self, piece: Piece) -> list[fx.Node]:
        node_of = self._node_of if piece.after.node.op == "output" else self._tiled_input
        return [*map(node_of, piece.tiled.inputs), *map(self._size, symbols_of(piece.tiled))]

    def _node_of(self, term: Term) -> fx.Node:
        if term in self.computed:
            return self.computed[term]
        if isinstance(found := self.reading.locations[term], str):
            return self.graph.get_attr(found)
        node: fx.Node = self.copies[found[0]]
        if isinstance(self.reading.env[found[0]], torch.SymFloat):
            # A product, because Dynamo makes a constant of a float that has no arithmetic done with it.
            one = self.graph.call_function(torch.ones, ((),), {"dtype": torch.float64, "device": "cpu"})
            return self.graph.call_function(operator.mul, (one, node))
        return node if found[1] is None else self.graph.call_function(operator.getitem, (node, found[1]))

    def _size(self, symbol: sympy.Symbol) -> fx.Node:
        for original, node in self.copies.items():
            value = self.reading.env[original]
            if isinstance(value, torch.SymInt) and isinstance(node, fx.Node) and expression(value) == symbol:
                return node
            for dim, size in enumerate(value.shape if isinstance(value, Tensor) else ()):
                if expression(size) == symbol:
                    return self.graph.call_function(torch.ops.aten.sym_size.int, (node, dim))
        raise LookupError(f"nothing in the graph has the size {symbol}")

    def _answer(self, value: Any) -> Any:
        """Return a constant or a node for a size that was read from a tensor that is now tiled."""
        if isinstance(value, torch.Size):
            return self.graph.call_function(torch.Size, (list(map(self._answer, value)),))
        if not isinstance(size := expression(value), sympy.Expr):
            return size
        tracer = fx.proxy.GraphAppendingTracer(self.graph)
        known = {symbol: fx.Proxy(self._size(symbol), tracer) for symbol in size.free_symbols}
        return torch_fakes.evaluate(size, known).node
