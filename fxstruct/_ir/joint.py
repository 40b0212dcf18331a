"""Reading a joint graph: which nodes are forward, in which regions, and which inputs need a copy."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor, fx

from fxstruct._compat import torch_aot
from fxstruct._ir.cost import op_name
from fxstruct._ir.nodes import Role, downstream, has_effects, is_kept, is_mutation, outputs_of, roles_of
from fxstruct._regions.label import CALLS_KEY, Region, RegionCall
from fxstruct._regions.policy import KEEP_BASE_KEY, SavePolicy, set_save_policy
from fxstruct._sizes import Size, bytes_of, expression


class JointGraph:
    """A forward and its backward in one graph, as AOTAutograd hands it to a partitioner."""

    def __init__(
        self,
        module: fx.GraphModule,
        forward_outputs: int,
        parameters: Collection[int],
        fuses: bool,
        evaluate: Callable[[Size], int],
        calls: Sequence[RegionCall] = (),
    ) -> None:
        self.module, self.fuses, self._evaluate = module, fuses, evaluate
        self.nodes = [node for node in module.graph.nodes if node.op != "output"]
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.roles = roles_of(self.nodes, fuses)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.tangents = [node for node in placeholders if torch_aot.is_tangent(node)]
        self.outputs = outputs_of(module)
        self.forward_outputs = forward_outputs
        self.forward = self._forward_nodes()
        self.regions = self._regions(calls)
        primals = [node for node in placeholders if node not in self.tangents]
        self.volatile = self._volatile_inputs(primals, {primals[i] for i in parameters if i < len(primals)})
        self.copied = dict.fromkeys([*self.volatile, *self._converted_inputs()])
        self._spread_keeps()

    def size(self, node: fx.Node) -> int:
        return int(self._evaluate(bytes_of(node.meta.get("val"))))

    def base(self, node: fx.Node) -> fx.Node:
        """The node whose memory `node` is a view of."""
        while self.roles[node] is Role.VIEW:
            node = node.all_input_nodes[0]
        return node

    def consumers(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that read the data of `node`, directly or through views."""
        found, pending = [], list(node.users)
        while pending:
            user = pending.pop()
            if self.roles.get(user) is Role.VIEW:
                pending += user.users
            elif self.roles.get(user) is not Role.SCALAR or op_name(user) == "_local_scalar_dense":
                found.append(user)
        return found

    def adds_in_place(self, node: fx.Node) -> bool:
        """Whether `node` adds rows to a gradient that nothing else reads, and so need not copy it."""
        if self.fuses or op_name(node) != "index_add" or node in self.forward:
            return False
        total, *others = map(self.base, node.all_input_nodes)
        is_own = self.roles[total] is Role.LIBRARY and total not in self.forward and total not in others
        layouts = [tuple(map(expression, n.meta["val"].stride())) for n in (node, node.all_input_nodes[0])]
        is_all = self.size(total) == self.size(node) and layouts[0] == layouts[1]
        return is_own and is_all and self.consumers(total) == [node]

    def _forward_nodes(self) -> set[fx.Node]:
        """Return the nodes that run in forward: what its outputs and side effects need."""
        backward = downstream(
            self.nodes, lambda n: torch_aot.is_tangent(n) or torch_aot.must_be_in_backward(n)
        )
        returned = self.outputs[: self.forward_outputs]
        forward = {node for node in returned if isinstance(node, fx.Node) and node not in backward}
        for node in reversed(self.nodes):
            tag = node.meta.get("partitioner_tag")
            early = tag in ("is_forward", "must_be_in_forward") or (
                tag != "is_backward" and has_effects(node)
            )
            if node in forward or (node not in backward and (early or self.roles[node] is Role.INPUT)):
                forward.update([node, *node.all_input_nodes])
        for node in self.nodes:  # sizes and parts of forward results cost nothing to take early
            cheap = self.roles[node] in (Role.PART, Role.SCALAR) and not has_effects(node)
            if cheap and node not in backward and forward.issuperset(node.all_input_nodes):
                forward.add(node)
        return forward

    def _regions(self, calls: Sequence[RegionCall]) -> dict[fx.Node, tuple[RegionCall, ...]]:
        """For each forward node in a region: the calls that enclose it, outermost first.

        Torch copies metadata, so a label travels here as its index in `calls`. Inductor's rewrites drop
        that, and carry over only torch's own number for the outermost call.
        """
        found: dict[fx.Node, tuple[RegionCall, ...]] = {}
        labels = {
            node: tuple(calls[index] for index in node.meta.get("custom", {}).get(CALLS_KEY, ()))
            for node in self.nodes
            if "ac_graph_id" in node.meta and node in self.forward and self.roles[node] is not Role.INPUT
        }
        latest = {node.meta["ac_graph_id"]: own[:1] for node, own in labels.items() if own}
        for node in self.nodes:
            if self.roles[node] is Role.PART and node.all_input_nodes[0] in found:
                found[node] = found[node.all_input_nodes[0]]
            elif node in labels:
                outermost = node.meta["ac_graph_id"]
                known = labels[node] or latest.get(outermost) or (RegionCall(Region("checkpoint")),)
                found[node] = latest[outermost] = known
        return found

    def _volatile_inputs(self, primals: list[fx.Node], parameters: set[fx.Node]) -> dict[fx.Node, None]:
        """Inputs that may legally change before backward, so that recomputation needs a copy."""
        written: set[fx.Node] = set()
        read: set[fx.Node] = set()
        for node in self.nodes:
            if node in self.forward and is_mutation(node):
                written.add(self.base(node.all_input_nodes[0]))
            elif node not in self.forward and self.roles[node] not in (Role.VIEW, Role.SCALAR):
                read.update(map(self.base, node.all_input_nodes))
        return dict.fromkeys(
            node
            for node in primals
            if isinstance(value := node.meta.get("val"), Tensor)
            and (node in written or not (node in read or (node in parameters and value.dim() > 1)))
        )

    def _converted_inputs(self) -> list[fx.Node]:
        """Return the convolution inputs that Inductor copies to channels-last, and saves as copies."""
        convolutions = [node for node in self.nodes if self.fuses and op_name(node) == "convolution"]
        return [
            source
            for node in convolutions
            for source in node.all_input_nodes
            if self.roles[source] is Role.INPUT and (value := source.meta["val"]).dim() == 4
            if all(
                self._evaluate(size) > 1 for size in (expression(value.stride(1)), expression(value.shape[1]))
            )
        ]

    def _spread_keeps(self) -> None:
        """Extend `keep` from a view to its base, and from one result of a kernel to the kernel."""
        for node in reversed(self.nodes):
            if is_kept(node) and self.roles[node] in (Role.VIEW, Role.PART):
                source = node.all_input_nodes[0]
                if self.roles[node] is Role.PART or node.meta.get(KEEP_BASE_KEY):
                    set_save_policy(source, SavePolicy.SAVE, with_base=True)
