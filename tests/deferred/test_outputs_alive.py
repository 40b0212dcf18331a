"""A deferred tensor that is still alive changes nothing in other code."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fxstruct._tiling.deferred import DeferredTensor, deferring
from fxstruct._tiling.function import EagerLauncher
from tests.cases.subclass import tag


@pytest.fixture
def deferred():
    with deferring(16, EagerLauncher(2)):
        tensor = nn.Linear(4, 64)(torch.ones(8, 4))
    assert type(tensor) is DeferredTensor
    return tensor


def test_compiled_code_still_sets_the_attributes_of_a_subclass_in_one_graph(deferred):
    run = torch.compile(lambda x: tag(x.data * 2, 3.0), backend="eager", fullgraph=True)
    assert run(torch.ones(3)).gain == 3.0 and type(deferred) is DeferredTensor


def test_compiled_code_still_reads_and_sets_gradients_in_one_graph(deferred):
    def halve(x):
        x.grad = x.grad / 2

    x = torch.ones(3, requires_grad=True)
    x.grad = torch.ones(3)
    torch.compile(halve, backend="eager", fullgraph=True)(x)
    assert x.grad.tolist() == [0.5] * 3


def test_a_lazy_module_still_makes_its_weights(deferred):
    assert nn.LazyLinear(3)(torch.ones(2, 5)).shape == (2, 3)


GETTERS = {name: getattr(torch.Tensor, name).__get__ for name in ("data", "grad")}


@pytest.mark.parametrize("name", GETTERS)
def test_a_subclass_still_recognises_the_getter_of_an_attribute(deferred, name):
    class Answering(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function == GETTERS[name]

    assert getattr(torch.ones(3).as_subclass(Answering), name) is True


def test_the_gradient_of_a_plain_tensor_is_never_left_deferred(deferred):
    target = torch.zeros(8, 64, requires_grad=True)
    target.grad = deferred.detach()
    assert type(target.grad) is torch.Tensor and torch.equal(target.grad, deferred)


def test_a_call_that_fails_logs_no_more_than_on_a_real_tensor(deferred, caplog):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    with pytest.raises(RuntimeError, match="min"):
        torch.ops.aten.clamp.Tensor(deferred)
    logger.removeHandler(caplog.handler)
    assert not caplog.records


def test_the_first_fake_modes_of_a_process_may_be_those_of_dry_runs():
    """This ended the process in a CUDA build of torch with no GPU."""
    program = """
import torch
from fxstruct._tiling.deferred import deferring
from fxstruct._tiling.function import EagerLauncher
with deferring(16, EagerLauncher(2)):
    torch.nn.Linear(4, 64)(torch.ones(8, 4)).tanh().exp().sum().backward()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
