"""Pickles that a release wrote, in tests/released, each named for its commit."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from tests.helpers import backward_ops

SAMPLES = sorted((Path(__file__).parent / "released").glob("*.pt"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.stem)
def sample(request):
    return torch.load(request.param, weights_only=False)


def saved_again(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, saved_again])
def test_modules_give_the_same_output_and_still_recompute(sample, duplicate):
    assert set(sample["modules"]) == {"marked", "marked with keep", "transformed", "outlined"}
    for name, module in sample["modules"].items():
        module = duplicate(module)
        output = module(sample["input"])
        torch.testing.assert_close(output, sample["output"], msg=name)
        operators = backward_ops(output.sum())
        assert all(parameter.grad is not None for parameter in module.parameters()), name
        assert bool(operators["addmm"]) == (name != "marked with keep"), name


def test_the_backend_compiles(sample):
    model = sample["modules"]["marked"]
    output = torch.compile(model, backend=pickle.loads(pickle.dumps(sample["backend"])))(sample["input"])
    torch.testing.assert_close(output, sample["output"])
    output.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
