"""Regions whose nodes stay in their graph, between two markers, where every other pass reaches them."""

import contextlib
import copy
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fxstruct._compat import torch_checkpoint, torch_tracing
from fxstruct._compat.patches import overriding
from fxstruct._context import context
from fxstruct._errors import OptionError, TraceError, warn
from fxstruct._regions.label import Region, RegionCall, calls_of, read_annotations, set_calls
from fxstruct._tape import calling, recording
from fxstruct.passes._code import BEGIN, END, with_functions
from fxstruct.passes._outline import OwnForward, RegionModule, labelled_runs, unused_name

_MODES = ("wrap_with_autocast", "wrap_with_set_grad_enabled")  # export's operators for `with` statements
_OPEN = "_fxstruct_open"  # on an interpreter that is running: the regions that it has entered


class Marker(nn.Module):
    """A graph calls it where a region begins, and where it ends. It adds no `state_dict` keys.

    Generated code calls it once instead, with the nodes between as a function.
    """

    _is_impure = True

    def __new__(cls, *_: object) -> "Marker":
        self = super().__new__(cls)
        for patch in _PATCHES:  # here, so that copies and pickles hold them too
            patch.hold(self)
        return self

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (tracer := symbolic_tracer()) is None:
            return super().__call__(*args)
        path = tracer.path_of_module(self)  # FX is tracing the code again, as it does to load a pickle
        if isinstance(args[0], str):
            return tracer.create_proxy("call_module", path, args, {})
        begin = tracer.create_proxy("call_module", path, (BEGIN,), {})
        results = args[0](*args[1:])
        tracer.create_proxy("call_module", path, (END, begin), {})
        return results

    def forward(self, body: str | Callable[..., Any], *args: Any) -> Any:
        if not isinstance(body, str):
            return calling.call(self.region, body, args, {})
        if body == BEGIN and not torch.compiler.is_dynamo_compiling() and recording.can_record():
            problem = f"region {self.region.name!r} stores its activations, since a pass parted its markers."
            self.region.warn("parted", f"{problem} Run that pass before outline_regions.")
        return None

    def __getattr__(self, name: str) -> Any:
        if name in ("graph", "recompile"):
            raise AttributeError(f"A region has no {name}. Edit its nodes in the graph that calls it.")
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TraceError(
            f"TorchScript cannot express region {self.region.name!r}. Script fxstruct.unmark(graph) instead."
        )


def symbolic_tracer() -> fx.Tracer | None:
    """The tracer that is running this code on proxies, and not on tensors."""
    on_tensors = torch_checkpoint.is_exporting() or get_proxy_mode() is not None
    return None if on_tensors else torch_tracing.running_tracer()


def _generate(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A pass may copy markers to a graph of its own, so this looks for them in every graph."""
    graph: fx.Graph = args[0]
    if not any(node.op == "call_module" and _is(node, BEGIN) for node in graph.nodes):
        return own(*args, **kwargs)
    with graph.on_generate_code(lambda users: lambda body: with_functions(users(body) if users else body)):
        return own(*args, **kwargs)


def _interpret(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Leave the regions that an interpreter has entered, even if a node fails."""
    with contextlib.ExitStack() as vars(args[0])[_OPEN]:
        return own(*args, **kwargs)


def _interpret_marker(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) < 3 or not isinstance(marker := args[0].fetch_attr(args[1]), Marker):
        return own(*args, **kwargs)
    if args[2][0] == END:
        return args[2][1].close() if isinstance(args[2][1], contextlib.ExitStack) else None
    if (running := vars(args[0]).get(_OPEN)) is None or context.observer or symbolic_tracer():
        return own(*args, **kwargs)
    region = running.enter_context(contextlib.ExitStack())
    keeps, around = calling.policy_and_context(marker.region)
    region.enter_context(calling.entered(marker.region, keeps, ()))
    region.enter_context(around or contextlib.nullcontext())
    return region


_PATCHES = (
    overriding(fx.Graph, "python_code", _generate),
    overriding(fx.Interpreter, "run", _interpret),
    overriding(fx.Interpreter, "call_module", _interpret_marker),
)


def _is(node: fx.Node, side: str) -> bool:
    return bool(node.args) and isinstance(node.args[0], str) and node.args[0] == side


def outline_regions(graph: fx.GraphModule) -> fx.GraphModule:
    """Make each labelled region recompute its activations in backward.

        outline_regions(mark_regions(graph, ["layers.*"]))
        graph.print_readable()  # calls self.region_layers_0, and so on

    The region's nodes stay where they are, between two calls of a new submodule, `region_<name>`. Other
    passes may run afterwards, and what they put between those calls belongs to the region. Regions may nest.

    Args:
        graph: Labelled by `mark_regions`, or traced from a marked model.

    Returns:
        `graph`.
    """
    if not isinstance(graph, fx.GraphModule):
        raise OptionError(f"outline_regions takes a GraphModule, not a {type(graph).__name__}.")
    if not place_markers(graph) and not any(isinstance(part, RegionModule) for part in graph.modules()):
        warn("outline_regions found no labels in this graph, so it saves nothing. Call mark_regions first.")
    return graph


def place_markers(graph: fx.GraphModule) -> int:
    """Replace the labels of `graph` and its subgraphs by markers. Returns the number of regions."""
    modules = lift_markers(graph)
    read_annotations(node for module in modules for node in module.graph.nodes)
    for module in reversed(modules):  # a region that covers a whole subgraph goes around its call
        for node, body in _subgraphs(module):
            inside = [inner for inner in _calls(body) if inner.target is not operator.getitem]
            whole = [call for call in calls_of(inside[0]) if call in calls_of(inside[-1])] if inside else []
            own = {call for inner in inside for call in calls_of(inner)}
            set_calls(node, dict.fromkeys([*(call for call in calls_of(node) if call not in own), *whole]))
            for inner in _calls(body):
                set_calls(inner, (call for call in calls_of(inner) if call not in whole))
    count = sum(_place(module, _calls(module)) for module in modules)
    for module in modules:
        module.recompile()
    return count


def _place(module: fx.GraphModule, nodes: list[fx.Node]) -> int:
    count = 0
    for region, run in labelled_runs(nodes):
        is_repeated = any(call in calls_of(run[-1]) and not call.region.stored for call in calls_of(run[0]))
        has_options = region.stored or region.offload or region.kept_ops or region.context_fn
        if (has_options or not is_repeated) and any(node.target is not operator.getitem for node in run):
            stem = re.sub(r"\W+", "_", f"{'stored' if region.stored else 'region'}_{region.name}")
            module.add_module(name := unused_name(module, stem), Marker(region))
            with module.graph.inserting_before(run[0]):
                begin = module.graph.call_module(name, (BEGIN,))
            with module.graph.inserting_after(run[-1]):
                module.graph.call_module(name, (END, begin))
            count += 1
        count += _place(module, run)
    return count


def lift_markers(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """Replace the markers of `graph` by labels. Returns it and its subgraphs, which need a `recompile`."""
    modules = with_subgraphs(graph)
    for module in modules:
        markers = {name: part for name, part in module.named_modules() if isinstance(part, Marker)}
        around: dict[object, RegionCall] = {}
        found = [node for node in _calls(module) if node.op == "call_module" and node.target in markers]
        for node in _calls(module):
            if node.op != "call_module" or node.target not in markers:
                set_calls(node, (*calls_of(node), *around.values()))
            elif _is(node, BEGIN):
                around[node] = RegionCall(markers[node.target].region)
            else:
                around.pop(node.args[1], None)
        for node in reversed(found):
            for user in list(node.users):  # the end may be in another graph
                user.args = fx.map_arg(user.args, lambda source: None if source is node else source)  # noqa: B023
            module.graph.erase_node(node)
            module.delete_submodule(str(node.target))
    return modules


def remove_regions(graph: fx.GraphModule) -> None:
    """Make `graph` the plain graph again, with no markers and no labels."""
    for module in lift_markers(graph):
        read_annotations(module.graph.nodes)
        for node in filter(calls_of, module.graph.nodes):
            set_calls(node, ())
        module.recompile()


def with_subgraphs(graph: fx.GraphModule) -> list[fx.GraphModule]:
    """`graph` and the graphs that it calls, outermost first, ready to be changed."""
    found = [graph]
    for node, body in _subgraphs(graph):
        if node.op == "call_function":  # an exported program shares these with each of its modules
            own = fx.GraphModule(body, copy.deepcopy(body.graph))
            graph.add_submodule(str(_body_of(node).target), body := own)
        found += with_subgraphs(body)
    return list(dict.fromkeys(found))


def _subgraphs(graph: fx.GraphModule) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    for node in _calls(graph):
        if node.op == "call_module" or getattr(node.target, "__name__", None) in _MODES:
            body = graph.get_submodule(str((node if node.op == "call_module" else _body_of(node)).target))
            if isinstance(body, fx.GraphModule) and not isinstance(body, OwnForward):
                yield node, body


def _body_of(node: fx.Node) -> fx.Node:
    return next(source for source in node.all_input_nodes if source.op == "get_attr")


def _calls(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op.startswith("call_")]
