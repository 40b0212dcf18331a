"""Making a graph return the structures and subclasses that tracing flattened."""

from typing import Any

from torch import fx

from fxstruct._compat import torch_tracing
from fxstruct._errors import StructureError
from fxstruct._structure import Spec, flatten, unflatten

_SPEC = "_output_spec"


def restore_outputs(graph: fx.GraphModule, like: Any) -> fx.GraphModule:
    """Make `graph` return what `like` is, an output of the original model, with new tensors in it.

    Types, fields, values that are not tensors, subclasses and their attributes all come from `like`.
    The distinct tensors that the graph returns must be in the order in which `like` holds them.
    """
    _, spec = flatten(like, "like")
    torch_tracing.return_unchanged(graph.graph)
    return return_through(graph, spec, graph.graph.output_node().args[0], rebuild)


def return_through(graph: fx.GraphModule, spec: Spec, returned: Any, builder: Any) -> fx.GraphModule:
    vars(graph)[_SPEC] = spec
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        spec_node = graph.graph.create_node("get_attr", _SPEC)
        output.args = (graph.graph.call_function(builder, (spec_node, returned)),)
    output.type = None
    graph.recompile()
    return graph


def rebuild(spec: Spec, returned: Any) -> Any:
    tensors, _ = flatten(returned)
    if len(tensors) != len(spec.paths):
        raise StructureError(
            f"The graph returns {len(tensors)} distinct tensors, "
            f"but the {spec.root.cls.__name__} to rebuild holds "
            f"{len(spec.paths)}. Give restore_outputs an output of the model that was traced."
        )
    return unflatten(tensors, spec)
