"""The allowance for a kernel's own memory, against the allocator."""

import pytest
import torch
from torch import nn

import fxstruct
from tests.helpers import Output, peak, step

LAYERS = {
    "few output channels": lambda: nn.Conv2d(32, 2, 1),
    "patches": lambda: nn.Conv2d(32, 64, 16, 16),
    "strided": lambda: nn.Conv2d(32, 64, 3, 2, 1),
    "transposed": lambda: nn.ConvTranspose2d(32, 16, 2, 2),
    "wide depthwise": lambda: nn.Conv2d(32, 32, 7, padding=3, groups=32),
    "group norm": lambda: nn.GroupNorm(4, 32),
    "layer norm": lambda: nn.LayerNorm(32),
}


class Single(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        y = self.layer(x)
        return Output(y.mean(), y.detach().sum())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["rows", "channels"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_plan_allows_for_what_a_kernel_takes_for_itself(name, layout):
    model, backend = Single(LAYERS[name]()), fxstruct.backend(compiler="eager")
    x = torch.randn(16, 32, 32, 32).contiguous(memory_format=layout).requires_grad_()
    run = torch.compile(model, backend=backend)
    step(run, x)
    x.grad = None
    assert peak(model, run, x) <= 1.02 * backend.plans[0].peak_bytes
