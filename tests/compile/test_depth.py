"""`explain` traces a few blocks of a deep stack, and gets the model that tracing all of them gives."""

import pytest
import torch
from torch import nn

import fxstruct
from fxstruct._compile import lowering, stacks
from tests.helpers import Output, Stack, rows


def planned(model, args, kwargs, shorten, **options):
    """The plan, the last step model, and the most nodes that were traced."""
    models, sizes, report, read = [], [], lowering._report, lowering._read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stacks, "FEWEST_BLOCKS", 7 if shorten else 1000)
        patch.setattr(lowering.cache, "load", lambda key: None)
        patch.setattr(
            lowering, "_report", lambda g, found, _: models.append(found.model) or report(g, found, None)
        )
        patch.setattr(
            lowering, "_read", lambda g, m, *rest: sizes.append(len(m.graph.nodes)) or read(g, m, *rest)
        )
        return (
            fxstruct.explain(model, args, kwargs, **{"compiler": "eager"} | options),
            models[-1],
            max(sizes),
        )


def facts(model):
    ops = [op._replace(reads=sorted(op.reads), origin=op.origin.module) for op in model.ops]
    buffers = [(size, origin.module) for size, origin in model.buffers]
    return ops, buffers, model.boundary, model.outputs, model.gradients, model.regions


def assert_same_model(model, args=(), kwargs=None, **options):
    (short_plan, short, fewer), (plan, whole, more) = (
        planned(model, args, kwargs, shorten, **options) for shorten in (True, False)
    )
    assert fewer < more
    assert facts(short) == facts(whole)
    assert short_plan.peak_bytes == plan.peak_bytes


class Scale(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.ones(32)), function

    def forward(self, x):
        return self.function(x * self.weight)


def test_marked_blocks_with_state():
    assert_same_model(
        Stack(8, lambda: nn.Sequential(nn.BatchNorm1d(32), nn.Dropout())), (rows(64),), regions="auto"
    )


class Caching(Stack):
    def forward(self, x):
        return [x := layer(x) for layer in self.layers]


def test_blocks_that_each_return_an_output():
    assert_same_model(Caching(8, lambda: Scale(torch.sin)), (rows(64),), budget="min")


def test_blocks_that_alternate():
    model = Stack(0)
    model.layers.extend(
        nn.Sequential(nn.Linear(32, 32, bias=False), Scale(torch.sin if index % 2 else torch.tanh))
        for index in range(11)
    )
    assert_same_model(model, (rows(64),), compiler="inductor")


class Odd(Stack):
    def __init__(self, change):
        super().__init__(10, lambda: Scale(torch.sin))
        self.change = change

    def forward(self, x):
        seen = []
        for index, layer in enumerate(self.layers):
            seen.append(x := self.change(index, layer, x, seen))
        return Output(x.square().mean(), x)


@pytest.mark.parametrize(
    "change",
    [
        lambda index, layer, x, seen: layer(x).exp() if index == 7 else layer(x),
        lambda index, layer, x, seen: layer(x) * (seen[3] if index == 8 else x),
        lambda index, layer, x, seen: layer(x) if index < 7 else fxstruct.checkpoint(layer, x),
    ],
    ids=["an extra operator", "a long skip", "a region"],
)
def test_a_block_that_differs_has_every_block_traced(change):
    (_, short, fewer), (_, whole, more) = (planned(Odd(change), (rows(64),), None, s) for s in (True, False))
    assert fewer == more and facts(short) == facts(whole)
