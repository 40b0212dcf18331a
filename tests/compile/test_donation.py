"""Backward overwrites what forward saved, as under stock Inductor, and can still retain its graph."""

import pytest
import torch
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes

ROWS, WIDE = 256, 1024


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, WIDE, bias=False)

    def forward(self, x):
        return self.head(x).tanh().square().sum()


@pytest.mark.real_gpu
def test_a_saved_tensor_becomes_its_gradient_unless_the_graph_is_retained(device):
    model, x = Capped().to(device), torch.randn(ROWS, 8, device=device)
    run = torch.compile(model, backend=(backend := fxstruct.backend()))
    expected = torch.autograd.grad(model(x), model.head.weight)
    loss = run(x)
    for retains in (True, True, False):
        found = torch.autograd.grad(loss, model.head.weight, retain_graph=retains)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    peak = peak_bytes(lambda: run(x).backward(), device)
    assert peak < 1.1 * 4 * ROWS * WIDE
    assert backend.plans[0].peak_bytes == pytest.approx(peak, rel=0.02)
