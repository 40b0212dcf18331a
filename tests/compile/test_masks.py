"""How masks are held between Inductor's kernels."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import fxstruct
from tests.helpers import WIDTH, Layer, Output, Stack, assert_same_training, peak, rows, twins


def saved_for_backward(run, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(*args)
    return [(tensor.dtype, tuple(tensor.shape)) for tensor in saved]


def test_dropout_masks_are_held_as_bytes():
    model = Stack(2, lambda: Layer(nn.Dropout(0.3)))
    saved = saved_for_backward(torch.compile(model, backend="fxstruct"), rows(64))
    assert saved.count((torch.uint8, (64, 4 * WIDTH))) == 2
    assert torch.bool not in dict(saved)


class Gated(nn.Module):
    """Each mask is far smaller than what it is made from, so it is worth storing."""

    def __init__(self, use):
        super().__init__()
        self.use = use
        self.gate, self.first, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.register_buffer("seen", torch.zeros(WIDTH, WIDTH, dtype=torch.bool))

    def forward(self, x):
        mask = self.gate(x) > 0
        hidden = self.last(self.use(self, self.first(x), mask))
        return Output(hidden.square().mean(), mask if self.use is returned else hidden)


def returned(model, x, mask):
    return x * mask


def written_to_a_buffer(model, x, mask):
    model.seen.copy_(mask[0])
    return x * mask


USES = {
    "through views": lambda _, x, mask: x.masked_fill(mask.mT, 2.0) * mask[:1, :, 3:4].expand_as(x),
    "as bytes": lambda _, x, mask: x * mask.view(torch.uint8),
    "counted": lambda _, x, mask: x * ~mask / mask.sum(),
    "by a library kernel": lambda _, x, mask: F.scaled_dot_product_attention(*[x[None]] * 3, mask[None])[0],
    "kept in a region": lambda _, x, mask: fxstruct.checkpoint(lambda: x.sin() * fxstruct.keep(~mask)),
    "returned": returned,
    "written to a buffer": written_to_a_buffer,
}


@pytest.mark.parametrize("use", USES)
def test_a_stored_mask_reads_back_the_same(use):
    if use == "as bytes" and torch.__version__ < "2.13":
        pytest.skip("this Inductor cannot view a boolean as another type, without fxstruct either")
    model, plain = twins(Gated(USES[use]))
    run, x = torch.compile(model, backend="fxstruct", fullgraph=True), torch.randn(3, WIDTH, WIDTH)
    assert_same_training(model, run, plain, x)
    torch.testing.assert_close(run(x).hidden, plain(x).hidden)


class Attending(nn.Module):
    """Every layer adds one gathered mask to the scores of four heads."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, documents, order):
        owners = documents[:, order]
        bias = torch.where(owners[:, None, :, None] == owners[:, None, None, :], 0.0, -1e4)
        for layer in self.layers:
            heads = layer(x).unflatten(-1, (4, -1)).transpose(1, 2)
            x = x + ((heads @ heads.mT + bias).softmax(-1) @ heads).transpose(1, 2).flatten(2)
        return Output(x.square().mean(), x)


def test_a_mask_that_every_layer_reads_is_computed_once():
    model, plain = twins(Attending())
    args = torch.randn(2, 12, WIDTH), torch.randint(3, (2, 12)), torch.randperm(12)
    run = torch.compile(model, backend="fxstruct")
    _, (forward, *_) = run_and_get_code(run, *args)
    calls = re.findall(r"^ +cpp_fused\w*(?=\()", forward, re.MULTILINE)
    assert sum("_index_" in call for call in calls) == 1
    assert_same_training(model, run, plain, *args)


class MaskedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.value(x) * (self.gate(x) > 0)


def test_masks_of_a_dynamic_size_fit_their_plan():
    model, plain = twins(Stack(3, MaskedResidual))
    backend = fxstruct.backend(budget="min")
    run = torch.compile(model, backend=backend, dynamic=True)
    for count in (2048, 1001):
        assert_same_training(model, run, plain, rows(count))
    measured = peak(model, run, rows())  # first, because a plan follows what the latest caller held
    assert backend.plans[0].peak_bytes == pytest.approx(measured, rel=0.05)
