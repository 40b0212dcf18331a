"""One measured budget for a compiled step, at many sizes."""

import copy
import random

import pytest
import torch
from torch import nn

import fxstruct
from tests.cases import CASES
from tests.cases.harness import judge
from tests.helpers import Call, Stack, peak, rows

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


@pytest.mark.long
def test_a_hundred_shapes_need_few_plans():
    model, sizes, measured = Stack(4), random.Random(0), []
    model.compile(backend=(backend := fxstruct.backend(budget="4MiB", compiler="eager", tile=False)))
    for _ in range(100):
        model(torch.randn(sizes.randint(1, 12), sizes.randint(16, 128), 32)).loss.backward()
        model.zero_grad()
        measured.append(fxstruct.plan_of(model).measured_peak_bytes)
    assert len(backend.plans) <= 6 and 3.5 * MIB < max(measured) <= 4 * MIB


class Interleaved(Stack):
    """Eager code with many autograd nodes, and little memory, between the blocks."""

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            for _ in range(8):
                x = x + 1
        return super().forward(x)


def test_blocks_compiled_one_by_one_spend_the_budget():
    model, x = Interleaved(6), rows(1024)
    budget = int(0.7 * peak(model, model, x))
    for layer in model.layers:
        layer.compile(backend="fxstruct", options={"budget": budget, "compiler": "eager", "tile": False})
    for _ in range(2):
        model(x).loss.backward()
        model.zero_grad()
    assert 0.75 * budget < peak(model, model, x) <= budget


@pytest.mark.long
def test_a_loss_that_grows_outside_the_graph_is_reported_and_then_allowed_for():
    model, x = nn.Sequential(*Stack(6).layers), rows()
    run = torch.compile(model, backend=fxstruct.backend(budget="12MiB", compiler="eager", tile=False))

    def train(count):
        y = run(x)[:count]
        (y @ y.T).logsumexp(-1).mean().backward()
        model.zero_grad()
        return fxstruct.plan_of(model).measured_peak_bytes

    with pytest.warns(fxstruct.MemoryUseWarning, match="outside the model") as caught:
        measured = [train(count) for count in (10, 10, 500, 500)]
    assert sum(warning.category is fxstruct.MemoryUseWarning for warning in caught) == 1
    assert measured[2] > 12 * MIB >= measured[3] > 9 * MIB


def test_a_plain_tensor_may_get_its_gradient_as_a_wrapper_subclass():
    build = next(build for build in CASES if build.__name__ == "wrapper_subclass_weight")
    result = judge(
        build, lambda model, *_: torch.compile(fxstruct.mark(model, ["block"]), backend="fxstruct")
    )
    assert result.status == "pass", result.detail


def test_an_outside_loss_that_outgrows_the_budget_is_reported_and_training_goes_on():
    layers = nn.Sequential(
        *(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(6))
    )
    model = Call(layers)
    plain, x = copy.deepcopy(model), torch.randn(2048, 32)
    model.compile(backend=fxstruct.backend(budget="6MiB", compiler="eager"))
    with pytest.warns(fxstruct.MemoryUseWarning, match="over the budget of 6.0 MiB"):
        for used in (10, 1200, 1200, 1200):
            for each in (plain, model):
                each.zero_grad()
                y = each(x)[:used]
                (y @ y.T).logsumexp(-1).mean().backward()
    torch.testing.assert_close(layers[0][0].weight.grad, plain.function[0][0].weight.grad)
