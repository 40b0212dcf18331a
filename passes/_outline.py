"""Moving marked runs of nodes into submodules that are recomputed in backward, and out of subgraphs."""

import copy
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import fx, nn

from fxstruct._compat import torch_checkpoint, torch_ops
from fxstruct._errors import show_lines_of
from fxstruct._regions.label import Region, RegionCall, calls_of, set_calls
from fxstruct._tape import calling
from fxstruct._tape.calling import IN_STORED_PART, run_subgraph


class OwnForward(fx.GraphModule):
    """A GraphModule whose class supplies `forward`. The graph's own code is `run_graph`."""

    run_graph: Any

    def recompile(self) -> Any:
        code = super().recompile()
        generated: Any = type(self)  # FX gives every instance a class of its own
        generated.run_graph = vars(generated)["forward"]
        del generated.forward
        stack_traces = {node.name: node.meta.get("stack_trace") or "" for node in self.graph.nodes}
        for function in (functions := [generated.run_graph.__code__]):
            show_lines_of(function, stack_traces)
            functions += filter(inspect.iscode, function.co_consts)  # those of its regions
        return code


class RegionModule(OwnForward):
    """Runs its graph as a region. It has no state of its own, so it adds no `state_dict` keys."""

    _is_impure = True

    def __init__(self, root: nn.Module, graph: fx.Graph, region: Region | None = None) -> None:
        super().__init__(root, graph, "Stored" if region and region.stored else "Recomputed")
        self.region = region or Region("region")

    def forward(self, *args: Any) -> Any:
        if self.region.is_block:
            return self.run_graph(*args)
        return calling.call(self.region, self.run_graph, args, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "RegionModule":
        return _as_region(super().__deepcopy__(memo), copy.deepcopy(self.region, memo))

    def __reduce__(self) -> Any:
        return _as_region, (fx.GraphModule(self, copy.deepcopy(self.graph)), self.region)


def _as_region(module: fx.GraphModule, region: Region) -> RegionModule:
    """Pickles of outlined graphs name this function, so it keeps its name and its place."""
    return RegionModule(module, module.graph, region)


def into_submodules(graph: fx.GraphModule) -> fx.GraphModule:
    """Move each labelled region and block into a submodule, for a compiler or a plan. Returns `graph`.

    A submodule takes parameters and layers as arguments, so they stay where they are.
    """
    for region, run in labelled_runs([node for node in graph.graph.nodes if node.op.startswith("call_")]):
        prefix = "stored" if region.stored else "block" if region.is_block else "region"
        outline(graph, run, f"{prefix}_{region.name}", functools.partial(_region_module, region))
    graph.recompile()
    return graph


def labelled_runs(nodes: list[fx.Node]) -> Iterator[tuple[Region, list[fx.Node]]]:
    """Yield each outermost call's nodes, from its first to its last, with its label taken off."""
    ends = {call: index for index, node in enumerate(nodes, 1) for call in calls_of(node)}
    start = 0
    while start < len(nodes):
        if (call := max(calls_of(nodes[start]), key=ends.__getitem__, default=None)) is not None:
            for node in (run := nodes[start : ends[call]]):
                set_calls(node, (other for other in calls_of(node) if other is not call))
            yield call.region, run
        start = start + 1 if call is None else ends[call]


def _region_module(region: Region, root: nn.Module, graph: fx.Graph) -> nn.Module:
    module = RegionModule(root, graph, region)
    return into_submodules(module) if any(map(calls_of, graph.nodes)) else module


def outline(
    parent: fx.GraphModule, nodes: list[fx.Node], name: str, make: Callable[[nn.Module, fx.Graph], nn.Module]
) -> None:
    """Move `nodes` into the submodule that `make` builds from their graph, and call that in their place."""
    outer, inner = parent.graph, fx.Graph()
    with outer.inserting_after(nodes[-1]):
        end = outer.call_function(tuple)  # marks the place while the nodes around it change
    nodes = [_layer_as_argument(outer, node) for node in nodes]
    members = set(nodes)
    sources = dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in members)
    bodies = [source for source in sources if _is_body(source)]
    inputs = [source for source in sources if source not in bodies]
    outputs = [node for node in nodes if not members.issuperset(node.users)]

    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node, copy_ in copies.items():
        copy_.meta.update(_value_meta(node))
    for node in (*bodies, *nodes):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in outputs))

    parent.add_module(name := unused_name(parent, re.sub(r"\W+", "_", name)), make(parent, inner))
    with outer.inserting_before(end):
        results = outer.call_module(name, tuple(inputs))
        first, last = (node.meta.get("nn_module_stack", {}) for node in (nodes[0], nodes[-1]))
        results.meta["nn_module_stack"] = stack = {key: first[key] for key in first if key in last}
        for index, node in enumerate(outputs):
            result = outer.call_function(operator.getitem, (results, index), name=f"{node.name}_out")
            result.meta = {**_value_meta(node), "nn_module_stack": stack}
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in [end, *reversed(nodes), *(body for body in bodies if members.issuperset(body.users))]:
        outer.erase_node(node)


def _value_meta(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("example_value", "val", "tensor_meta") if key in node.meta}


def _is_body(node: fx.Node) -> bool:
    """Whether `node` reads the graph of a higher-order operator, which is code and no argument."""
    is_higher_order = any(isinstance(user.target, torch_ops.HigherOrderOperator) for user in node.users)
    value = getattr(node.graph.owning_module, str(node.target), None) if node.op == "get_attr" else None
    return is_higher_order and isinstance(value, fx.GraphModule)


def _layer_as_argument(graph: fx.Graph, node: fx.Node) -> fx.Node:
    if node.op != "call_module":
        return node
    with graph.inserting_before(node):
        layer = graph.create_node("get_attr", node.target)
        replacement = graph.call_function(call_layer, (layer, *node.args), node.kwargs)
    node.replace_all_uses_with(replacement, propagate_meta=True)
    graph.erase_node(node)
    return replacement


def call_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


def unused_name(module: nn.Module, stem: str) -> str:
    names: Iterable[str] = itertools.chain([stem], (f"{stem}_call{n}" for n in itertools.count(2)))
    return next(name for name in names if not hasattr(module, name))


def inline_regions(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each region, and each stock checkpoint, by its nodes with their label. Returns `graph`."""
    for node in list(graph.graph.nodes):
        if node.target in (run_subgraph, torch_checkpoint.checkpoint_op):
            attribute, *args = node.args
            body = inline_regions(getattr(graph, attribute.target))
            stock = Region("checkpoint", context_fn=torch_checkpoint.context_fn_of(body))
            call = next(reversed(calls_of(body)), RegionCall(stock))
            stored = RegionCall(Region("kept", stored=True))
            for clone in inline(graph, node, body, args):
                if IN_STORED_PART not in clone.meta.get("custom", ()):
                    stored = RegionCall(stored.region)
                    set_calls(clone, (call, *calls_of(clone)))
                else:
                    set_calls(clone, (call, stored, *calls_of(clone)))
            graph.graph.erase_node(attribute)
            delattr(graph, attribute.target)
    return graph


def inline(graph: fx.GraphModule, call: fx.Node, body: fx.GraphModule, args: Any) -> list[fx.Node]:
    """Replace `call`, whose results are only taken one by one, by copies of the nodes of `body`."""
    outer, copies = graph.graph, dict(zip(body.graph.find_nodes(op="placeholder"), args, strict=True))
    with outer.inserting_before(call):
        results: Any = outer.graph_copy(body.graph, copies)
    for attribute in body.graph.find_nodes(op="get_attr"):
        copies[attribute].target = name = unused_name(graph, attribute.target)
        setattr(graph, name, operator.attrgetter(attribute.target)(body))
    for taker in list(call.users):
        taker.replace_all_uses_with(results[taker.args[1]])
        outer.erase_node(taker)
    outer.erase_node(call)
    return [clone for node, clone in copies.items() if node.op != "placeholder"]
