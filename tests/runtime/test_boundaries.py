"""A limit on a model so deep that the boundaries between its blocks would set the peak."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._planner.checkpoints import fewest_boundaries, kept_boundaries

BLOCKS, ROWS, WIDTH = 28, 2048, 32
BOUNDARY = 4 * ROWS * WIDTH


class Block(nn.Module):
    def __init__(self, hidden, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))

    def forward(self, x):
        return self.dropout(self.mlp(self.norm(x))).add_(x)


def deep(hidden=WIDTH, dropout=0.0):
    return nn.Sequential(*(Block(hidden, dropout) for _ in range(BLOCKS)))


def gradients(model, run, x, backwards=1):
    torch.manual_seed(1)
    loss = run(x).square().mean()
    for left in reversed(range(backwards)):
        loss.backward(retain_graph=bool(left))
    found = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return found


@pytest.mark.parametrize("blocks", range(1, 40))
def test_no_more_boundaries_are_alive_than_allowed(blocks):
    for alive in range(fewest_boundaries(blocks), blocks + 1):
        kept = sorted(kept_boundaries(blocks, alive) | {0})
        assert kept[-1] == blocks
        assert all(
            before + end - start <= alive for before, (start, end) in enumerate(itertools.pairwise(kept))
        )
    assert len(kept) == blocks + 1


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize(("hidden", "dropout", "boundaries"), [(WIDTH, 0.1, 22), (32 * WIDTH, 0.0, 60)])
def test_every_step_takes_less_than_checkpointing_every_block(hidden, dropout, boundaries):
    plain, x = deep(hidden, dropout), torch.randn(ROWS, WIDTH)

    def every_block(x):
        for block in plain:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    budget = boundaries * BOUNDARY
    assert peak_bytes(lambda: gradients(plain, every_block, x)) > 1.3 * budget
    model, expected = fxstruct.limit(copy.deepcopy(plain), budget), gradients(plain, plain, x)
    for _ in range(3):
        torch.testing.assert_close(gradients(model, model, x), expected, rtol=1e-3, atol=1e-4)
    assert peak_bytes(lambda: gradients(model, model, x)) <= budget


def test_it_recomputes_no_more_blocks_than_the_budget_needs():
    def flops(budget):
        model, x = fxstruct.limit(deep(), budget), torch.randn(ROWS, WIDTH)
        gradients(model, model, x)
        with FlopCounterMode(display=False) as counter:
            gradients(model, model, x)
        return counter.get_total_flops()

    plain = flops("1GiB")
    assert flops(30 * BOUNDARY) < flops("min") <= 5 / 3 * plain


@pytest.mark.parametrize("hidden", [WIDTH, 32 * WIDTH])
def test_a_retained_graph_passes_through_the_boundaries_again(hidden):
    plain, x = deep(hidden, 0.1), torch.randn(ROWS, WIDTH)
    model, expected = fxstruct.limit(copy.deepcopy(plain), "min"), gradients(plain, plain, x, backwards=2)
    with FlopCounterMode(display=False):
        torch.testing.assert_close(gradients(model, model, x, backwards=2), expected, rtol=1e-3, atol=1e-4)
