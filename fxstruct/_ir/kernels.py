"""The kernels of a joint graph, in the order in which they run.

A *kernel* is a node whose result takes memory, with the nodes that are fused into it.
"""

import dataclasses
import heapq
from collections import defaultdict
from typing import NamedTuple

from torch import fx

from fxstruct._compat import torch_aot
from fxstruct._config import EARLY_KERNEL_SHRINK, MANY_READERS
from fxstruct._ir.cost import op_name
from fxstruct._ir.fusion import stored_nodes
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.nodes import Role, has_effects
from fxstruct._regions.operators import SHAPE_QUERIES


@dataclasses.dataclass(eq=False)
class Kernel:
    root: fx.Node
    reads: list[fx.Node]  # buffers, named by the node that holds them
    writes: list[fx.Node]
    fused: list[fx.Node]  # the nodes that do work, the root included
    inputs: list[fx.Node]  # graph inputs that it reads


class Handover(NamedTuple):
    """Buffers that pass between the graph and its caller."""

    reads: list[fx.Node]
    writes: list[fx.Node]


class KernelOrder(NamedTuple):
    """`entries[i]` is operator `i` of the step's model."""

    entries: list[Kernel | Handover]
    boundary: int  # where the outputs are handed over. The tangents come next, and the gradients last.
    gradients: list[fx.Node]


def order_kernels(joint: JointGraph) -> KernelOrder:
    """Group the nodes of `joint` into kernels, and order them as a step with no recomputation runs."""
    stored = stored_nodes(joint)
    buffers = {*stored, *joint.copied, *joint.tangents}
    roots = (node for node in joint.nodes if node in stored and joint.roles[node] is not Role.PART)
    kernels = [_kernel(joint, root, buffers) for root in roots]
    copies = [Kernel(node, [], [node], [], []) for node in joint.copied]
    forward = sorted((k for k in kernels if k.root in joint.forward), key=lambda k: _forward_order(joint, k))
    backward = _free_early(joint, [kernel for kernel in kernels if kernel.root not in joint.forward])

    def buffers_of(results: list[object]) -> list[fx.Node]:
        bases = dict.fromkeys(joint.base(node) for node in results if isinstance(node, fx.Node))
        return [node for node in bases if node in stored or node in joint.tangents]

    outputs = buffers_of(joint.outputs[: joint.forward_outputs])
    gradients = buffers_of(joint.outputs[joint.forward_outputs :])
    held_tangents = [] if torch_aot.frees_tangents() else joint.tangents
    entries: list[Kernel | Handover] = [
        *copies,
        *forward,
        Handover(outputs, []),
        Handover([], joint.tangents),
    ]
    entries += [*backward, Handover(list(dict.fromkeys([*gradients, *held_tangents])), [])]
    return KernelOrder(entries, len(copies) + len(forward), gradients)


def _kernel(joint: JointGraph, root: fx.Node, buffers: set[fx.Node]) -> Kernel:
    """Return the kernel that writes `root`, with every node fused into it back to the nearest buffers."""
    kernel = Kernel(root, [], [root], [root], [])
    for written in kernel.writes:
        kernel.writes += (user for user in written.users if joint.roles.get(user) is Role.PART)
    if joint.roles[root] is Role.SCALAR and op_name(root) in SHAPE_QUERIES:
        return kernel  # reads a shape and no data
    seen, pending = {root}, [root]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source in seen:
                continue
            seen.add(source)
            if source in buffers:
                kernel.reads.append(source)
            elif joint.roles[source] is Role.INPUT:
                kernel.inputs.append(source)
            else:
                pending.append(source)
                if joint.roles[source] is not Role.VIEW:
                    kernel.fused.append(source)
    return kernel


def _forward_order(joint: JointGraph, kernel: Kernel) -> tuple[int, int]:
    """The key that sorts forward. A size is read as soon as it can be, so that it keeps no tensor alive."""
    root = kernel.root
    if op_name(root) in SHAPE_QUERIES:
        return joint.position[root.all_input_nodes[0]], 1
    return joint.position[root], 0


def _free_early(joint: JointGraph, kernels: list[Kernel]) -> list[Kernel]:
    """Backward in autograd's order, but a fusible kernel runs as soon as that frees memory."""
    made = {node for kernel in kernels for node in kernel.writes}
    readers: dict[fx.Node, set[int]] = defaultdict(set)
    for index, kernel in enumerate(kernels):
        for node in kernel.reads:
            readers[node].add(index)
    pending = set(made)
    order: dict[int, Kernel] = {}

    def frees_memory(index: int) -> bool:
        kernel = kernels[index]
        if joint.roles[kernel.root] not in (Role.POINTWISE, Role.FUSING) or has_effects(kernel.root):
            return False
        sources = [node for node in kernel.reads if node in made]
        if not sources or not pending.isdisjoint(sources):
            return False
        size = sum(map(joint.size, kernel.writes))
        freed = sum(joint.size(node) for node in sources if readers[node] == {index})
        return freed >= size or EARLY_KERNEL_SHRINK * size <= max(map(joint.size, sources))

    for first in range(len(kernels)):
        queue = [first]
        while queue:
            index = heapq.heappop(queue)
            if index in order or not (index == first or frees_memory(index)):
                continue
            kernel = order[index] = kernels[index]
            pending.difference_update(kernel.writes)
            for node in kernel.reads:
                readers[node].discard(index)
            for node in (*kernel.reads, *kernel.writes):
                if node in made and len(readers[node]) < MANY_READERS:
                    for reader in readers[node]:
                        heapq.heappush(queue, reader)
    return list(order.values())
