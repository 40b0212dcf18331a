"""How a convolution's operands are written under Inductor."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import fxstruct
from tests.helpers import Output, assert_same_training, twins


class Joining(nn.Module):
    """A skip connection is joined to an upsampled branch, and each comes from a group norm."""

    def __init__(self, join=lambda *parts: torch.cat(parts, 1), finish=lambda x: x):
        super().__init__()
        self.join, self.finish = join, finish
        self.down, self.deep = (
            nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(2, width), nn.SiLU())
            for channels, width in ((3, 8), (8, 32))
        )
        self.up = nn.Conv2d(40, 4, 3, padding=1)

    def forward(self, x):
        skip = self.down(x)
        branch = F.interpolate(self.deep(F.max_pool2d(skip, 2)), scale_factor=2)
        x = self.finish(self.up(self.join(branch, skip)))
        return Output(x.square().mean(), x)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_concatenation_is_only_ever_written_channels_last(budget):
    (model, plain), x = twins(Joining()), torch.randn(2, 3, 12, 12)
    run = torch.compile(model, backend=fxstruct.backend(budget=budget))
    _, halves = run_and_get_code(run, x)
    channel_strides = re.findall(r"empty_strided_cpu\(\(2, 40, 12, 12\), \(\d+, (\d+),", "".join(halves))
    assert set(channel_strides) == {"1"}
    assert_same_training(model, run, plain, x)


def test_the_deviation_of_a_group_is_not_computed_for_each_element():
    _, (_, backward) = run_and_get_code(
        torch.compile(Joining(), backend="fxstruct"), torch.randn(2, 3, 12, 12)
    )
    assert "cpp_fused" in backward and not re.search(r"sqrt\(", backward)


VARIANTS = {
    "strides are read": {"finish": lambda x: x.as_strided((2, 4, 30), (576, 144, 3))},
    "an empty part": {"join": lambda a, b: torch.cat([a, a.new_empty(0), b], 1)},
    "parts of two types": {"join": lambda a, b: torch.cat([a, (b > 0).half()], -3)},
    "along the batch": {"join": lambda a, b: torch.cat([F.pad(a, (0, 0, 0, 0, 0, 8)), b.repeat(1, 5, 1, 1)])},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_layout_of_a_concatenation_changes_no_result(variant):
    model, plain = twins(Joining(**VARIANTS[variant]))
    run = torch.compile(model, backend=fxstruct.backend(budget="min"), fullgraph=True)
    assert_same_training(model, run, plain, torch.randn(2, 3, 12, 12))


@pytest.mark.real_gpu
def test_a_channels_last_model_with_a_dynamic_batch(device):
    model, plain = twins(Joining().to(device, memory_format=torch.channels_last))
    run = torch.compile(model, backend=fxstruct.backend(budget="min"))
    for size in (3, 5):
        x = torch.randn(size, 3, 12, 12, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_same_training(model, run, plain, x)
        assert run(x).hidden.stride() == plain(x).hidden.stride()
