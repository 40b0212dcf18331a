"""Reading the allocations that Inductor scheduled, which differ from the model's in small ways."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_aot, torch_inductor
from fxstruct._ir.loops import workspace_of
from fxstruct._ir.nodes import outputs_of
from fxstruct._ir.origin import Origin, origin_of
from fxstruct._ir.scratch import is_channels_last
from fxstruct._ir.timeline import Allocation, Timeline, Use
from fxstruct._sizes import Size, allocated, bytes_of
from fxstruct.passes._partition import RECOMPUTED_KEY, RETURNED_KEY


@dataclasses.dataclass(eq=False)
class _Block:
    """One allocation, under all the names that it is reused or viewed by."""

    size: Size
    start: int
    end: int
    tenants: list[tuple[int, Use, Origin]]  # what it holds, and from when


class LoweredGraph:
    """The forward or the backward graph, as Inductor lowered it."""

    def __init__(self, graph: fx.GraphModule, backward: bool) -> None:
        self.backward = backward
        self.lowering: Any = None
        self.inputs = {node.name: node for node in graph.graph.find_nodes(op="placeholder")}
        self.output_nodes = [getattr(node, "name", None) for node in outputs_of(graph)]
        self.returned = graph.graph.output_node().meta.get(RETURNED_KEY, 0)  # the other outputs are saved
        self.blocks: dict[str, _Block] = {}
        self.scratch: list[Allocation] = []
        self.outputs: list[_Block | None] = []
        self.steps = 0

    def read(self) -> None:
        """Fill in `blocks`, `scratch` and `outputs` from the scheduler's nodes and the wrapper's reuses."""
        if self.lowering is None:  # no kernel at all
            self.outputs = [None] * len(self.output_nodes)
            return
        self.blocks, self.outputs = {}, []
        with torch_inductor.inductor_state.set_graph_handler(self.lowering):
            self._read(self.lowering)

    def _read(self, lowering: Any) -> None:
        nodes = lowering.scheduler.nodes
        self.steps = len(nodes)
        if self.backward:
            self.blocks = {name: _Block(0, -1, 0, []) for name in lowering.graph_inputs}
        shared = []
        for step, node in enumerate(nodes):
            for buffer in node.get_outputs():
                name = buffer.get_name()
                if name not in lowering.removed_buffers or name in lowering.inplaced_to_remove:
                    self.blocks[name] = self._block(lowering, buffer.node, step)
                    shared += [(name, other) for other in (*buffer.get_aliases(), *buffer.get_mutations())]
            for dependency in node.read_writes.reads:
                if not torch_inductor.is_ordering_only(dependency) and dependency.name in self.blocks:
                    self.blocks[dependency.name].end = step
        self.scratch = list(self._scratch_of(lowering))
        for line in lowering.wrapper_code.lines:
            if type(line).__name__ == "ReuseLine":
                shared.append((line.reused_as.get_name(), line.node.get_name()))
        self._merge(shared)
        for output in lowering.graph_outputs:
            named = torch_inductor.is_tensor(output)
            self.outputs.append(self.blocks.get(output.maybe_get_name()) if named else None)

    def _block(self, lowering: Any, buffer: Any, step: int) -> _Block:
        ir = torch_inductor.inductor_ir
        size, start = 0, step
        layout = buffer.get_output_spec()
        if isinstance(layout, ir.Layout) and not isinstance(
            layout, (ir.NonOwningLayout, ir.MutationLayoutSHOULDREMOVE)
        ):
            owns = not (buffer.get_mutation_names() or buffer.get_inputs_that_alias_output())
            count = lowering.sizevars.remove_precomputed_replacements(layout.storage_size())
            size = allocated(count * layout.dtype.itemsize, layout.device) if owns else 0
        if isinstance(buffer, ir.MultiOutput) and buffer.inputs[0].get_name() in self.blocks:
            start = self.blocks[buffer.inputs[0].get_name()].start
        source = (
            buffer.get_origin_node() or getattr(buffer, "fx_node", None) or next(iter(buffer.origins), None)
        )
        while source is not None and not source.meta.get("stack_trace") and source.all_input_nodes:
            source = source.all_input_nodes[0]
        use = Use.TEMPORARY if self.backward else Use.ACTIVATION
        if source is not None and source.meta.get(RECOMPUTED_KEY):
            use = Use.RECOMPUTED
        return _Block(size, start, step, [(start, use, origin_of(source) if source else Origin("buffer"))])

    @staticmethod
    def _scratch_of(lowering: Any) -> Iterator[Allocation]:
        for step, node in enumerate(lowering.scheduler.nodes):
            call = getattr(node.node, "fx_node", None) if node.is_extern() else None
            if call is not None and not isinstance(node.node, torch_inductor.inductor_ir.MultiOutput):
                size = workspace_of(call, _all_channels_last(node.node.inputs[:3]))
                if size != 0:
                    yield Allocation(size, step, step, Use.TEMPORARY, origin_of(call))

    def _merge(self, shared: list[tuple[str, str]]) -> None:
        """Make one block of each pair of names that share memory."""
        names = {block: [name] for name, block in self.blocks.items()}
        for name, other in shared:
            new, old = self.blocks.get(name), self.blocks.get(other)
            if new is not None and old is None:  # it lives in an input of the forward
                new.size = 0
            if new is None or old is None or new is old:
                continue
            old.size = old.size if old.size != 0 or old.start < 0 else new.size
            old.start, old.end = min(old.start, new.start), max(old.end, new.end)
            old.tenants += new.tenants
            names[old] += names[new]
            self.blocks.update(dict.fromkeys(names.pop(new), old))


def _all_channels_last(operands: list[Any]) -> bool:
    tensors = (operand for operand in operands if isinstance(operand, torch_inductor.inductor_ir.IRNode))
    images = [strides for tensor in tensors if len(strides := tensor.maybe_get_stride() or []) == 4]
    return any(map(is_channels_last, images)) and all(strides[1] == 1 for strides in images)


def forward_timeline(forward: LoweredGraph) -> Timeline:
    """The forward alone, for when the backward has not been lowered yet."""
    allocations = _forward_allocations(forward, dict.fromkeys(forward.outputs, forward.steps))
    return Timeline(allocations, forward.steps, forward.steps + 1)


def read_timeline(forward: LoweredGraph, backward: LoweredGraph) -> Timeline:
    """Join both graphs into one step. A saved tensor lives until its last reader in backward."""
    boundary = forward.steps
    offset = boundary + 2  # the tangents arrive in a step of their own
    last = offset + backward.steps
    results = set(backward.outputs)

    def end_in_backward(name: str) -> int:
        block = backward.blocks.get(name)
        return last if block is None or block in results else offset + block.end

    ends: dict[_Block | None, int] = {}
    for index, (name, block) in enumerate(zip(forward.output_nodes, forward.outputs, strict=True)):
        is_saved = index >= forward.returned
        ends[block] = max(ends.get(block, boundary), end_in_backward(name) if is_saved and name else boundary)
        if not is_saved and block is not None:
            block.tenants.append((boundary, Use.OUTPUT, block.tenants[-1][2]))
    allocations = _forward_allocations(forward, ends)
    for name, node in backward.inputs.items():
        if torch_aot.is_tangent(node) and isinstance(node.meta.get("val"), torch.Tensor):
            end = end_in_backward(name) if torch_aot.frees_tangents() else last
            origin = Origin("an output's gradient")
            allocations.append(
                Allocation(bytes_of(node.meta["val"]), boundary + 1, end, Use.TEMPORARY, origin)
            )
    for block in dict.fromkeys(backward.blocks.values()):
        if block in results and block.tenants:
            start, _, origin = max(block.tenants, key=lambda tenant: tenant[0])
            block.tenants.append((start, Use.GRADIENT, origin))
        allocations += _tenancies(block, last - offset if block in results else block.end, offset)
    allocations += (a._replace(start=a.start + offset, end=a.end + offset) for a in backward.scratch)
    return Timeline(allocations, boundary, last + 1)


def _forward_allocations(forward: LoweredGraph, ends: dict[_Block | None, int]) -> list[Allocation]:
    """`ends` gives the last step of each block that outlives the forward."""
    allocations = [*forward.scratch]
    for block in dict.fromkeys(forward.blocks.values()):
        allocations += _tenancies(block, ends.get(block, block.end), 0)
    return allocations


def _tenancies(block: _Block, end: int, offset: int) -> list[Allocation]:
    """One allocation for each value that the block holds in turn."""
    if block.size == 0:
        return []
    tenants = sorted(block.tenants, key=lambda tenant: tenant[0])
    stops = [start - 1 for start, _, _ in tenants[1:]] + [end]
    return [
        Allocation(block.size, start + offset, stop + offset, use, origin)
        for (start, use, origin), stop in zip(tenants, stops, strict=True)
        if stop >= start
    ]
