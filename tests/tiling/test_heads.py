"""A tiled head and its loss: at the edges of its scale, in 16 bits, and compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from fxstruct._tiling.compiled import CompilingLauncher, _tiles
from fxstruct._tiling.deferred import deferring
from fxstruct._tiling.function import EagerLauncher
from tests.helpers import OpCounts

CLASSES = 2048


class Head(nn.Linear):
    def __init__(self, reduction="sum", dtype=torch.float32):
        super().__init__(16, CLASSES, dtype=dtype)
        self.reduction = reduction

    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x).float(), labels, reduction=self.reduction)


def batch(rows, ignored=0.3, dtype=torch.float32):
    labels = torch.randint(CLASSES, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    return torch.randn(rows, 16, dtype=dtype, requires_grad=True), labels


def tiling(model, launcher):
    def run(*inputs):
        with deferring(CLASSES, launcher):
            return model(*inputs)

    return run


def outcome(model, run, inputs, scale=1.0):
    loss = run(*inputs)
    return loss, torch.autograd.grad(loss, [inputs[0], *model.parameters()], torch.tensor(scale))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("way", ["eager", "backend"])
def test_early_gradients_agree_with_autograd_at_the_edges(way, reduction):
    model = Head(reduction)
    backend = fxstruct.backend(budget="1MiB", compiler="eager")
    run = tiling(model, EagerLauncher(4)) if way == "eager" else torch.compile(model, backend=backend)
    for inputs in (batch(256), batch(256, ignored=1), batch(0)):
        for scale in (0.0, torch.inf, torch.nan):
            found, expected = (outcome(model, f, inputs, scale) for f in (run, model))
            torch.testing.assert_close(found[0], expected[0], equal_nan=True, rtol=1e-5, atol=1e-5)
            for pair in zip(found[1], expected[1], strict=True):
                assert torch.equal(*(gradient.nan_to_num(1, 1, 1) for gradient in pair))
    assert way == "eager" or backend.plans[0].tiled


def test_the_scale_is_not_read_on_the_host():
    model, inputs = Head(), batch(256)
    with OpCounts() as ops:
        outcome(model, tiling(model, EagerLauncher(4)), inputs)
    assert ops.counts["any"] and not ops.counts["_local_scalar_dense"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_sixteen_bit_head_has_a_float32_loss_even_where_probabilities_underflow(dtype):
    model, (x, labels) = Head(dtype=dtype), batch(64, dtype=dtype)
    inputs = (x.detach() * torch.logspace(-1, 2.5, 64, dtype=dtype).unsqueeze(1)).requires_grad_(), labels
    found, expected = (outcome(model, f, inputs) for f in (tiling(model, EagerLauncher(4)), model))
    torch.testing.assert_close(found[0], expected[0], rtol=1e-5, atol=0)
    torch.testing.assert_close(found[1], expected[1], rtol=2e-2, atol=1e-2)


def test_a_compiled_tile_serves_every_length():
    class TwoLosses(Head):
        def forward(self, x, labels):
            logits = F.linear(x, self.weight, self.bias)
            return F.cross_entropy(logits, labels) + logits.mean()  # which is tiled along the classes

    model, before = TwoLosses(), len(_tiles)
    run = tiling(model, CompilingLauncher(4))
    for step, rows in enumerate((100, 257, 77)):
        inputs = batch(rows)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            torch.testing.assert_close(outcome(model, run, inputs), outcome(model, model, inputs))
    assert len(_tiles) == before + 1
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(inputs[0], torch.full((77,), CLASSES))
