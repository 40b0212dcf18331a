"""Pickles that a release wrote, in tests/released, each named for its commit."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import fxstruct
from tests.helpers import backward_ops

pytestmark = pytest.mark.filterwarnings("ignore:.*offloading changes nothing on cpu")

MODULES = {
    "9b26e07": {"marked", "marked with keep", "transformed", "outlined"},
    "08269a0": {
        "marked", "marked with offload", "limited", "limited to a total", "limited to a share",
        "transformed", "outlined", "tiled",
    },
    "1231cfb": {
        "marked", "marked with offload", "limited after steps", "limited and compiled",
        "limited and compiled whole", "transformed", "transformed with a budget", "outlined", "tiled",
    },
}  # fmt: skip


def load(commit):
    return torch.load(Path(__file__).parent / "released" / f"{commit}.pt", weights_only=False)


def saved_again(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def plain_gradients(sample):
    """The gradients of the samples' model, built again here with no part of fxstruct in it."""
    weights = sample["modules"]["marked"].state_dict()
    width = len(weights["0.0.weight"])
    blocks = [[nn.Linear(4, width), nn.GELU(), nn.Linear(width, 4)] for _ in range(3)]
    plain = nn.Sequential(*(nn.Sequential(*block[: 3 if "0.2.weight" in weights else 2]) for block in blocks))
    plain.load_state_dict(weights)
    output = plain(sample["input"])
    torch.testing.assert_close(output, sample["output"])
    output.sum().backward()
    return gradients(plain)


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, saved_again])
@pytest.mark.parametrize("commit", MODULES)
def test_modules_give_the_same_values_and_gradients(commit, duplicate):
    sample = load(commit)
    assert set(sample["modules"]) == MODULES[commit]
    expected = plain_gradients(sample)
    for name, module in sample["modules"].items():
        module = duplicate(module)
        for _ in range(2):  # a limited model profiles its first step, and plans the second
            module.zero_grad()
            output = module(sample["input"])
            output.sum().backward()
            torch.testing.assert_close(output, sample["output"], msg=name)
            torch.testing.assert_close(gradients(module), expected, msg=name)


@pytest.mark.parametrize("duplicate", [lambda module: module, copy.deepcopy, saved_again])
@pytest.mark.parametrize("commit", MODULES)
def test_modules_still_recompute_or_have_their_limit(commit, duplicate):
    sample = load(commit)
    for name, module in sample["modules"].items():
        module = duplicate(module)
        operators = backward_ops(module(sample["input"]).sum())
        if name.startswith("limited") or name.endswith("budget"):
            module.zero_grad()
            module(sample["input"]).sum().backward()  # a share becomes bytes once a step has been profiled
            assert fxstruct.plan_of(module).budget_bytes > 0, name
        else:
            assert bool(operators["addmm"]) == (name != "marked with keep"), name


@pytest.mark.parametrize("commit", MODULES)
def test_the_backend_compiles(commit):
    sample = load(commit)
    model = sample["modules"]["marked"]
    model.zero_grad()
    output = torch.compile(model, backend=pickle.loads(pickle.dumps(sample["backend"])))(sample["input"])
    output.sum().backward()
    torch.testing.assert_close(output, sample["output"])
    torch.testing.assert_close(gradients(model), plain_gradients(sample))


def test_an_explained_plan_still_answers():
    sample = load("1231cfb")
    plan = sample["explained"]
    assert plan.peak_formula.subs(plan.dims) == plan.peak_bytes == sample["explained_peak"]
    assert plan.largest("batch", within="1MiB") == sample["explained_largest"]


@pytest.mark.parametrize("commit", ["08269a0", "1231cfb"])
def test_a_plan_prints_what_it_printed(commit):
    sample = load(commit)
    assert str(sample["plan"]) == str(saved_again(sample["plan"])) == sample["plan_text"]
