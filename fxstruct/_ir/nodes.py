"""What each node of a joint graph is: its role in memory, and whether it may run twice."""

import enum
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_inductor, torch_ops, torch_pytree
from fxstruct._ir.cost import argument, op_name, tensors_of
from fxstruct._regions.operators import (
    FUSING_KERNELS,
    NEVER_FUSED,
    PURE_HIGHER_ORDER,
    Repeats,
    how_it_repeats,
    is_attention,
    is_known_to_repeat,
)
from fxstruct._regions.policy import SavePolicy, save_policy_of_node


class Role(enum.Enum):
    INPUT = enum.auto()
    VIEW = enum.auto()
    PART = enum.auto()  # one result of a kernel that has several
    SCALAR = enum.auto()
    POINTWISE = enum.auto()
    FUSING = enum.auto()  # a kernel that element-wise producers fuse into, such as a reduction
    LIBRARY = enum.auto()  # a kernel whose operands must be in memory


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
    op = node.target
    if not isinstance(op, torch_ops.OpOverload) or how_it_repeats(op) is not Repeats.FROM_SAME_SEED:
        return False
    return (
        bool(argument(node, "dropout_p")) if op.namespace == "aten" and is_attention(op_name(node)) else True
    )


def may_vary(node: fx.Node) -> bool:
    """Whether the next call with the same arguments may give another result."""
    op = node.args[0] if op_name(node).startswith("auto_functionalized") else node.target
    return isinstance(op, torch_ops.OpOverload) and how_it_repeats(op) is not Repeats.ALWAYS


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
    return save_policy_of_node(node) is not SavePolicy.RECOMPUTE


def is_repeatable(node: fx.Node, replays_random: bool) -> bool:
    """Whether running the node again gives what it gave in forward, and does nothing else."""
    if is_kept(node) or has_effects(node):
        return False
    if node.meta.get("unbacked_bindings") or op_name(node) == "inductor_seeds":
        return False
    if op_name(node) == "auto_functionalized_v2":  # a custom operator that writes to copies
        wrapped = node.args[0]
        return isinstance(wrapped, torch_ops.OpOverload) and how_it_repeats(wrapped) is Repeats.ALWAYS
    if not isinstance(node.target, torch_ops.OpOverload):
        return op_name(node) in PURE_HIGHER_ORDER
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    if not is_known_to_repeat(node.target, operands, tensors_of(node)):
        return False
    return not is_random(node) or (replays_random and node.kwargs.get("generator") is None)


def roles_of(nodes: Iterable[fx.Node], fuses: bool) -> dict[fx.Node, Role]:
    roles: dict[fx.Node, Role] = {}
    for node in nodes:
        roles[node] = _role(node, fuses, roles)
    return roles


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
    if op_name(node) in NEVER_FUSED or is_random(node) or torch_ops.has_effects(target):
        return Role.LIBRARY
    single = isinstance(node.meta["val"], Tensor) and not node.meta.get("unbacked_bindings")
    reduces = torch.Tag.reduction in target.tags or op_name(node) in FUSING_KERNELS or is_mutation(node)
    return Role.POINTWISE if single and not reduces else Role.FUSING
