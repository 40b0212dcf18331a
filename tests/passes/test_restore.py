import copy
import dataclasses
import pickle

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import fxstruct
from fxstruct.passes import mark_regions, outline_regions, restore_outputs
from tests.cases.subclass import Boxed, Tagged, tag
from tests.helpers import Output, Stack, rows


@dataclasses.dataclass
class Gaussian:
    mean: torch.Tensor
    spread: torch.Tensor


class Table(dict):
    """Its own flatten sorts the keys."""


pytree.register_pytree_node(
    Gaussian,
    lambda g: ([g.spread, g.mean], None),
    lambda parts, _: Gaussian(parts[1], parts[0]),
    serialized_type_name="tests.Gaussian",
    flatten_with_keys_fn=lambda g: (
        [(pytree.GetAttrKey(n), getattr(g, n)) for n in ("spread", "mean")],
        None,
    ),
)
pytree.register_pytree_node(
    Table,
    lambda t: ([t[key] for key in sorted(t)], sorted(t)),
    lambda parts, keys: Table(zip(keys, parts, strict=True)),
    serialized_type_name="tests.Table",
    flatten_with_keys_fn=lambda t: ([(pytree.MappingKey(key), t[key]) for key in sorted(t)], sorted(t)),
)


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x):
        return self.make(x + 1, x + 2)


@pytest.mark.parametrize("make", [Gaussian, lambda a, b: Table(z=a, a=b)], ids=["dataclass", "dict subclass"])
def test_a_registered_types_own_order_wins(make):
    model, x = Returns(make), torch.zeros(2)
    restored = restore_outputs(torch.export.export(model, (x,)).module(), model(x))(x)
    assert type(restored) is type(model(x))
    assert_close(pytree.tree_leaves(restored), pytree.tree_leaves(model(x)))


def unpickled(graph):
    return pickle.loads(pickle.dumps(graph))


def test_names_win_over_order():
    graph, x = fx.symbolic_trace(Returns(lambda a, b: {"a": a, "b": b})), torch.zeros(2)
    assert_close(restore_outputs(graph, {"b": x + 0, "a": x + 0})(x), {"a": x + 1, "b": x + 2})


def test_a_tree_spec_is_an_example():
    x = torch.zeros(2)
    graph = fx.symbolic_trace(lambda x: (x, x, None))
    restore_outputs(graph, pytree.tree_structure({"a": Gaussian(x, x), "b": [0]}))
    assert graph(x) == {"a": Gaussian(x, x), "b": [None]}
    with pytest.raises(fxstruct.StructureError, match="TreeSpec has 2 leaves"):
        restore_outputs(fx.symbolic_trace(lambda x: x), pytree.tree_structure([0, 0]))(x)


def test_one_tensor_may_fill_two_places():
    x = torch.zeros(2)
    assert restore_outputs(fx.symbolic_trace(lambda x: (x, x)), Output(x + 0, x + 0))(x).hidden is x


def test_a_plain_tensor_is_not_passed_off_as_a_wrapper():
    graph, boxed = fx.symbolic_trace(lambda x: x * 2), Boxed(torch.ones(2), "volt")
    assert restore_outputs(graph, boxed)(boxed).unit == "volt"
    with pytest.raises(fxstruct.StructureError, match="like is a Boxed, which holds its data in other"):
        graph(torch.ones(2))


@pytest.mark.parametrize(
    ("duplicate", "tracer"),  # torch's own exported module does not pickle
    [(copy.deepcopy, "symbolic_trace"), (copy.deepcopy, "export"), (unpickled, "symbolic_trace")],
)
@pytest.mark.parametrize("example", ["output", "tree spec"])
def test_a_restored_graph_survives_copies(duplicate, tracer, example):
    model, x = Stack(2), rows(4)
    graph = torch.export.export(model, (x,)).module() if tracer == "export" else fx.symbolic_trace(model)
    like = {"result": Output(torch.ones(()), tag(x, 2.0))}
    graph = restore_outputs(
        outline_regions(mark_regions(graph)), like if example == "output" else pytree.tree_structure(like)
    )
    result = duplicate(duplicate(graph))(x)["result"]
    assert set(graph.state_dict()) == set(model.state_dict())
    assert_close(result.loss, model(x).loss)
    assert type(result) is Output and (
        example != "output" or (type(result.hidden), result.hidden.gain) == (Tagged, 2)
    )
