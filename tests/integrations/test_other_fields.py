"""The containers and engines of other fields, as far as torch alone can stand for them."""

import functools
import weakref

import pytest
import torch
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._structure import flatten, unflatten
from tests.helpers import Layer, Stack, assert_same_training, peak, rows, twins

MIB = 2**20


def assert_same_gradients(model, plain):
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


class Store:
    def __init__(self, parent, x):
        self.parent, self.x = weakref.ref(parent), x


class Graph:
    """Its store knows it weakly, as in a graph library's container."""

    def __init__(self, x):
        self.store = Store(self, x)


def test_a_weak_reference_follows_what_is_rebuilt_and_nothing_else():
    graph, outside = Graph(rows(2)), Graph(rows(2))
    tensors, spec = flatten([weakref.ref(graph), graph, weakref.ref(outside)])
    before, rebuilt, other = unflatten([2 * tensor for tensor in tensors], spec)
    assert len(tensors) == 1 and rebuilt is not graph
    assert rebuilt.store.parent() is rebuilt and before() is rebuilt and other() is outside


def test_a_transformed_model_returns_a_container_with_a_weak_parent():
    class Network(Stack):
        def forward(self, graph):
            return Graph(super().forward(graph.store.x).hidden)

    model, graph = Network(2), Graph(rows(8))
    run = fxstruct.transform(model, (Graph(rows(8)),), regions=["layers.*"])
    output = run(graph)
    assert output.store.parent() is output
    torch.testing.assert_close(output.store.x, model(graph).store.x)


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("passes", [1, 2])
def test_a_limit_holds_under_compiled_autograd(passes):
    (model, plain), x = twins(Stack(4)), rows()

    def step(model):
        loss = model(x).loss
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            for later in reversed(range(passes)):
                loss.backward(retain_graph=bool(later))

    fxstruct.limit(model, 7 * MIB)
    for _ in range(3):
        assert peak_bytes(lambda: step(model)) <= 7 * MIB < peak_bytes(lambda: step(plain))
    assert_same_gradients(model, plain)


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
def test_a_limit_holds_when_backward_is_split_into_inputs_and_weights():
    """As a zero-bubble pipeline runs a stage, after one step that only learns its shapes."""
    (model, plain), x = twins(Stack(4)), rows().requires_grad_()

    def step(model):
        loss = model(x).loss
        torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward(inputs=list(model.parameters()))

    fxstruct.limit(model, 7 * MIB)
    torch.autograd.grad(model(x).loss, x)
    for _ in range(4):
        assert peak_bytes(lambda: step(model)) <= 7 * MIB < peak_bytes(lambda: step(plain))
    assert not fxstruct.plan_of(model).is_profiling
    assert_same_gradients(model, plain)


def test_a_graph_that_calls_vmap_runs_under_a_budget():
    """`flex_attention` builds its mask so, in the midst of a block."""

    class Masked(nn.Module):
        def forward(self, x):
            return x * torch.vmap(lambda place: (place % 3 > 0).float())(torch.arange(x.shape[-1]))

    (model, plain), x = twins(Stack(2, lambda: Layer(Masked()))), rows(64)
    run = torch.compile(model, backend=fxstruct.backend(budget="min", compiler="eager"), fullgraph=True)
    for _ in range(2):
        assert_same_training(model, run, plain, x)


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
def test_a_budget_that_pointwise_convolutions_fit_is_not_refused(request):
    """On one thread they take none of the scratch that other convolutions do."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)

    def block():
        return nn.Sequential(nn.Conv2d(4, 64, 1), nn.InstanceNorm2d(64), nn.GELU(), nn.Conv2d(64, 4, 1))

    model, x = Stack(3, block), torch.randn(2, 4, 48, 48)
    run = fxstruct.transform(model, (x,), budget=6 * MIB)
    assert peak(model, run, x) <= 6 * MIB < peak(model, model, x)
