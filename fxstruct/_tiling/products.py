"""Products with frozen weights that are quantized, as a custom Function or as a tensor subclass.

Dynamo's graphs of a Function's forward and backward show that its rows are independent, so it is one term,
and a tile runs both as written. A subclass is made dense once.
"""

import itertools
import types
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxstruct._compat import torch_autograd, torch_modes, torch_tensors
from fxstruct._compat.torch_ops import name_of
from fxstruct._regions.operators import ROW_WISE_CALLS
from fxstruct._structure import tensors_in

_numbers = itertools.count()
# Beside views, the operators that are linear in one operand and treat each of its rows alike.
_LINEAR = frozenset({
    "mm", "matmul", "linear", "mul", "_to_copy", "clone", "_unsafe_view", "_weight_int8pack_mm",
    "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu",
})  # fmt: skip


class FrozenProduct:
    """Stands for one such call, where a graph or a term has an operator."""

    __name__ = "frozen_product"
    overloadpacket = types.SimpleNamespace(__name__=__name__)
    is_view, tags = False, ()

    def __init__(self, graphs: Sequence[fx.GraphModule], position: int, options: dict[str, Any]) -> None:
        self._graphs, self._position, self._options, self._number = graphs, position, options, next(_numbers)

    def __call__(self, rows: Tensor, others: Sequence[Any]) -> Any:
        args = *others[: self._position], rows, *others[self._position :]
        return torch_autograd.apply_traced(*self._graphs, *args, **self._options)[0]

    def __repr__(self) -> str:
        return f"{self.__name__}{self._number}"


def name_frozen_products(module: fx.GraphModule) -> None:
    """Replace each traced Function that is such a product."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch_autograd.traced_function):
        attributes, args = node.args[:2], list(node.args[2:])
        graphs = [getattr(module, attribute.target) for attribute in attributes]
        trained = [i for i, arg in enumerate(args) if getattr(_value(arg), "requires_grad", False)]
        # Torch 2.11 adds values from inside forward to the results, which nothing reads.
        takers = [user for user in node.users if user.users]
        if len(trained) != 1 or [user.args[1:] for user in takers] != [(0,)]:
            continue
        if not _is_product(graphs[0], graphs[1], trained[0]):
            continue
        (taker,) = takers
        product, rows = FrozenProduct(graphs, trained[0], dict(node.kwargs)), args.pop(trained[0])
        with graph.inserting_before(node):
            call = graph.call_function(product, (rows, tuple(args)))
            taker.replace_all_uses_with(call, propagate_meta=True)
        for old in (*node.users, node, *attributes):
            graph.erase_node(old)


def _value(arg: object) -> object:
    return arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg


def _is_product(forward: fx.GraphModule, backward: fx.GraphModule, position: int) -> bool:
    outputs, saved = cast(Any, forward.graph.output_node().args[0])
    rows = _row_wise_nodes(forward.graph, position)
    is_one_result = isinstance(outputs, (tuple, list)) and rows.intersection(outputs) == {outputs[0]}
    gradients = [node for node in cast(Any, backward.graph.output_node().args[0]) if node is not None]
    return (
        is_one_result and rows.isdisjoint(saved) and _row_wise_nodes(backward.graph, 0).issuperset(gradients)
    )


def _row_wise_nodes(graph: fx.Graph, position: int) -> set[fx.Node]:
    """The nodes that are made from one placeholder, if each takes its rows one by one. Otherwise none."""
    found = {graph.find_nodes(op="placeholder")[position]}
    for node in graph.nodes:
        if node.op != "output" and not found.isdisjoint(node.all_input_nodes):
            _, *others = node.all_input_nodes
            ranks = [getattr(_value(other), "ndim", 0) for other in others]  # a weight, and then vectors
            is_plain = found.isdisjoint(others) and ranks[:1] in ([], [2]) and max(ranks[1:], default=0) < 2
            if name_of(node.target) not in ROW_WISE_CALLS or not is_plain:
                return set()
            found.add(node)
    return found


def dense_weight(weight: Tensor, rows: Tensor) -> Tensor | None:
    """Return a plain tensor that `F.linear` treats as it does `weight`, a tensor subclass.

    It is the product with an identity matrix. None says that the subclass does more to `rows` than multiply
    them, as one that quantizes activations does.
    """
    identity = torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)
    with torch.no_grad(), _Linearity(identity) as linearity:
        product = F.linear(identity, weight)
    return product.t() if linearity.holds and linearity.depends(product) else None


class _Linearity(torch_modes.TorchDispatchMode):
    """Follows one tensor through a call, and notes whether only linear operators read it."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dependent = {torch_tensors.storage_key(source): source}
        self.holds = True

    def depends(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and torch_tensors.is_ordinary(tensor)
        return is_plain and torch_tensors.storage_key(tensor) in self._dependent

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(map(torch_tensors.defines_dispatch, types)):
            return NotImplemented  # the operators on its parts come back here
        result = op(*args, **kwargs or {})
        if count := sum(map(self.depends, tensors_in([*args, *(kwargs or {}).values()]))):
            is_linear = count == 1 and (op.is_view or op.overloadpacket.__name__ in _LINEAR)
            self.holds &= is_linear and type(result) is Tensor and result.is_floating_point()
            if self.holds:
                self._dependent[torch_tensors.storage_key(result)] = result
        return result
