"""The model of the step that a joint graph describes."""

from collections import Counter

import torch
from torch import fx

from fxstruct._ir import cost
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.kernels import Kernel, KernelOrder
from fxstruct._ir.loops import loop_op
from fxstruct._ir.nodes import Role, is_mutation, is_repeatable
from fxstruct._ir.origin import Origin, origin_of
from fxstruct._ir.scratch import scratch
from fxstruct._ir.step import Buffer, OperatorCost, StepModel, StepOp
from fxstruct._regions.label import RegionCall
from fxstruct._sizes import bytes_of
from fxstruct._tiling.operator import TILED


def model_of_joint(joint: JointGraph, order: KernelOrder, replays_random: bool) -> StepModel:
    """Return the operators and buffers of the step, with one operator for each kernel in `order`."""
    nodes = [node for entry in order.entries for node in entry.writes]
    number = {node: index for index, node in enumerate(nodes)}
    ops = []
    for index, entry in enumerate(order.entries):
        op = StepOp(tuple(number[node] for node in entry.reads), tuple(number[node] for node in entry.writes))
        if isinstance(entry, Kernel):
            op = _described(op, joint, entry, index < order.boundary, replays_random)
        ops.append(op)
    forward = (entry for entry in order.entries[: order.boundary] if isinstance(entry, Kernel))
    labels = (joint.regions.get(kernel.root, ()) for kernel in forward)
    calls: dict[RegionCall, int] = {}
    devices = Counter(tensor.device for node in nodes for tensor in cost.tensors_of(node)[:1])
    return StepModel(
        ops,
        [_buffer(joint, node) for node in nodes],
        order.boundary,
        outputs=frozenset(ops[order.boundary].reads),
        gradients=frozenset(number[node] for node in order.gradients),
        regions=[tuple(calls.setdefault(call, len(calls)) for call in own) or None for own in labels],
        device=max(devices, key=lambda d: (d.type != "cpu", devices[d]), default=torch.device("cpu")),
        fuses=joint.fuses,
    )


def _described(op: StepOp, joint: JointGraph, kernel: Kernel, forward: bool, replays_random: bool) -> StepOp:
    root = kernel.root
    if not kernel.fused:  # the copy of an input
        return op._replace(origin=origin_of(root))
    role = joint.roles[root]
    is_call = role is Role.LIBRARY and not is_mutation(root)
    op = op._replace(
        cost=_operator_cost(kernel),
        recomputable=forward and role is not Role.SCALAR and is_repeatable(root, replays_random),
        workspace=scratch(root, channels_last=joint.fuses) if is_call else 0,
        in_place=(role is Role.POINTWISE and cost.op_name(root) != "clone") or joint.adds_in_place(root),
        origin=origin_of(root),
    )
    return loop_op(op, root) if root.target is TILED else op


def _operator_cost(kernel: Kernel) -> OperatorCost:
    root = kernel.root
    inputs = [] if cost.op_name(root) == "embedding" else kernel.inputs  # it reads only the rows it returns
    return OperatorCost(
        cost.flops(root),
        any(tensor.element_size() < 4 for tensor in cost.tensors_of(root)[:1]),
        tuple(map(cost.arithmetic, kernel.fused)),
        tuple(bytes_of(node.meta.get("val")) for node in inputs),
    )


def _buffer(joint: JointGraph, node: fx.Node) -> Buffer:
    origin = Origin("an output's gradient") if node in joint.tangents else origin_of(node)
    if any(tensor.layout is not torch.strided for tensor in cost.tensors_of(node)):
        # A fake sparse tensor has no entries. The real one is as large as the indices and values it is given.
        return Buffer(sum(bytes_of(source.meta.get("val")) for source in node.all_input_nodes), origin)
    return Buffer(0 if is_mutation(node) else bytes_of(node.meta.get("val")), origin)
