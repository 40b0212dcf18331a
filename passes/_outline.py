"""Moving each marked run of nodes into a submodule that is recomputed in backward."""

import copy
import itertools
import operator
import re
from collections.abc import Iterable
from typing import Any

from torch import fx, nn

from fxstruct._call import calling
from fxstruct._regions.label import CALLS_KEY, Region, RegionCall, calls_of, set_calls


class OwnForward(fx.GraphModule):
    """A GraphModule whose class supplies `forward`. The graph's own code is `run_graph`."""

    run_graph: Any

    def recompile(self) -> Any:
        code = super().recompile()
        generated: Any = type(self)  # FX gives every instance a class of its own
        generated.run_graph = vars(generated)["forward"]
        del generated.forward
        return code


class RegionModule(OwnForward):
    """Runs its graph as a region. It has no state of its own, so it adds no `state_dict` keys."""

    def __init__(self, root: nn.Module, graph: fx.Graph, region: Region | None = None) -> None:
        super().__init__(root, graph, "Stored" if region and region.stored else "Recomputed")
        self.region = region or Region("region")

    def forward(self, *args: Any) -> Any:
        return calling.call(self.region, self.run_graph, args, {})

    def __deepcopy__(self, memo: dict[int, Any]) -> "RegionModule":
        return _as_region(super().__deepcopy__(memo), copy.deepcopy(self.region, memo))

    def __reduce__(self) -> Any:
        return _as_region, (fx.GraphModule(self, copy.deepcopy(self.graph)), self.region)


def _as_region(module: fx.GraphModule, region: Region) -> RegionModule:
    """Pickles of outlined graphs name this function, so it keeps its name and its place."""
    return RegionModule(module, module.graph, region)


def outline_regions(graph: fx.GraphModule) -> fx.GraphModule:
    """Replace each region that `mark_regions` labelled by a call of a new submodule, `region_<name>`.

    The submodule drops its activations, and replays its operators when backward needs them. It takes
    parameters and layers as arguments, so they stay where they are. Regions may nest.
    """
    nodes = [node for node in graph.graph.nodes if node.op.startswith("call_")]
    extents: dict[RegionCall, list[int]] = {}
    for index, node in enumerate(nodes):
        for call in calls_of(node):
            extents.setdefault(call, [index, index])[1] = index

    def outermost(node: fx.Node) -> RegionCall | None:
        return max(calls_of(node), key=lambda call: extents[call][1] - extents[call][0], default=None)

    for label, run in [(label, list(run)) for label, run in itertools.groupby(nodes, outermost)]:
        if label is not None:
            _outline(graph, label, run)
    graph.recompile()
    return graph


def _outline(parent: fx.GraphModule, call: RegionCall, nodes: list[fx.Node]) -> None:
    """Move `nodes` into a new submodule of `parent`, and call that in their place."""
    outer, inner = parent.graph, fx.Graph()
    with outer.inserting_after(nodes[-1]):
        end = outer.call_function(tuple)  # marks the place while the nodes around it change
    nodes = [_layer_as_argument(outer, node) for node in nodes]
    members = set(nodes)
    inputs = list(dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in members))
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
        set_calls(copies[node], (other for other in calls_of(node) if other is not call))
    inner.output(tuple(copies[node] for node in outputs))

    prefix = "stored" if call.region.stored else "region"
    name = unused_name(parent, re.sub(r"\W+", "_", f"{prefix}_{call.region.name}"))
    parent.add_module(name, outline_regions(RegionModule(nn.Module(), inner, call.region)))
    with outer.inserting_before(end):
        results = outer.call_module(name, tuple(inputs))
        for index, node in enumerate(outputs):
            result = outer.create_node(
                "call_function", operator.getitem, (results, index), name=f"{node.name}_out"
            )
            result.meta = {key: value for key, value in node.meta.items() if key != CALLS_KEY}
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in [end, *reversed(nodes)]:
        outer.erase_node(node)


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
