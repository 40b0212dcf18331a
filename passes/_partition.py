"""Turning a schedule into a forward graph and a backward graph."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_aot, torch_fakes, torch_pytree
from fxstruct._ir.cost import op_name
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.kernels import Kernel, KernelOrder
from fxstruct._ir.nodes import Role, is_mutation, is_random
from fxstruct._planner.graph import Schedule
from fxstruct.passes._masks import from_bytes, is_held_as_bytes, to_bytes

MATERIALIZE_KEY = "fxstruct.materialize"  # on an element-wise node that the plan holds in memory
RECOMPUTED_KEY = "fxstruct.recomputed"
RETURNED_KEY = "fxstruct.returned"  # on the forward's output node: how many outputs are the model's

aten = torch.ops.aten


def partition(
    joint: JointGraph, order: KernelOrder, schedule: Schedule
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Return the forward and backward graphs that run `schedule`, in AOTAutograd's calling convention."""
    repeats = (order.entries[index] for index in schedule[order.boundary :] if index < order.boundary)
    repeated = {kernel.root for kernel in repeats if isinstance(kernel, Kernel)}
    writer = _Writer(joint, {node for node in repeated if is_random(node)})
    outputs = []
    for index in schedule:
        if isinstance(kernel := order.entries[index], Kernel):
            writer.write(kernel)
        elif index == order.boundary:
            outputs += writer.outputs(joint.outputs[: joint.forward_outputs])
            writer.start_backward()
    outputs += writer.outputs(joint.outputs[joint.forward_outputs :])
    writer.graph.output(outputs).meta.update(joint.module.graph.output_node().meta)

    saved = [node for node in writer.forward if any(user in writer.backward for user in node.users)]
    passed_on = [node for node in outputs[joint.forward_outputs :] if node in writer.forward]
    saved = [node for node in dict.fromkeys(saved + passed_on) if not torch_aot.is_backward_state(node)]
    sizes = [
        node
        for node in saved
        if isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool))
    ]
    values = [node for node in saved if node not in sizes]
    module = torch_aot.lazy_graph_module(joint.module, writer.graph)
    graphs: tuple[fx.GraphModule, fx.GraphModule] = torch_aot.extract_graphs(
        module, values, saved_sym_nodes=sizes, num_fwd_outputs=joint.forward_outputs
    )
    graphs[0].graph.output_node().meta[RETURNED_KEY] = joint.forward_outputs
    return graphs


class _Writer:
    """Writes kernels into a new joint graph. Each reads the latest copy of its operands."""

    def __init__(self, joint: JointGraph, replayed_random: set[fx.Node]) -> None:
        self.joint, self.replayed_random = joint, replayed_random
        self.graph = fx.Graph()
        self.latest: dict[fx.Node, fx.Node] = {}
        self.inlined: dict[fx.Node, fx.Node] = {}  # shared only within a stage, so that none lives long
        self.masks: dict[fx.Node, fx.Node] = {}  # the latest copies that are held as bytes
        self.states: dict[fx.Node, fx.Node] = {}
        self.backups: dict[fx.Node, fx.Node] = {}
        self.forward: dict[fx.Node, None] = {}
        self.backward: set[fx.Node] = set()
        self.in_backward = False
        for node in joint.module.graph.find_nodes(op="placeholder"):
            self.latest[node] = self.graph.node_copy(node)
            if node not in joint.tangents:
                self.forward[self.latest[node]] = None

    def start_backward(self) -> None:
        self.in_backward = True
        self.inlined.clear()

    def outputs(self, nodes: list[Any]) -> list[Any]:
        return [self._operand(node) if isinstance(node, fx.Node) else node for node in nodes]

    def write(self, kernel: Kernel) -> None:
        """Append one run of `kernel` to the graph."""
        root, roles = kernel.root, self.joint.roles
        if roles[root] is Role.INPUT:
            if root in self.joint.volatile:
                self.backups[root] = self._call(
                    aten.clone.default, (self.latest[root],), _like(root.meta["val"])
                )
            return
        if self.in_backward and root in self.joint.forward:
            self.inlined.clear()
        result = self._random(root) if root in self.replayed_random else self._copy(root)
        if self.joint.adds_in_place(root):
            result.target = aten.index_add_.default
        if is_held_as_bytes(self.joint, root):
            result = self.masks[root] = to_bytes(result, self._elementwise)
        else:
            self.latest[root] = result
        result.meta[MATERIALIZE_KEY] = roles[root] is Role.POINTWISE
        for part in kernel.writes[1:]:
            self.latest[part] = self._copy(part)
        if roles[root] is Role.LIBRARY:
            self.inlined.clear()

    def _operand(self, wanted: fx.Node) -> fx.Node:
        """Return the latest copy of `wanted`, first writing the fused nodes that it is computed from."""
        pending = [wanted]
        while pending:  # fused chains can be longer than Python's stack is deep
            node = pending[-1]
            if node in self.masks and node not in self.inlined:
                self.inlined[node] = from_bytes(self.masks[node], self._elementwise)
            missing = [] if self._find(node) else [s for s in node.all_input_nodes if not self._find(s)]
            pending += missing
            if not missing and not self._find(pending.pop()):
                self.inlined[node] = self._copy(node)
        found = self._find(wanted)
        assert found is not None
        return found

    def _find(self, node: fx.Node) -> fx.Node | None:
        if self.in_backward and node in self.backups:
            return self.backups[node]
        return self.latest.get(node) or self.inlined.get(node)

    def _copy(self, node: fx.Node) -> fx.Node:
        operands = {source: self._operand(source) for source in node.all_input_nodes}
        if is_mutation(node) and node.all_input_nodes[0] in self.backups:
            operands[node.all_input_nodes[0]] = self.latest[node.all_input_nodes[0]]
        copy = self._place(self.graph.node_copy(node, operands.__getitem__))
        copy.meta[RECOMPUTED_KEY] = self.in_backward and node in self.joint.forward
        if copy.meta[RECOMPUTED_KEY]:
            self._give_own_memory(node, copy)
        return copy

    def _give_own_memory(self, node: fx.Node, copy: fx.Node) -> None:
        """Inductor takes example values that share a storage for aliases of each other."""
        if op_name(node) == "getitem" and isinstance(
            source := copy.all_input_nodes[0].meta.get("val"), (tuple, list)
        ):
            copy.meta["val"] = source[node.args[1]]  # type: ignore[index]
        elif "val" in node.meta and self.joint.roles[node] not in (Role.VIEW, Role.INPUT):
            copy.meta["val"] = torch_pytree.tree_map_only(Tensor, _like, node.meta["val"])

    def _place(self, node: fx.Node) -> fx.Node:
        node.meta["partitioner_tag"] = "must_be_in_backward" if self.in_backward else "must_be_in_forward"
        if self.in_backward:
            self.backward.add(node)
        else:
            self.forward[node] = None
        return node

    def _call(
        self, target: Any, args: Any, value: Any, kwargs: Any = None, like: fx.Node | None = None
    ) -> fx.Node:
        node = self.graph.call_function(target, args, kwargs)
        node.meta.update({**(like.meta if like else {}), "val": value})
        return self._place(node)

    def _elementwise(self, target: Any, args: tuple[Any, ...], dtype: torch.dtype) -> fx.Node:
        node = self._call(target, args, _like(args[0].meta["val"], dtype), like=args[0])
        for key in ("tensor_meta", MATERIALIZE_KEY):  # these describe the operand alone
            node.meta.pop(key, None)
        return node

    def _random(self, node: fx.Node) -> fx.Node:
        """Forward saves the generator's state, and every repeat starts from it."""
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._operand)
        value = node.meta["val"]
        if self.in_backward:
            return self._call(
                torch_aot.run_with_rng_state, (self.states[node], node.target, *args), value, kwargs, node
            )
        example = next(leaf for leaf in torch_pytree.tree_leaves(value) if isinstance(leaf, Tensor))
        with torch_fakes.unset_fake_mode():
            device = example.device
            real = (
                torch.get_rng_state()
                if device.type == "cpu"
                else torch.get_device_module(device).get_rng_state(device)
            )
        state = example.fake_mode.from_tensor(real, static_shapes=True)  # type: ignore[attr-defined]
        both = self._call(
            torch_aot.run_and_save_rng_state, (node.target, *args), (state, value), kwargs, node
        )
        self.states[node] = self._call(operator.getitem, (both, 0), state)
        return self._call(operator.getitem, (both, 1), value, like=node)


def _like(value: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if any(isinstance(stride, int) and stride == 0 for stride in value.stride()):
        return value.new_empty(value.shape, dtype=dtype)
    return value.new_empty_strided(value.shape, value.stride(), dtype=dtype)
