"""A traced graph in three stages, so that a compiler is given nothing but tensors and torch calls."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from fxstruct._trace import edits, nodes
from fxstruct._trace.trace import ModelGraph
from fxstruct.passes._outline import OwnForward
from fxstruct.passes._restore import Restore

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_ORIGIN_KEYS = ("nn_module_stack", "stack_trace")


class Stages(NamedTuple):
    reads: list[tuple[int, list[int]]]  # for each input that is a structure, its position and the rows read
    core: ModelGraph  # takes the inputs, and then the parts that are read
    restore: nn.Module

    def around(self, run_core: Callable[..., object]) -> Callable[..., object]:
        def run(*inputs: object) -> object:
            parts = [part for position, rows in self.reads for part in nodes.parts_of(inputs[position], rows)]
            return self.restore(run_core(*inputs, *parts))

        return run


def stages_of(module: ModelGraph) -> Stages:
    """Split off the taking apart of the inputs and the restoring of the outputs."""
    core = ModelGraph(module._source)
    edits.copy_graph(module, core, edits.attributes_read(module))
    graph, reads = core.graph, []
    inputs = graph.find_nodes(op="placeholder")
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_call):
        for parts in graph.find_nodes(op="call_function", target=nodes.parts_of):
            structure, rows = parts.args
            items = list(parts.users)
            if structure in inputs and all(item.target is operator.getitem for item in items):
                reads.append((inputs.index(structure), [rows[item.args[1]] for item in items]))
                for item in items:
                    item.replace_all_uses_with(graph.placeholder(f"part_{item.name}"))
    for parts in graph.find_nodes(op="call_function", target=nodes.parts_of):
        if not any(item.users for item in parts.users):
            for node in (*parts.users, parts):
                graph.erase_node(node)
    output = graph.output_node()
    last: Any = output.args[0]
    restore: nn.Module = nn.Identity()
    if getattr(last, "op", None) == "call_module" and isinstance(core.get_submodule(last.target), Restore):
        restore, output.args = core.get_submodule(last.target), last.args
        graph.erase_node(last)
    core.recompile()
    return Stages(reads, core, restore)


def with_origins(backend: Callable[..., object], core: ModelGraph) -> Callable[..., object]:
    """`backend`, for graphs whose nodes say where in the model they came from, and not where in `core`."""

    def compile_graph(module: fx.GraphModule, inputs: Sequence[object], **settings: object) -> object:
        traced = _nodes_by_line(core)
        for graph in (part.graph for part in module.modules() if isinstance(part, fx.GraphModule)):
            for node in graph.nodes:
                lines = _FRAME.findall(node.meta.get("stack_trace") or "")
                if source := next(filter(None, map(traced.get, reversed(lines))), None):
                    node.meta.update({key: source.meta[key] for key in _ORIGIN_KEYS if key in source.meta})
        return backend(module, inputs, **settings)

    return compile_graph


def _nodes_by_line(core: ModelGraph) -> dict[tuple[str, str], fx.Node]:
    """Each line of generated code begins with the name of its node."""
    found = {}
    for module in (part for part in core.modules() if isinstance(part, OwnForward)):
        by_name = {node.name: node for node in module.graph.nodes}
        for number, line in enumerate(module.code.split("\n"), 1):
            if node := by_name.get(line.lstrip().partition(" ")[0]):
                found[module.run_graph.__code__.co_filename, str(number)] = node
    return found


class Weighted(nn.Module):
    """Calls a graph, and has its weights but not its layers, which a graph never calls."""

    def __init__(self, graph: ModelGraph) -> None:
        super().__init__()
        self.weights = nn.ParameterList(graph.parameters())
        self.run = graph.run_graph

    def forward(self, *inputs: object) -> object:
        return self.run(*inputs)
