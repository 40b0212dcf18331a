"""Writing a graph again, with tiled chains in place of the calls that they stand for."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_fakes, torch_tracing
from fxstruct._errors import TraceError
from fxstruct._sizes import expression
from fxstruct._tiling.chains import Chain, ChainPart
from fxstruct._tiling.function import EagerLauncher, run_program
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.program import Program
from fxstruct._tiling.propagate import Tiled
from fxstruct._tiling.reading import GraphReading, NodeCall
from fxstruct._tiling.terms import Term

_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "source_fn_stack")
_VALUE_KEYS = ("val", "example_value", "tensor_meta", "unbacked_bindings")


def symbols_of(tiled: Tiled) -> list[sympy.Symbol]:
    """The dynamic sizes that the program must be told, beside its tensors."""
    found = tiled.program.symbols().union(*(loop.symbols for loop in loops_of(tiled.program)))
    found.update(s for term in tiled.inputs for size in term.shape for s in getattr(size, "free_symbols", ()))
    return sorted(found, key=str)


def loops_of(program: Program) -> list[Loop]:
    return [step.op for step in program.steps if isinstance(step.op, Loop)]


class TiledChain(nn.Module):
    """Takes the chain's tensors and then its dynamic sizes. It has no state of its own."""

    def __init__(self, tiled: Tiled, launcher: EagerLauncher, has_grad: bool = False) -> None:
        super().__init__()
        self.program, self.launcher, self.symbols = tiled.program, launcher, symbols_of(tiled)
        self.expected = [(term.shape, term.example.dtype) for term in tiled.inputs]
        self.has_grad = has_grad  # the chain needs gradients, and ends where its graph has switched them off

    def forward(self, *args: Any) -> list[Tensor]:
        tensors: Sequence[Tensor] = args[: len(self.expected)]
        sizes = dict(zip(self.symbols, args[len(tensors) :], strict=True))
        for tensor, (symbolic, dtype) in zip(tensors, self.expected, strict=True):
            shape = [torch_fakes.evaluate(size, sizes) for size in symbolic]
            if list(tensor.shape) != shape or tensor.dtype != dtype:
                raise TraceError(
                    f"This graph was tiled for a {dtype} tensor of shape {shape}, and got {tensor.dtype} of "
                    f"shape {list(tensor.shape)}. Tile it again with an example like this input."
                )
        with torch.set_grad_enabled(self.has_grad or torch.is_grad_enabled()):
            return run_program(self.program, tensors, sizes, self.launcher)

    def extra_repr(self) -> str:
        loops = (f"{loop}, over {loop.length} rows:\n{loop.body!r}" for loop in loops_of(self.program))
        return "\n\n".join([repr(self.launcher), repr(self.program), *loops])


def rewrite(reading: GraphReading, chains: Sequence[Chain], launcher: EagerLauncher) -> None:
    """Give the module that was read a copy of its graph with `chains` tiled."""
    writer = _GraphWriter(reading, chains, launcher)
    for call in reading.calls:
        writer.write(call)
    writer.graph.set_codegen(torch_tracing.codegen_of(reading.owner.graph))
    reading.owner.graph = writer.graph


class _GraphWriter:
    def __init__(self, reading: GraphReading, chains: Sequence[Chain], launcher: EagerLauncher) -> None:
        self.reading, self.launcher = reading, launcher
        self.replaced = {call.node for chain in chains for call in chain.calls}
        self.pieces = {piece.after: (chain, piece) for chain in chains for piece in chain.pieces}
        self.graph = fx.Graph()
        self.copies: dict[fx.Node, Any] = {}
        self.computed: dict[Term, fx.Node] = {}

    def write(self, call: NodeCall) -> None:
        if call in self.pieces:
            self._write_piece(*self.pieces[call])
        elif call.is_query and not self.replaced.isdisjoint(call.reads):
            self.copies[call.node] = self._answer(call.value)
        elif call.node not in self.replaced:
            operands = {source: self._operand(call, source) for source in call.reads}
            copy = self.copies[call.node] = self.graph.node_copy(call.node, operands.get)
            vars(copy).update({name: v for name, v in vars(call.node).items() if name not in vars(copy)})

    def _operand(self, call: NodeCall, source: fx.Node) -> Any:
        terms = call.reads[source]
        if source not in self.replaced and self.computed.keys().isdisjoint(terms):
            return self.copies[source]
        nodes = tuple(map(self._node_of, terms))
        return nodes[0] if isinstance(self.reading.env[source], Tensor) else nodes

    def _write_piece(self, chain: Chain, piece: ChainPart) -> None:
        owner = self.reading.owner
        name = next(name for name in map("tiled_{}".format, itertools.count()) if not hasattr(owner, name))
        has_grad = not piece.after.has_grad and any(term.requires_grad for term in piece.results)
        setattr(owner, name, TiledChain(piece.tiled, self.launcher, has_grad))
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

    def _operands(self, piece: ChainPart) -> list[fx.Node]:
        return [*map(self._node_of, piece.tiled.inputs), *map(self._size, symbols_of(piece.tiled))]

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
