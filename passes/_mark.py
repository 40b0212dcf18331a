"""Labelling the nodes that belong to each call of a region."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from fxstruct._call.calling import run_subgraph
from fxstruct._compat import torch_checkpoint
from fxstruct._errors import OptionError
from fxstruct._regions.label import Region, RegionCall, calls_of, set_calls
from fxstruct._regions.marks import marks_for
from fxstruct._regions.policy import Choices
from fxstruct._regions.selectors import Selectors, select


def mark_regions(
    graph: fx.GraphModule,
    regions: Selectors = "auto",
    *,
    keep: Choices = None,
    model: nn.Module | None = None,
) -> fx.GraphModule:
    """Label each node that was traced inside one of `regions`, for `outline_regions`.

    `regions` and `keep` are as for `fxstruct.mark`. Nodes are placed by their `nn_module_stack`,
    which `symbolic_trace` and `torch.export` both record. Tracing drops most of a module's
    attributes, so pass the original `model` if a predicate reads them.
    """
    if not isinstance(graph, fx.GraphModule):
        raise OptionError(
            f"mark_regions takes a GraphModule, not a {type(graph).__name__}. Use fxstruct.mark."
        )
    if model is None:
        model = _skeleton(graph)
    blocks = select(model, regions)
    marks = marks_for({name or type(model).__name__: block for name, block in blocks.items()}, keep)
    by_path = {
        path: marks[module] for path, module in model.named_modules(remove_duplicate=False) if module in marks
    }
    label_regions(graph, by_path)
    return graph


def label_regions(
    graph: fx.GraphModule, by_path: Mapping[str, Region], enclosing: tuple[RegionCall, ...] = ()
) -> list[RegionCall]:
    """Label each node with the region calls that it ran in, and return those calls.

    A call is of a module whose path is in `by_path`, or is a checkpoint operator, as Dynamo leaves regions.
    """
    of_modules: dict[str, RegionCall] = {}
    of_operators: list[RegionCall] = []
    for node in graph.graph.nodes:
        calls = [*enclosing, *calls_of(node)]
        for key, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if path in by_path:
                calls.append(of_modules.setdefault(key, RegionCall(by_path[path])))
        if calls:
            set_calls(node, dict.fromkeys(calls))
        if node.target in (run_subgraph, torch_checkpoint.checkpoint_op):
            body = getattr(graph, node.args[0].target)
            call = next(reversed(calls_of(body)), None) or RegionCall(Region("checkpoint"))
            of_operators += [call, *label_regions(body, {}, (*calls, call))]
    return [*of_modules.values(), *of_operators]


def _skeleton(graph: fx.GraphModule) -> nn.Module:
    """Modules with the names, classes and parameters that the traced model had."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in graph.graph.nodes)
    classes = {path: _resolve(cls) for stack in stacks for path, cls in stack.values()}
    parameters = dict(graph.named_parameters(remove_duplicate=False))
    modules: dict[str, nn.Module] = {}

    def module_at(path: str, numbered: bool = False) -> nn.Module:
        if path not in modules:
            modules[path] = object.__new__(classes.get(path) or (nn.ModuleList if numbered else nn.Module))
            nn.Module.__init__(modules[path])
            parent, _, name = path.rpartition(".")
            if path:
                module_at(parent, name.isdigit()).add_module(name, modules[path])
        return modules[path]

    for path in classes:
        module_at(path)
    for path, parameter in parameters.items():
        parent, _, name = path.rpartition(".")
        module_at(parent).register_parameter(name, parameter)
    return module_at("")


def _resolve(cls: Any) -> Any:
    """Export records a class by its name."""
    if isinstance(cls, str):
        module, _, name = cls.rpartition(".")
        cls = getattr(sys.modules.get(module), name, None)
    return cls if isinstance(cls, type) else nn.Module
