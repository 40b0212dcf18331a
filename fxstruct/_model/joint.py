"""Reading a joint forward and backward graph: its phases, its kernels and their buffers.

A *kernel* is a node whose result takes memory, with the nodes fused into it. Views are always
inlined. With a fusing compiler so are element-wise nodes, unless storing them frees something larger.
"""

import dataclasses
import enum
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from fxstruct._compat import torch_aot, torch_inductor, torch_ops, torch_pytree
from fxstruct._model.cost import argument, op_name, tensors_of
from fxstruct._model.sizes import bytes_of, expression
from fxstruct._regions.policy import KEEP_BASE_KEY, is_attention

REGIONS_KEY = "fxstruct.regions"  # in a node's "custom" metadata: its region calls, outermost first
MAX_FUSED_NODES = 40
STORE_IF_FREES = 1.5  # times its own size
BROADCAST = 16  # a value this much smaller than all its readers is computed once, not for each element

_SAVE = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, CheckpointPolicy.MUST_CPU_OFFLOAD)
_FUSED_KERNELS = frozenset({
    "var_mean", "var", "any", "prod", "cumsum", "index_put", "_unsafe_index_put", "scatter", "scatter_add",
    "scatter_reduce", "cat", "_low_memory_max_pool_with_offsets", "copy_",
})  # fmt: skip
_SHAPE_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset")
_NEVER_FUSED = frozenset(
    {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "sort", "topk"}
)


class Role(enum.Enum):
    INPUT = enum.auto()
    VIEW = enum.auto()
    PART = enum.auto()  # one result of a kernel that has several
    SCALAR = enum.auto()
    POINTWISE = enum.auto()
    FUSING = enum.auto()  # a kernel that element-wise producers fuse into, such as a reduction
    LIBRARY = enum.auto()  # a kernel whose operands must be in memory


@dataclasses.dataclass(eq=False)
class Kernel:
    root: fx.Node
    reads: list[fx.Node]  # buffers, named by the node that holds them
    writes: list[fx.Node]
    fused: list[fx.Node]  # the nodes that do work, the root included
    inputs: list[fx.Node]  # graph inputs that it reads


def outputs_of(module: fx.GraphModule) -> list[Any]:
    return list(torch_pytree.tree_leaves(module.graph.output_node().args))


def downstream(nodes: Iterable[fx.Node], is_source: Callable[[fx.Node], bool]) -> dict[fx.Node, None]:
    """The sources and all that depends on them, in the order of the graph."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        if is_source(node) or any(source in found for source in node.all_input_nodes):
            found[node] = None
    return found


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(argument(node, "dropout_p")) if is_attention(op_name(node)) else True


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, torch_ops.OpOverload) and torch_ops.schema(node.target).is_mutable


def has_effects(node: fx.Node) -> bool:
    """Whether the node must run exactly once, and in its place."""
    if isinstance(node.target, torch_ops.OpOverload):
        return (
            is_mutation(node)
            or torch_ops.has_effects(node.target)
            or not torch_ops.schema(node.target).returns
        )
    return op_name(node) == "with_effects"


def is_kept(node: fx.Node) -> bool:
    return node.meta.get("recompute") in _SAVE


def _role(node: fx.Node, fuses: bool, roles: dict[fx.Node, Role]) -> Role:
    target: Any = node.target
    if node.op != "call_function":
        return Role.INPUT
    if target is operator.getitem:
        source = roles[node.all_input_nodes[0]]
        return Role.VIEW if source in (Role.VIEW, Role.INPUT) else Role.PART
    if not tensors_of(node) and not isinstance(node.meta.get("val"), (tuple, list)):
        return Role.SCALAR
    if not isinstance(target, torch_ops.OpOverload):
        return Role.LIBRARY
    if target.is_view or op_name(node) == "_unsafe_view":
        return Role.VIEW
    lowering = torch_inductor.inductor_lowering if fuses else None
    if lowering is None or target in lowering.fallbacks or target not in lowering.lowerings:
        return Role.LIBRARY
    if op_name(node) in _NEVER_FUSED or is_random(node) or torch_ops.has_effects(target):
        return Role.LIBRARY
    single = isinstance(node.meta["val"], Tensor) and not node.meta.get("unbacked_bindings")
    reduces = torch.Tag.reduction in target.tags or op_name(node) in _FUSED_KERNELS or is_mutation(node)
    return Role.POINTWISE if single and not reduces else Role.FUSING


class JointGraph:
    """The kernels of a joint graph, in the order in which they will run."""

    def __init__(
        self,
        module: fx.GraphModule,
        forward_outputs: int,
        parameters: Collection[int],
        fuses: bool,
        evaluate: Any,
    ) -> None:
        self.module, self.fuses, self._evaluate = module, fuses, evaluate
        self.nodes = [node for node in module.graph.nodes if node.op != "output"]
        self.position = {node: index for index, node in enumerate(self.nodes)}
        self.roles: dict[fx.Node, Role] = {}
        for node in self.nodes:
            self.roles[node] = _role(node, fuses, self.roles)
        placeholders = module.graph.find_nodes(op="placeholder")
        self.tangents = [node for node in placeholders if torch_aot.is_tangent(node)]
        self.outputs = outputs_of(module)
        self.forward_outputs = forward_outputs
        self.forward = self._forward_nodes()
        self.regions = self._regions()
        primals = [node for node in placeholders if node not in self.tangents]
        self.volatile = self._volatile_inputs(primals, {primals[i] for i in parameters if i < len(primals)})
        self.copied = dict.fromkeys([*self.volatile, *self._converted_inputs()])
        self._spread_keeps()
        self.stored = self._stored_nodes()
        kernels = [self._kernel(node) for node in self.nodes if self._starts_kernel(node)]
        self.forward_kernels = sorted((k for k in kernels if k.root in self.forward), key=self._forward_order)
        self.backward_kernels = [kernel for kernel in kernels if kernel.root not in self.forward]

    def size(self, node: fx.Node) -> int:
        return int(self._evaluate(bytes_of(node.meta.get("val"))))

    def base(self, node: fx.Node) -> fx.Node:
        """The node whose memory `node` is a view of."""
        while self.roles[node] is Role.VIEW:
            node = node.all_input_nodes[0]
        return node

    def is_buffer(self, node: fx.Node) -> bool:
        return node in self.stored or node in self.copied or node in self.tangents

    def output_buffers(self, backward: bool) -> list[fx.Node]:
        outputs = self.outputs[self.forward_outputs :] if backward else self.outputs[: self.forward_outputs]
        bases = dict.fromkeys(self.base(node) for node in outputs if isinstance(node, fx.Node))
        return [node for node in bases if node in self.stored or node in self.tangents]

    def _forward_nodes(self) -> set[fx.Node]:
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

    def _regions(self) -> dict[fx.Node, tuple[Any, ...]]:
        """For each forward node in a region: the calls that enclose it, outermost first."""
        found: dict[fx.Node, tuple[Any, ...]] = {}
        latest: dict[int, tuple[Any, ...]] = {}
        for node in self.nodes:
            call = node.meta.get("ac_graph_id")
            if self.roles[node] is Role.PART and node.all_input_nodes[0] in found:
                found[node] = found[node.all_input_nodes[0]]
            elif call is not None and node in self.forward and self.roles[node] is not Role.INPUT:
                # Inductor's rewrites carry the outermost call over, but not the nesting.
                nesting = node.meta.get("custom", {}).get(REGIONS_KEY)
                found[node] = latest[call] = (call, *nesting[1:]) if nesting else latest.get(call, (call,))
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
        """Inductor copies a convolution's inputs to channels-last, and saves the copies in their place."""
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
        """To keep a view is to keep its base, and to keep one result of a kernel is not to repeat it."""
        for node in reversed(self.nodes):
            if is_kept(node) and self.roles[node] in (Role.VIEW, Role.PART):
                source = node.all_input_nodes[0]
                if self.roles[node] is Role.PART or node.meta.get(KEEP_BASE_KEY):
                    source.meta.update({"recompute": CheckpointPolicy.MUST_SAVE, KEEP_BASE_KEY: True})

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

    def _stored_nodes(self) -> set[fx.Node]:
        stage, count = {}, 0
        for node in self.nodes:  # a stage is a run of nodes between library kernels; only it can fuse
            count += self.roles[node] is Role.LIBRARY
            stage[node] = (node in self.forward, count)
        spread = self._spreads(stage)
        stored = set()
        leaves: dict[fx.Node, set[fx.Node]] = {}
        work: dict[fx.Node, int] = {}
        for node in self.nodes:
            role = self.roles[node]
            if role is Role.POINTWISE:
                sources = [self.base(source) for source in node.all_input_nodes]
                leaves[node] = set().union(*({s} if s in stored else leaves.get(s, ()) for s in sources))
                work[node] = MAX_FUSED_NODES if "inductor_rand" in op_name(node) else 1
                work[node] += max((work.get(s, 0) for s in sources if s not in stored), default=0)
                if not self._is_worth_storing(node, stage, spread, leaves[node], work[node]):
                    continue
            if role not in (Role.INPUT, Role.VIEW):
                stored.add(node)
        return stored

    def _spreads(self, stage: dict[fx.Node, Any]) -> dict[fx.Node, int]:
        """For each node, the size of the largest element-wise result that it could be fused into."""
        found: dict[fx.Node, int] = {}
        for node in reversed(self.nodes):
            users = self.consumers(node) if self.roles[node] is Role.POINTWISE else []
            fusible = (u for u in users if self.roles.get(u) is Role.POINTWISE and stage[u] == stage[node])
            found[node] = max([self.size(node), *map(found.__getitem__, fusible)])
        return found

    def _is_worth_storing(
        self,
        node: fx.Node,
        stage: dict[fx.Node, Any],
        spread: dict[fx.Node, int],
        leaves: set[fx.Node],
        work: int,
    ) -> bool:
        consumers = self.consumers(node)
        if any(self.roles.get(user) in (None, Role.LIBRARY, Role.SCALAR) for user in consumers):
            return True
        region = self.regions.get(node)
        if region and any(
            user in self.forward and self.regions.get(user, ())[: len(region)] != region for user in consumers
        ):
            return True
        distant = [user for user in consumers if stage[user] != stage[node]]
        if is_kept(node) and (distant or not all(map(is_kept, consumers))):
            return True
        size = self.size(node)
        return bool(distant) and (
            work >= MAX_FUSED_NODES
            or sum(map(self.size, leaves)) >= STORE_IF_FREES * size
            or sum(map(self.size, distant)) >= BROADCAST * size
            or max(spread[user] for user in distant) >= BROADCAST * size
        )

    def _starts_kernel(self, node: fx.Node) -> bool:
        return node in self.stored and self.roles[node] is not Role.PART

    def _kernel(self, root: fx.Node) -> Kernel:
        kernel = Kernel(root, [], [root], [root], [])
        for written in kernel.writes:
            kernel.writes += (user for user in written.users if self.roles.get(user) is Role.PART)
        if self.roles[root] is Role.SCALAR and op_name(root) in _SHAPE_QUERIES:
            return kernel  # reads a shape and no data
        seen, pending = {root}, [root]
        while pending:
            for source in pending.pop().all_input_nodes:
                if source in seen:
                    continue
                seen.add(source)
                if self.is_buffer(source):
                    kernel.reads.append(source)
                elif self.roles[source] is Role.INPUT:
                    kernel.inputs.append(source)
                else:
                    pending.append(source)
                    if self.roles[source] is not Role.VIEW:
                        kernel.fused.append(source)
        return kernel

    def _forward_order(self, kernel: Kernel) -> tuple[int, int]:
        """A size is read as soon as it can be, so that reading it keeps no tensor alive."""
        root = kernel.root
        if op_name(root) in _SHAPE_QUERIES:
            return self.position[root.all_input_nodes[0]], 1
        return self.position[root], 0
