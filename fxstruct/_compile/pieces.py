"""Running the code of a graph or a block as compiled pieces, each kind of which is compiled once.

What a compiler must not see runs as it was written, between the pieces: a change of the thread's state, a
size that depends on data, a call of a region, whatever makes or reads a deferred tensor, and a plain tensor
whose gradient may be a subclass.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_autograd, torch_fakes, torch_modes, torch_ops, torch_tensors
from fxstruct._compile.block import Run, compile_block, deferring_errors
from fxstruct._context import context
from fxstruct._sizes import Size, evaluator, expression
from fxstruct._structure import ATOMS, subclass, tensors_in
from fxstruct._structure.class_swap import wrapping
from fxstruct._tiling.deferred import DeferredTensor
from fxstruct._tiling.deferred.mode import active_policy, not_deferring, width_of
from fxstruct._tiling.deferred.starts import ELEMENTS
from fxstruct.passes._mark import tensors_of
from fxstruct.passes._outline import OwnForward, inline, outline

_EAGER = "fxstruct.eager"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_OPERATORS = ("add", "sub", "mul", "matmul", "eq", "ne", "lt", "le", "gt", "ge", "getitem")
_METHODS = {getattr(operator, name): getattr(Tensor, name, Tensor.__getitem__) for name in _OPERATORS}
_METHODS[operator.truediv] = Tensor.div


def kind_of(module: fx.GraphModule) -> Hashable:
    """Equal for graphs that do the same to like inputs, whatever their nodes are called."""
    places = {node: place for place, node in enumerate(module.graph.nodes)}

    def described(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return [places[value]]
        return (value, type(value)) if isinstance(value, ATOMS) else {id(value)}

    def target_of(node: fx.Node) -> object:
        if node.op == "placeholder":
            specs = ((str(t.shape), t.dtype, t.device, t.requires_grad) for t in tensors_of(node))
            return type(node.meta.get("example_value")), *specs
        if node.op not in ("get_attr", "call_module"):
            return node.target
        target = operator.attrgetter(str(node.target))(module)
        return kind_of(target) if isinstance(target, fx.GraphModule) else id(target)

    return tuple(
        (n.op, target_of(n), _EAGER in n.meta, repr(fx.node.map_aggregate((n.args, n.kwargs), described)))
        for n in places
    )


def mark_subclass_gradients(graph: fx.Graph) -> None:
    """Keep out of pieces what leads to a call that mixes a plain tensor with a wrapper subclass.

    A compiled backward takes each gradient to have its output's type.
    """
    for node in reversed(graph.nodes):
        kinds = {source: _is_wrapper(source) for source in node.all_input_nodes}
        if _EAGER in node.meta or (_is_wrapper(node) and any(kinds.values())):
            for source, is_wrapper in kinds.items():
                if not is_wrapper and any(tensor.requires_grad for tensor in tensors_of(source)):
                    source.meta[_EAGER] = True


def _is_wrapper(node: fx.Node) -> bool:
    values = tensors_in(node.meta.get("example_value"))
    return any(type(value) is not torch_fakes.FakeTensor and subclass.is_wrapper(value) for value in values)


def copy_of(root: nn.Module, graph: fx.Graph) -> OwnForward:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return OwnForward(root, copy)


def _as_written(module: OwnForward) -> Run:
    """Return what runs `module` with no compiler. Torch's operator for a Function hides what it saves."""
    if module.graph.find_nodes(op="call_function", target=torch_autograd.traced_function):
        module = copy_of(module, module.graph)
        for node in module.graph.find_nodes(op="call_function", target=torch_autograd.traced_function):
            node.target = torch_autograd.apply_traced
        module.recompile()
    run: Run = module.run_graph
    return run


class Piece(nn.Module):
    """A run of nodes that Inductor compiles when it is first called.

    Dynamo guards its inputs and the thread's state. It sees one call, and does not trace the nodes again.
    """

    def __init__(self, module: OwnForward, mode: str | None) -> None:
        super().__init__()
        whole = torch.compiler.allow_in_graph(lambda *args: module.run_graph(*args))
        values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        sizes = (size for value in values for size in getattr(value, "shape", [value]))
        is_dynamic = any(isinstance(size, _SYMBOLIC) for size in sizes)

        def backend(graph: fx.GraphModule, inputs: Sequence[object]) -> Run:
            (call,) = graph.graph.find_nodes(op="call_function", target=whole)
            for example, argument in zip(values, call.args, strict=True):
                _specialize(example, getattr(argument, "meta", {}).get("example_value"))
            inline(graph, call, module, call.args)
            graph.recompile()
            return deferring_errors(compile_block, graph, inputs, mode)

        self._as_written = _as_written(module)
        own = wrapping(lambda *args: whole(*args), backend)
        self._compiled = torch.compile(own, backend=backend, dynamic=is_dynamic)

    def __call__(self, *args: Any) -> Any:
        if DeferredTensor in map(type, args) or torch_modes.is_transforming():  # the graph may call vmap
            return self._as_written(*args)
        with not_deferring():
            return self._compiled(*args)


def _specialize(example: object, given: object) -> None:
    """Make each size of `given` static that is static in `example`."""
    if isinstance(example, Tensor) and isinstance(given, Tensor) and not example.is_nested:
        for size, own in zip(example.shape, given.shape, strict=True):
            if isinstance(size, int):
                int(own)


class Compiler:
    """Makes the pieces of one Dynamo graph."""

    def __init__(self, mode: str | None) -> None:
        self.mode, self._pieces = mode, dict[Hashable, Piece]()

    def piece(self, root: nn.Module, graph: fx.Graph) -> Piece:
        if (kind := kind_of(module := OwnForward(root, graph))) not in self._pieces:
            self._pieces[kind] = Piece(module, self.mode)
        return self._pieces[kind]


class _Start(NamedTuple):
    """A call that widens, and so may give a deferred tensor."""

    node: fx.Node
    nbytes: Size


class Body:
    """Runs the code of a graph, a block or a region: in pieces, or with no `compiler` as it was written."""

    def __init__(self, module: OwnForward, compiler: Compiler | None) -> None:
        self._module, self._compiler, self._as_written = module, compiler, _as_written(module)
        self._in_pieces = functools.cache(self._cut)

    def __call__(self, *args: Any) -> Any:
        if self._compiler is None or torch.compiler.is_dynamo_compiling() or not _may_compile():
            return self._as_written(*args)
        return self._in_pieces(self._deferred(args))(*args)

    @functools.cached_property
    def _starts(self) -> list[_Start]:
        return [_Start(node, _bytes(node)) for node in self._module.graph.nodes if _widens(node)]

    @functools.cached_property
    def _symbols(self) -> dict[sympy.Symbol, tuple[int, int | None]]:
        """The argument that has each dynamic size, and its dimension."""
        found: dict[sympy.Symbol, tuple[int, int | None]] = {}
        for index, node in enumerate(self._module.graph.find_nodes(op="placeholder")):
            value = node.meta.get("example_value")
            for dim, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and isinstance(symbol := expression(size), sympy.Symbol):
                    found.setdefault(symbol, (index, dim))
        return found

    def _deferred(self, args: Sequence[Any]) -> frozenset[str]:
        """Return the names of the calls that will be deferred, and tell the policy of those that will not."""
        if (policy := active_policy()) is None:
            return frozenset()
        dims = {s: args[i] if dim is None else args[i].shape[dim] for s, (i, dim) in self._symbols.items()}
        evaluate = evaluator(dims)
        known = (s for s in self._starts if getattr(s.nbytes, "free_symbols", set()) <= dims.keys())
        widths = {node.name: evaluate(nbytes) for node, nbytes in known}
        policy.declined.update(width for width in widths.values() if width < policy.wide_bytes)
        return frozenset(name for name, width in widths.items() if width >= policy.wide_bytes)

    def _cut(self, deferred: frozenset[str]) -> Run:
        assert self._compiler is not None
        module = copy_of(self._module, self._module.graph)
        nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
        in_chains = set(_chains(nodes, deferred))
        runs = itertools.groupby(nodes, lambda node: _compiles(node) and node not in in_chains)
        for run in [list(run) for compiles, run in runs if compiles]:
            if any(map(_allocates, run)):
                outline(module, run, "piece", self._compiler.piece)
        module.recompile()
        return _as_written(module)


def _may_compile() -> bool:
    """Return False on fakes, and under a transform such as vmap, which Dynamo cannot enter."""
    return context.observer is None and not (torch_modes.is_tracing() or torch_modes.is_transforming())


def _compiles(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_eager = node.meta.get("unbacked_bindings") or _EAGER in node.meta
    if call.op == "call_module" or node.target == "item" or is_eager:
        return False
    is_write = node.target is operator.setitem or isinstance(node.target, torch_ops.HigherOrderOperator)
    return is_write or isinstance(value, (Tensor, *_SYMBOLIC, tuple, list)) or node.target is operator.getitem


def _allocates(node: fx.Node) -> bool:
    read = {torch_tensors.storage_key(t) for source in node.all_input_nodes for t in tensors_of(source)}
    made = set(map(torch_tensors.storage_key, tensors_of(node)))
    return bool(read or node.target is not operator.getitem) and not made <= read


def _bytes(node: fx.Node) -> Size:
    return sum(expression(tensor.numel() * tensor.element_size()) for tensor in tensors_of(node))


def _elements(node: fx.Node) -> int:
    return sum(torch_fakes.hint(tensor.numel()) for tensor in tensors_of(node))


def _widens(node: fx.Node) -> bool:
    """As `_deferred.starts` has it, by the example's sizes: reading them adds no guard."""
    function = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    if node.op == "call_module" or (elements := ELEMENTS.get(_METHODS.get(function, function))) is None:
        return False

    def example(source: fx.Node) -> Any:
        value = source.meta.get("example_value")
        if isinstance(value, Tensor) and not value.is_nested:
            return torch.empty([*map(torch_fakes.hint, value.shape)], dtype=value.dtype, device="meta")
        return torch_fakes.hint(value) if isinstance(value, torch.SymInt) else value

    with torch_modes.no_modes():
        return width_of(elements, *fx.map_arg((node.args, node.kwargs), example)) > 0 and _allocates(node)


def _chains(nodes: Sequence[fx.Node], starts: frozenset[str]) -> Iterator[fx.Node]:
    """Yield the calls that make or read a deferred tensor. A chain lasts until it narrows."""
    widths: dict[fx.Node, int] = {}
    for node in nodes:
        width = max((widths.get(source, 0) for source in node.all_input_nodes), default=0)
        width = max(width, _elements(node)) if node.name in starts else width
        if width:
            yield node
            if 2 * _elements(node) > width or not _allocates(node):
                widths[node] = width
