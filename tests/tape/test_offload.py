"""Offloading, with a side stream that copies as late as it may. tests/cuda has the memory figures."""

import functools

import pytest
import torch
import torch.utils.checkpoint as stock

import fxstruct
from tests.cases import CASES
from tests.cases.harness import judge
from tests.helpers import Stack, assert_same_training, rows, stateful_layer, twins
from tests.tape.late_link import offloading_on_cpu


@pytest.fixture
def link():
    with offloading_on_cpu() as link:
        yield link


@pytest.mark.filterwarnings("ignore::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("keep", [None, "matmul"])
def test_views_aliases_subclasses_and_writes_stay_right(link, keep):
    def offloaded(model, *_):
        fxstruct.region(model.block, keep=keep, offload=True)
        return model

    chosen = [
        build for build in CASES if build.__module__.endswith(("subclass", "state", "autograd", "kernels"))
    ]
    results = {build.__name__: judge(build, offloaded) for build in chosen}
    assert {name: result.detail for name, result in results.items() if result.status != "pass"} == {}
    assert link.log.count("in") > len(chosen) / 2


def test_a_block_waits_for_its_copy_after_its_work_and_fetches_one_ahead(link):
    model, plain = twins(Stack(4, stateful_layer))
    assert_same_training(model, fxstruct.mark(model, offload=True), plain, rows(64))
    assert " ".join(link.log) == "out wait out wait out wait in in wait in wait wait"


def test_regions_that_read_one_activation_share_its_copy(link):
    memory = torch.randn(8, 8, requires_grad=True) * 2
    block = fxstruct.region(lambda memory: (memory + 1).sin(), offload=True)
    (block(memory) + block(memory.t())).sum().backward()
    assert link.log.count("out") == 1


@pytest.mark.parametrize("answer", ["MUST_CPU_OFFLOAD", "PREFER_CPU_OFFLOAD"])
def test_torchs_offload_policies(link, answer):
    def policy(context, op, *args, **kwargs):
        return stock.CheckpointPolicy[answer if op is torch.ops.aten.exp.default else "PREFER_RECOMPUTE"]

    x = torch.randn(8, requires_grad=True)
    contexts = functools.partial(stock.create_selective_checkpoint_contexts, policy)
    fxstruct.checkpoint(lambda x: x.exp().sin(), x, context_fn=contexts).sum().backward()
    torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())
    assert link.log == ["out", "wait", "in", "wait"]


def test_on_cpu_it_changes_nothing_and_says_so_once():
    model, plain = twins(Stack(3))
    fxstruct.mark(model, offload=True)
    with pytest.warns(fxstruct.MemoryUseWarning, match="changes nothing on cpu") as caught:
        for _ in range(2):
            assert_same_training(model, model, plain, rows(8))
    assert len(caught) == 1


def test_a_region_offloads_under_the_backend_and_says_that_it_does_not_under_another():
    model, plain = twins(Stack(2))
    run = torch.compile(fxstruct.mark(model, offload=True), backend=fxstruct.backend(compiler="eager"))
    with offloading_on_cpu() as link:
        for _ in range(2):
            assert_same_training(model, run, plain, rows(1024))
    assert "in" in link.log
    with pytest.warns(fxstruct.MemoryUseWarning, match="backend to offload"):
        torch.compile(model, backend="aot_eager")(rows(8))


def test_offload_is_a_flag():
    with pytest.raises(fxstruct.OptionError, match="True or False"):
        fxstruct.mark(Stack(2), offload="attention")
