"""Splitting a forward graph into library calls and groups of operators that fuse.

Each group is compiled alone and called as one operator, so a recording sees every kernel of the graph, and
can keep, recompute or offload its results with no further compile.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_inductor, torch_ops
from fxstruct._compat.torch_ops import name_of
from fxstruct._compile.fused_forward import FUSED, Kernel, fused_forward
from fxstruct._regions.operators import NEVER_FUSED, PURE_HIGHER_ORDER, Repeats, how_it_repeats
from fxstruct._structure import tensors_in
from fxstruct._tape.operators import decides, facts_of
from fxstruct._walking import reached


def tensors_of(node: fx.Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def has_effects(node: fx.Node) -> bool:
    """Whether the node must run exactly once, and in its place."""
    if not isinstance(node.target, torch_ops.OpOverload):
        return name_of(node.target) == "with_effects"
    schema = torch_ops.schema(node.target)
    return schema.is_mutable or not schema.returns or torch_ops.has_effects(node.target)


def _is_view(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return not tensors_of(node)  # the body of a higher-order operator
    if node.target is operator.getitem:
        return (source := node.all_input_nodes[0]).op != "call_function" or _is_view(source)
    target = node.target
    return isinstance(target, torch_ops.OpOverload) and (target.is_view or name_of(target) == "_unsafe_view")


def _has_generated_kernel(node: fx.Node) -> bool:
    """Whether Inductor writes its kernel, together with its neighbours', and that always repeats."""
    op, lowering = node.target, torch_inductor.inductor_lowering
    if not isinstance(op, torch_ops.OpOverload):
        return name_of(op) in PURE_HIGHER_ORDER
    is_lowered = op in lowering.lowerings and op not in lowering.fallbacks and name_of(op) not in NEVER_FUSED
    return is_lowered and bool(tensors_of(node)) and how_it_repeats(op) is Repeats.ALWAYS


def with_fused_groups(module: fx.GraphModule, compile_group: Callable[[fx.GraphModule], Kernel]) -> Any:
    """A function that runs `module`, with each group of operators that fuse as one call of a kernel."""
    splitter = _Splitter(module, compile_group)
    for node in module.graph.nodes:
        splitter.visit(node)
    return fused_forward(fx.GraphModule(module, splitter.graph), splitter.kernels)


def _overload_for(group: fx.Graph) -> Any:
    """The overload that a recording treats as it would the group's own operators."""

    def downstream(nodes: Iterable[fx.Node]) -> set[fx.Node]:
        real = [node for node in nodes if any(map(torch.is_floating_point, tensors_of(node)))]
        return reached(real, lambda node: node.users)

    kinds = torch_ops.OpOverload, torch_ops.HigherOrderOperator
    facts = {node: facts_of(node.target) for node in group.nodes if isinstance(node.target, kinds)}
    inexact = downstream(node for node in facts if facts[node].nondeterministic)
    deciding = [
        node
        for node in downstream(group.find_nodes(op="placeholder")) & facts.keys()  # dropout reads only seeds
        if decides(facts[node], [t for s in node.all_input_nodes for t in tensors_of(s)], tensors_of(node))
    ]
    selects = any(facts[node].selects or node in inexact for node in deciding)
    choice = "selects" if selects else "rounds" if deciding else "smooth"
    return getattr(FUSED, f"{'inexact' if inexact else 'exact'}_{choice}")


class _Splitter:
    """Groups are formed as late as possible, when a library call needs a result, so that they are large.

    Views cost nothing, so they are repeated wherever they are read, and never cross between graphs.
    """

    def __init__(self, module: fx.GraphModule, compile_group: Callable[[fx.GraphModule], Kernel]) -> None:
        self.graph, self.kernels = fx.Graph(), list[Kernel]()
        self._module, self._compile = module, compile_group
        self._order = {node: number for number, node in enumerate(module.graph.nodes)}
        self._values: dict[fx.Node, fx.Node] = {}  # in the new graph
        self._pending: dict[fx.Node, None] = {}  # fusing nodes that are in no group yet
        self._sizes: list[fx.Node] = []  # the symbols that kernels may depend on

    def visit(self, node: fx.Node) -> None:
        if _is_view(node):
            return
        if self._fuses(node):
            self._pending[node] = None
        else:
            # What was computed before a write must not see it.
            self._emit_groups(list(self._pending) if has_effects(node) else self._sources(node))
            self._values[node] = self.graph.node_copy(node, self._value)
            if isinstance(node.meta.get("val"), torch.SymInt):
                self._sizes.append(node)

    def _fuses(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:  # one result of a kernel that has several
            return node.args[0] in self._pending
        values = (source.meta.get("val") for source in node.all_input_nodes)
        if any(isinstance(value, (torch.SymFloat, torch.SymBool)) for value in values):
            return False
        is_pure = not (has_effects(node) or node.meta.get("unbacked_bindings"))
        return is_pure and _has_generated_kernel(node) and name_of(node.target) != "inductor_seeds"

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that `node` reads, looking through views."""
        inputs = node.all_input_nodes
        return [source for arg in inputs for source in (self._sources(arg) if _is_view(arg) else [arg])]

    def _readers(self, node: fx.Node) -> list[fx.Node]:
        return [r for user in node.users for r in (self._readers(user) if _is_view(user) else [user])]

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self._values:
            self._values[node] = self.graph.node_copy(node, self._value)
        return self._values[node]

    def _emit_groups(self, wanted: Sequence[fx.Node]) -> None:
        """Compute `wanted`, with a group for each connected set of the nodes that lead to them."""
        needed = reached(wanted, lambda node: self._sources(node) if node in self._pending else ())
        needed.intersection_update(self._pending)
        groups: dict[fx.Node, list[fx.Node]] = {}  # by each member
        for node in self._pending if needed else ():
            sources = [source for source in self._sources(node) if source in self._pending]
            # A reader of the group joins it too, if it waits for nothing else.
            if node in needed or (sources and all(source in groups for source in sources)):
                merged = [*dict.fromkeys(member for source in sources for member in groups[source]), node]
                groups.update(dict.fromkeys(merged, merged))
        for group in {id(group): group for group in groups.values()}.values():
            self._emit_group(sorted(group, key=self._order.__getitem__))

    def _emit_group(self, members: list[fx.Node]) -> None:
        inside = set(members)
        read = {source: None for node in members for source in self._sources(node) if source not in inside}
        tensors = [node for node in read if isinstance(node.meta["val"], Tensor)]
        results = [node for node in members if not inside.issuperset(self._readers(node))]
        body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in (*self._sizes, *tensors):
            copies[node] = body.placeholder(node.name)
            copies[node].meta["val"] = node.meta["val"]

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = body.node_copy(node, copy)
            return copies[node]

        for node in members:
            copy(node)
            del self._pending[node]
        body.output(tuple(map(copy, results)))
        arguments = len(self.kernels), [*map(self._value, tensors)], [*map(self._value, self._sizes)]
        call = self.graph.call_function(_overload_for(body), arguments)
        self.kernels.append(self._compile(fx.GraphModule(self._module, body)))
        for index, node in enumerate(results):
            self._values[node] = self.graph.call_function(operator.getitem, (call, index))
