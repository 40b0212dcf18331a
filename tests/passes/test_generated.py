"""FX's own edits, in random order, on generated graphs with and without regions."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module
from torch.testing import assert_close

import fxstruct
from fxstruct.passes import mark_regions, outline_regions
from tests.helpers import backward_ops

STEPS = {
    "linear": lambda block, a, b: block.linear(a),
    "norm": lambda block, a, b: block.norm(a),
    "dropout": lambda block, a, b: block.dropout(a),
    "product": lambda block, a, b: a * b.tanh(),
    "pattern": lambda block, a, b: torch.neg(torch.sin(a)),
    "in place": lambda block, a, b: (a + 1).mul_(0.5),
    "split": lambda block, a, b: torch.cat([a.chunk(2, 1)[1], b.chunk(2, 1)[0]], 1),
    "inner": lambda block, a, b: block.inner(a, b)[0],
}


class Block(nn.Module):
    """Each step reads two earlier values, so some are dead, and some cross several regions."""

    def __init__(self, rng, depth):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3)
        self.inner = Block(rng, depth - 1) if depth else None
        names = rng.choices([name for name in STEPS if depth or name != "inner"], k=rng.randint(2, 6))
        self.steps = [(name, rng.randrange(n), rng.randrange(n)) for n, name in enumerate(names, 2)]
        self.second = rng.randrange(len(names) + 2)

    def forward(self, *values):
        for name, a, b in self.steps:
            values = *values, STEPS[name](self, values[a], values[b])
        return torch.erf(torch.erf(self.linear(values[-1]))), values[self.second]


class Generated(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        rng = random.Random(seed)
        self.blocks = nn.ModuleList(Block(rng, 1) for _ in range(3))
        self.order = rng.choices(range(3), k=4)

    def forward(self, x):
        a, b = x, x
        for index in self.order:
            a, b = self.blocks[index](a, b)
        return a + b


def without_dead_code(graph, x):
    graph.graph.eliminate_dead_code(), graph.delete_all_unused_submodules(), graph.recompile()
    return graph


def with_shapes(graph, x):
    ShapeProp(graph).propagate(x)
    return graph


def with_a_pattern_replaced(graph, x):
    fx.replace_pattern(graph, lambda a: torch.neg(torch.sin(a)), lambda a: torch.cos(a) * 2)
    return graph


def rebuilt(graph, x):
    new = fx.Graph()
    new.output(new.graph_copy(graph.graph, {}))
    return fx.GraphModule(graph, new)


def split_and_joined(graph, x):
    places = {node: 3 * place // len(graph.graph.nodes) for place, node in enumerate(graph.graph.nodes)}
    parts = split_module(graph, graph, places.get, keep_original_order=True)
    with warnings.catch_warnings(action="ignore"):  # a cut may part a region's markers
        parts(x)
    return fx.symbolic_trace(parts)


EDITS = (
    without_dead_code,
    with_shapes,
    with_a_pattern_replaced,
    rebuilt,
    split_and_joined,
    lambda graph, x: copy.deepcopy(graph),
    lambda graph, x: pickle.loads(pickle.dumps(graph)),
    lambda graph, x: fx.Transformer(graph).transform(),
    lambda graph, x: fx.symbolic_trace(graph),
)


def observed(graph, run, x):
    """What one step does, and how often it recomputes. Splitting renames the state, and keeps its order."""
    graph.zero_grad(), torch.manual_seed(0)
    output = run(x := x.clone().requires_grad_())
    count = backward_ops(output.square().sum())["erf"]
    state = [*(weight.grad for weight in graph.parameters()), *graph.buffers()]
    sums = sorted(tensor.sum().item() for tensor in state if tensor is not None)
    return (output, x.grad, sums, torch.get_rng_state()), count


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("seed", range(24))
def test_edits_do_the_same_with_regions_and_without(seed):
    rng, x = random.Random(seed), torch.randn(6, 4)
    plain, graph = (fx.symbolic_trace(Generated(seed)) for _ in range(2))
    keep = rng.choice([None, "linear", "matmul"])
    outline_regions(mark_regions(graph, rng.choice(["blocks.*", Block]), keep=keep))
    for edit in rng.sample(EDITS, 5):
        plain, graph = (torch.manual_seed(0) and edit(each, x) for each in (plain, graph))
        runs = [fx.Interpreter(each).run for each in (plain, graph)] if rng.random() < 0.3 else [plain, graph]
        (expected, _), (found, count) = observed(plain, runs[0], x), observed(graph, runs[1], x)
        assert_close(found, expected)
        assert count > 0
    expected, found = (observed(each, each, x) for each in (plain, fxstruct.unmark(graph)))
    assert_close(found, expected)
