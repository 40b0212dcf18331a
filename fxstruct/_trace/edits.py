"""Noticing that a traced graph has been edited, and carrying the edit to another module."""

import copy
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from fxstruct._compat import torch_modules
from fxstruct._errors import TraceError
from fxstruct._trace.trace import ModelGraph
from fxstruct.passes._restore import RestoreParts

Listing = tuple[object, ...]  # the code of a graph and of the modules that passes have added to it


def listing(graph: fx.GraphModule) -> Listing:
    added = _added_children(graph).items()
    return graph.code, *((n, listing(m) if isinstance(m, fx.GraphModule) else type(m)) for n, m in added)


def _added_children(graph: fx.GraphModule) -> dict[str, nn.Module]:
    own = set[str]()
    if isinstance(graph, ModelGraph):
        own = torch_modules.children_table(graph._source).keys() - graph._fxstruct_copied
    return {name: child for name, child in torch_modules.children_table(graph).items() if name not in own}


def attributes_read(module: ModelGraph) -> dict[str, object]:
    """The plain attributes of `module` itself that its graph reads."""
    names = (str(node.target).partition(".")[0] for node in module.graph.find_nodes(op="get_attr"))
    return {name: vars(module)[name] for name in names if name in vars(module) and name != "_source"}


def copy_graph(
    source: ModelGraph,
    target: ModelGraph,
    attributes: dict[str, object],
    copied: Callable[[Any], Any] = lambda value: value,
) -> None:
    """Give `target` the graph of `source`. It keeps its own constants, and its own outputs' Python values."""
    children = torch_modules.children_table(target)
    for name, child in _added_children(source).items():
        if not isinstance(child, RestoreParts):
            children[name] = copied(child)
        elif name not in children:
            children[name] = child
    vars(target).update(attributes, _fxstruct_copied=set(source._fxstruct_copied))
    target.graph = copy.deepcopy(source.graph)


def copy_to_tracer(module: ModelGraph, tracer: fx.Tracer, args: Any, kwargs: Any) -> Any:
    """Give `tracer` the nodes of `module`. Running its code would make constants of writes and draws."""
    graph, inputs = tracer.graph, module.graph.find_nodes(op="placeholder")
    copies: dict[fx.Node, Any] = {}
    if isinstance(args, fx.Proxy):  # it is the root, whose own inputs replace `*args` and `**kwargs`
        graph.erase_node(args.node), graph.erase_node(kwargs.node)
    else:
        given = dict(zip((node.target for node in inputs), args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(inputs) or given.keys() != {node.target for node in inputs}:
            raise TraceError(f"A transform is traced again with its example's arguments, which are {inputs}.")
        copies = {node: tracer.create_arg(given[node.target]) for node in inputs}
    results = graph.graph_copy(module.graph, copies)
    for node, clone in copies.items():
        if node.op in ("get_attr", "call_module"):
            clone.target = f"{tracer.path_of_module(module)}.{node.target}".lstrip(".")
    return fx.map_arg(results, tracer.proxy)  # type: ignore[arg-type]


def not_carried(reason: str) -> TraceError:
    return TraceError(
        f"The graph has been edited, and {reason}. That graph would not have the edit. "
        "Make the change in the model, or transform it again for this use and repeat the edit."
    )
