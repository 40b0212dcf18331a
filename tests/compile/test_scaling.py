"""A compiled backward scales the narrow results of products, and not their wide operands."""

import types

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxstruct
from fxstruct._compile.scaling import scale_after_products
from tests.helpers import assert_same_training, twins


def products(gradient, weight, hidden):
    scaled = (gradient * 0.3).view(64, 64)
    return scaled @ weight, scaled.permute(1, 0) @ hidden, gradient.view(64, 64) @ weight


def also_returned(gradient, weight, hidden):
    scaled = gradient * 0.3
    return scaled.view(64, 64) @ weight, scaled


@pytest.mark.parametrize(
    ("function", "dtype", "rank", "widths"),
    [
        (products, torch.float32, 4, [4, 4]),
        (products, torch.float32, 64, [64]),
        (products, torch.float16, 4, [64]),
        (also_returned, torch.float32, 4, [64]),
    ],
)
def test_a_factor_moves_only_where_that_is_safe_and_saves_memory(function, dtype, rank, widths):
    inputs = [torch.randn(shape, dtype=dtype) for shape in ((2, 32, 64), (64, rank), (64, rank))]
    module = make_fx(function, tracing_mode="fake")(*inputs)
    scale_after_products(module)
    scalings = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
    assert [node.meta["val"].shape[-1] for node in scalings] == widths
    torch.testing.assert_close(module(*inputs), function(*inputs))


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = nn.Linear(32, 32), nn.Linear(32, 2, False), nn.Linear(2, 32, False)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x)) * 0.3).tanh()


class Model(nn.Sequential):
    def forward(self, x):
        return types.SimpleNamespace(loss=super().forward(x).square().mean())


def test_compiled_adapters_have_the_plain_gradients():
    model, plain = twins(Model(Adapted(), Adapted()))
    fxstruct.limit(model, "1GiB", compile=True)
    for length in (16, 24):  # the second is compiled for any length
        assert_same_training(model, model, plain, torch.randn(4, length, 32), tolerance=1e-4)
