"""Activations must really be dropped, also where giving up would be the easy way to be correct."""

import torch
from torch import nn

from tests.cases.harness import Case, case
from tests.cases.kernels import SineIntoEmpty
from tests.cases.models import DIM, Block, Model, PairBlock, batch, gated
from tests.cases.subclass import Boxed

ROWS, WIDE = 128, 1024


@case(memory=True)
def drops_activations():
    """A plain MLP."""
    return Case(Model(Block(hidden=WIDE)), (batch(ROWS, DIM),))


@case(memory=True)
def drops_activations_with_state():
    """BatchNorm, dropout and a NamedTuple output."""
    block = PairBlock(nn.BatchNorm1d(WIDE), nn.Dropout(0.5), hidden=WIDE)
    return Case(Model(block, gated), (batch(ROWS, DIM),))


@case(memory=True)
def drops_activations_of_subclass():
    """Every activation is a __torch_dispatch__ wrapper."""
    return Case(Model(Block(hidden=WIDE)), (Boxed(batch(ROWS, DIM, requires_grad=False), "metre"),))


@case(memory=True, untraceable=True)
def drops_activations_across_graph_break():
    """The graph breaks where the activations are widest."""

    class Break(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x

    return Case(Model(Block(Break(), hidden=WIDE)), (batch(ROWS, DIM),))


@case(memory=True, untraceable=True)
def drops_activations_around_kernel():
    """The widest activation comes out of a kernel that the dispatcher does not see."""

    class Sine(nn.Module):
        def forward(self, x):
            return SineIntoEmpty.apply(x)

    return Case(Model(Block(Sine(), hidden=WIDE)), (batch(ROWS, DIM),))
