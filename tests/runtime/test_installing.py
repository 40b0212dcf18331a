"""Putting a limit on a model, copying it and taking it off, and its options."""

import copy
import functools
import inspect
import io
import pickle
import types

import pytest
import torch
from torch import nn

import fxstruct
from tests.helpers import Layer, Stack, assert_same_training, peak, rows, step, twins

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


@pytest.mark.parametrize("marked_first", [False, True])
def test_unmark_undoes_it(marked_first):
    model, plain = twins(Stack(2))
    steps = [fxstruct.region, functools.partial(fxstruct.limit, budget="min")]
    for apply in steps if marked_first else reversed(steps):
        apply(model)
    assert type(model).__name__ == "Stack" and model.state_dict().keys() == plain.state_dict().keys()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert_same_training(model, model, plain, rows(64))
    fxstruct.unmark(model)
    assert type(model) is Stack and vars(model).keys() == vars(plain).keys()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_limited_too(clone):
    model, x = fxstruct.limit(Stack(), "8MiB"), rows()
    step(model, x)
    twin = clone(model)
    assert peak(twin, twin, x) <= 8 * MIB
    assert type(fxstruct.unmark(twin)) is Stack and type(model) is not Stack


@pytest.mark.parametrize("replaced_first", [False, True])
@pytest.mark.parametrize("bind", [types.MethodType, functools.partial])
def test_a_forward_that_another_library_replaces_and_calls_is_covered(bind, replaced_first):
    model = Stack() if replaced_first else fxstruct.limit(Stack(), "8MiB")
    model.forward = replacement = bind(Stack.forward, model)
    if replaced_first:
        fxstruct.limit(model, "8MiB")
    assert peak(model, model.forward, rows()) <= 8 * MIB
    assert fxstruct.unmark(model).forward == replacement


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"budget": "1GiB", "total": "2GiB"}, "not both"),
        ({"budget": "2 gigs"}, "'2 gigs' is not a budget"),
        ({"total": 0.5}, "not a number of bytes"),
        ({"buget": 1}, "Did you mean 'budget'"),
        ({"budget": 1, "regions": "layer.*"}, r"Did you mean 'layers\.\*'"),
        ({"budget": 1, "defer": "yes"}, "True or False"),
        ({"budget": 1, "compile": "inductor"}, "True or False"),
        ({"budget": 1, "offload": 0.5}, "the most host memory to pin"),
        ({}, "fills a CUDA card"),
    ],
)
def test_bad_options_are_named(arguments, message):
    with pytest.raises(fxstruct.OptionError, match=message):
        fxstruct.limit(Stack(2), **arguments)(rows(2))


def test_offloading_on_a_cpu_says_once_that_it_changes_nothing():
    model = fxstruct.limit(Stack(2), "min", offload=True)
    with pytest.warns(fxstruct.MemoryUseWarning, match="changes nothing on cpu") as caught:
        for _ in range(2):
            step(model, rows())
    assert len(caught) == 1


def test_tracers_and_an_enclosing_limit_take_over():
    model, plain = twins(Stack(2))
    fxstruct.limit(model, "8MiB")
    assert_same_training(model, fxstruct.transform(model, (rows(8),)), plain, rows(8))
    outer = fxstruct.limit(nn.Sequential(), "8MiB").append(fxstruct.limit(Layer(), "1KiB"))
    for _ in range(2):
        outer(rows(512)).sum().backward()
    assert fxstruct.plan_of(outer).budget_bytes == 8 * MIB


def test_a_model_may_hold_lazy_modules():
    model = fxstruct.limit(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), total="8MiB")
    for _ in range(3):
        model(rows(8)).sum().backward()
    assert model[0].weight.grad.shape == (4, 32) and model[1].num_batches_tracked == 3
