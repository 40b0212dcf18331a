"""Making a graph return the structures and subclasses that tracing flattened."""

from typing import Any

from torch import Tensor, fx, nn

from fxstruct._compat import torch_dynamo, torch_pytree, torch_tracing
from fxstruct._errors import OptionError, StructureError
from fxstruct._structure import Spec, flatten, unflatten
from fxstruct.passes._outline import unused_name


def restore_outputs(graph: fx.GraphModule, like: Any) -> fx.GraphModule:
    """Make `graph` return the structure that the original model did, with new tensors in it.

        graph = fxstruct.passes.restore_outputs(graph, like=model(x))

    Args:
        graph: Its distinct output tensors must be in the order in which `like` holds them. For a type in
            torch's pytree registry, that is the order of its own flatten.
        like: An output of the model, which gives the types, fields, other values, subclasses and attributes.
            Or a `TreeSpec`, whose leaves are then the leaves that the graph returns.

    Returns:
        `graph`, changed in place.
    """
    if not isinstance(graph, fx.GraphModule):
        raise OptionError(f"restore_outputs takes a GraphModule, not a {type(graph).__name__}.")
    if isinstance(like, torch_pytree.TreeSpec):
        restorer: nn.Module = RestoreTree(like)
    else:
        restorer = RestoreParts(like) if isinstance(like, Spec) else Restore(flatten(like, "like")[1])
    # As a submodule it stays one node when FX traces the code again, which is how a pickle is loaded.
    name = unused_name(graph, "restore_outputs")
    graph.add_module(name, restorer)
    torch_tracing.return_unchanged(graph.graph)
    output = graph.graph.output_node()
    with graph.graph.inserting_before(output):
        output.args = (graph.graph.call_module(name, output.args),)
    output.type = None
    graph.recompile()
    return graph


class Restore(nn.Module):
    """Puts the tensors of any structure into the one that `spec` describes."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec

    def extra_repr(self) -> str:
        return repr(self.spec)

    def forward(self, returned: object) -> object:
        return rebuild(self.spec, returned)


class RestoreParts(Restore):
    """For a graph that returns one part for each place in `spec`, each already of the right type."""

    @torch_dynamo.never_compiled
    def forward(self, returned: Any) -> object:
        return unflatten(returned, self.spec, in_place=True)


class RestoreTree(nn.Module):
    """Puts the leaves of any pytree into the one that `tree` describes."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self.tree = tree

    def forward(self, returned: object) -> object:
        leaves = torch_pytree.tree_leaves(returned)
        if len(leaves) != self.tree.num_leaves:
            leaves = flatten(returned)[0]  # it may be of a type that the registry does not know
        if len(leaves) != self.tree.num_leaves:
            raise StructureError(
                f"The graph returns {len(leaves)} tensors, but the TreeSpec has {self.tree.num_leaves} "
                "leaves. Give restore_outputs the spec of an output of the model that was traced."
            )
        return self.tree.unflatten(leaves)


@torch_dynamo.never_compiled
def rebuild(spec: Spec, returned: object) -> object:
    tensors, found = flatten(returned, spec.name)
    count = len(spec.tensor_rows)
    if len(tensors) < count:  # one tensor may be returned for two places
        repeated = [leaf for leaf in torch_pytree.tree_leaves(returned) if isinstance(leaf, Tensor)]
        tensors = repeated if len(repeated) == count else tensors
    elif len(tensors) == count == len(set(found.paths)) and set(found.paths) == set(spec.paths):
        by_path = dict(zip(found.paths, tensors, strict=True))
        tensors = [by_path[path] for path in spec.paths]  # names say more than order does
    if len(tensors) != count:
        raise StructureError(
            f"The graph returns {len(tensors)} distinct tensors, but the {spec.nodes[0].cls.__name__} to "
            f"rebuild holds {count}. Give restore_outputs an output of the model that was traced."
        )
    return unflatten(tensors, spec)
