"""Eager regions, the transform, the passes and the backend agree on what a region recomputes and keeps."""

import dataclasses

import pytest
import torch
from torch import fx, nn

import fxstruct
from fxstruct.passes import mark_regions, outline_regions
from tests.helpers import backward_ops


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor


class Block(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.up, self.gate, self.keeps = nn.Linear(8, 8), nn.Softplus(), keeps

    def forward(self, x):
        hidden = self.up(x).erf()
        if self.keeps:
            hidden = fxstruct.keep(Box(hidden)).tensor
        return self.gate(hidden.asinh()).atan()


class Model(nn.Module):
    """No operator here is in another's derivative, so one that runs in backward is being recomputed."""

    def __init__(self, keeps=False):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(keeps) for _ in range(3)))

    def forward(self, x):
        return self.blocks(x.log1p()).asinh().atan().sum()


REGIONS = ["blocks.0", "blocks.2"]
WATCHED = ("log1p", "addmm", "erf", "asinh", "softplus", "atan")
CHOICES = {
    "everything": ({}, False, {"addmm", "erf", "asinh", "softplus"}),
    "keep matmul": ({"keep": "matmul"}, False, {"erf", "asinh", "softplus"}),
    "keep an operator": ({"keep": torch.ops.aten.asinh}, False, {"addmm", "erf", "softplus"}),
    "keep a submodule": ({"keep": "gate"}, False, {"addmm", "erf", "asinh"}),
    "keep a value": ({}, True, {"addmm", "asinh", "softplus"}),
}


def eager(model, x, options):
    return fxstruct.mark(model, REGIONS, **options)


def transformed(model, x, options):
    return fxstruct.transform(eager(model, x, options), (x,))


def composed(model, x, options):
    return outline_regions(mark_regions(fxstruct.transform(model, (x,)), REGIONS, model=model, **options))


def compiled(model, x, options):
    return torch.compile(eager(model, x, options), backend=fxstruct.backend(compiler="eager"), fullgraph=True)


def recomputed(run, x):
    counts = backward_ops(run(x))
    return {name: counts[name] for name in WATCHED if counts[name]}


@pytest.mark.parametrize("entry", [eager, transformed, composed, compiled])
@pytest.mark.parametrize("choice", CHOICES)
def test_the_same_operators_are_recomputed(entry, choice):
    options, keeps, operators = CHOICES[choice]
    x = torch.rand(4, 8, requires_grad=True)
    assert recomputed(entry(Model(keeps), x, options), x) == dict.fromkeys(operators, len(REGIONS))


def test_the_same_selectors_give_the_same_regions():
    x = torch.rand(4, 8, requires_grad=True)
    runs = [
        fxstruct.mark(Model(), REGIONS),
        fxstruct.transform(Model(), (x,), regions=REGIONS),
        fxstruct.transform(Model(), (x,), regions=REGIONS, budget="1GiB"),
        outline_regions(mark_regions(fx.symbolic_trace(Model()), REGIONS)),
    ]
    assert [recomputed(run, x) for run in runs] == [dict.fromkeys(CHOICES["everything"][2], 2)] * 4
