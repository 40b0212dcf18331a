"""Labelling the nodes that belong to each call of a region or of a block, or between narrow places."""

import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxstruct._compat import torch_fakes, torch_modules, torch_tensors
from fxstruct._config import CHECKPOINT_GAIN
from fxstruct._errors import OptionError, warn
from fxstruct._regions.label import Region, RegionCall, calls_of, marks_for, set_calls
from fxstruct._regions.operators import COMPOSITES, MATMULS
from fxstruct._regions.policy import Choices
from fxstruct._regions.selectors import Selectors, as_list, block_names, select
from fxstruct._structure import subclass, tensors_in
from fxstruct.passes._markers import with_subgraphs

_DYNAMO_ROOT = re.compile(r"^[LG]\[(?:'args'\]\[\d+|'[^']*')\]")
_PRODUCTS = {*COMPOSITES, *MATMULS, "einsum"}


def mark_regions(
    graph: fx.GraphModule,
    regions: Selectors = "auto",
    *,
    keep: Choices = None,
    model: nn.Module | None = None,
) -> fx.GraphModule:
    """Label each node that was traced inside one of `regions`, for `outline_regions`.

        graph = torch.fx.symbolic_trace(model)
        outline_regions(mark_regions(graph, ["layers.*"]))

    Args:
        graph: From `symbolic_trace`, `torch.export` or Dynamo. Nodes are placed by their `nn_module_stack`,
            in its subgraphs for autocast and grad mode too.
        regions: As for `fxstruct.mark`.
        keep: What each region stores anyway, as for `fxstruct.region`.
        model: The original, if a predicate reads attributes. Tracing drops most of them.

    Returns:
        `graph`.
    """
    if not isinstance(graph, fx.GraphModule):
        raise OptionError(
            f"mark_regions takes a GraphModule, not a {type(graph).__name__}. Use fxstruct.mark."
        )
    nodes = [node for module in with_subgraphs(graph) for node in module.graph.nodes]
    if model is None:
        model = _skeleton(graph, nodes)
    blocks = select(model, regions := as_list(regions))
    marks = marks_for({name or type(model).__name__: block for name, block in blocks.items()}, keep)
    named = model.named_modules(remove_duplicate=False)
    by_path = {path: marks[module] for path, module in named if module in marks}
    _label(nodes, by_path)
    called = {by_path[path] for node in nodes for _, path, _ in _modules_of(node) if path in by_path}
    for selector in regions:
        if called.isdisjoint(marks[module] for module in select(model, [selector]).values()):
            warn(
                f"the selector {selector!r} marks nothing, because no node records a call of its modules. "
                "Name modules that this graph runs, and that its tracer did not take as part of a leaf."
            )
    return graph


def mark_blocks(graph: fx.GraphModule, model: nn.Module | None = None) -> fx.GraphModule:
    """Label the calls of the repeated modules as blocks, whose results a plan may keep or recompute.

    With no `model`, only numbered ones count: the graph may be one block, whose layers are repeated too.
    """
    nodes = list(graph.graph.nodes)
    names = block_names(_skeleton(graph, nodes) if model is None else model, "auto")
    names = [name for name in names if model is not None or name.rpartition(".")[2].isdigit()]
    _label(nodes, {name: Region(name, is_block=True) for name in names})
    return graph


def _label(nodes: Sequence[fx.Node], by_path: Mapping[str, Region]) -> None:
    calls: dict[str, RegionCall] = {}
    for node in nodes:
        inside = [(key, by_path[path]) for key, path, _ in _modules_of(node) if path in by_path]
        if inside:
            set_calls(node, (*calls_of(node), *(calls.setdefault(k, RegionCall(r)) for k, r in inside)))


def _modules_of(node: fx.Node) -> list[tuple[str, str, Any]]:
    """The module calls that `node` ran in, outermost first: a key for each, its path and its class."""
    stack = node.meta.get("nn_module_stack", {})
    return [(key, _plain_path(path), cls) for key, (path, cls) in stack.items()]


@functools.lru_cache(4096)
def _plain_path(path: str) -> str:
    """Dynamo spells a path as the expression that reaches it, such as L['self']._modules['layers'][0]."""
    if not _DYNAMO_ROOT.search(path):
        return path
    parts = re.findall(r"\w+", re.sub(r"\[slice\([^)]*\)\]", "", _DYNAMO_ROOT.sub("", path)))
    return ".".join(part for part in parts if part not in ("_modules", "_orig_mod", "getattr", "__dict__"))


def _skeleton(graph: fx.GraphModule, nodes: Sequence[fx.Node]) -> nn.Module:
    """Modules with the names, classes and parameters that the traced model had."""
    classes = {path: _resolve(cls) for node in nodes for _, path, cls in _modules_of(node)}
    parameters = dict(graph.named_parameters(remove_duplicate=False))
    for node in graph.graph.find_nodes(op="placeholder"):  # Dynamo makes them inputs
        if isinstance(value := node.meta.get("example_value"), nn.Parameter):
            readers = filter(None, map(_modules_of, node.users))
            parameters |= {f"{stack[-1][1]}.{node.name}".lstrip("."): value for stack in readers}
    modules: dict[str, nn.Module] = {}

    def module_at(path: str, numbered: bool = False) -> nn.Module:
        if path not in modules:
            modules[path] = object.__new__(classes.get(path) or (nn.ModuleList if numbered else nn.Module))
            nn.Module.__init__(modules[path])
            parent, _, name = path.rpartition(".")
            if path:
                torch_modules.children_table(module_at(parent, name.isdigit()))[name] = modules[path]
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


class _Cut(NamedTuple):
    end: int  # the place of the node after it
    width: int  # the bytes that cross it
    total: int  # the bytes that its part allocates


def mark_narrow_blocks(graph: fx.GraphModule) -> fx.GraphModule:
    """Label as a block each run of Dynamo's nodes that makes far more bytes than it hands on.

    A compiled backward unpacks all that it saved at once, so a graph in one piece would save nothing. What
    follows the last narrow place stays outside, as a head and its loss do.
    """
    nodes = [node for node in graph.graph.nodes if node.op != "get_attr"]
    made, freed = _storages(nodes)
    numbers, places = itertools.count(), range(len(nodes))
    for is_outside, group in itertools.groupby(places, lambda place: _is_outside(nodes[place])):
        run = list(group)
        for part in _parts(nodes, run[0], run[-1], made, freed) if is_outside else ():
            call = RegionCall(Region(f"part.{next(numbers)}", is_block=True))
            for node in part:
                set_calls(node, (*calls_of(node), call))
    return graph


def _is_outside(node: fx.Node) -> bool:
    return node.op.startswith("call_") and not any(call.region.is_block for call in calls_of(node))


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The plain fakes that Dynamo had for the value of `node`."""
    parts = (p for t in tensors_in(node.meta.get("example_value")) for p in subclass.innermost(t))
    return [p for p in parts if torch_tensors.is_ordinary(p) and not torch_tensors.is_functorch_wrapper(p)]


def _storages(nodes: Sequence[fx.Node]) -> tuple[list[int], dict[int, list[tuple[int, int]]]]:
    """The bytes that each node allocates; and by its last reader, the place and the bytes of each storage."""
    made, births, deaths = [0] * len(nodes), dict[int, tuple[int, int]](), dict[int, int]()
    for place, node in enumerate(nodes):
        for tensor in (t for source in (*node.all_input_nodes, node) for t in tensors_of(source)):
            if (key := torch_tensors.storage_key(tensor)) not in births:
                births[key] = place, torch_fakes.hint(tensor.untyped_storage().nbytes())
                made[place] += births[key][1]
            deaths[key] = place
    freed = defaultdict(list)
    for key, place in deaths.items():
        freed[place].append(births[key])
    return made, freed


def _parts(
    nodes: Sequence[fx.Node],
    first: int,
    last: int,
    made: Sequence[int],
    freed: dict[int, list[tuple[int, int]]],
) -> Iterator[Sequence[fx.Node]]:
    """Each part holds a product, so that fusion would have ended there, and ends where its width is least."""
    start = place = first
    total, width, may_end, best = 0, 0, False, None
    while place < last:
        node = nodes[place]
        total += made[place]
        width += made[place] - sum(size for birth, size in freed.get(place, ()) if birth >= start)
        if getattr(node.target, "__name__", node.target) in _PRODUCTS:
            data = (t for s in node.all_input_nodes for t in tensors_of(s) if not isinstance(t, nn.Parameter))
            read = sum(torch_fakes.hint(tensor.numel()) * tensor.itemsize for tensor in data)
            may_end = made[place] < CHECKPOINT_GAIN * read  # a cut would make a wide result whole
        in_region = not set(calls_of(node)).isdisjoint(calls_of(nodes[place + 1]))
        is_narrow = may_end and not in_region and 0 < CHECKPOINT_GAIN * width <= total
        if best and total - best.total >= CHECKPOINT_GAIN * best.width:
            yield nodes[start : best.end]
            start = place = best.end
            total, width, may_end, best = 0, 0, False, None
            continue
        if is_narrow and (best is None or width < best.width):
            best = _Cut(place + 1, width, total)
        place += 1
