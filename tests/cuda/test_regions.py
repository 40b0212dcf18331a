"""Eager regions at CUDA's allocator and on its streams. No test here reads a value."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tape import offload
from tests.helpers import llama

pytestmark = pytest.mark.cuda_memory
stock_checkpoint = functools.partial(stock.checkpoint, use_reentrant=False)


def held_by(forward):
    before = torch.cuda.memory_allocated()
    output = forward()
    return torch.cuda.memory_allocated() - before, output


def test_kernels_that_take_addresses_copy_no_weights():
    up, down = (nn.Parameter(torch.empty(16, 1024, 1024, device="cuda").bfloat16(), False) for _ in range(2))
    offsets = torch.arange(1, 17, dtype=torch.int32, device="cuda") * 64
    x = torch.randn(1024, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def experts(x):
        hidden = F.silu(torch._grouped_mm(x, up.mT, offs=offsets))
        return torch._grouped_mm(hidden, down.mT, offs=offsets).sin()

    def peak(call):
        x.grad = None
        return peak_bytes(lambda: call(experts, x * 2).sum().backward(), "cuda")

    peak(stock_checkpoint)
    assert peak(fxstruct.checkpoint) <= peak(stock_checkpoint) + 2 * 512  # each product copies its offsets


def test_record_stream_works_before_backward():
    x = torch.randn(2**20, device="cuda", requires_grad=True) * 2
    output = fxstruct.checkpoint(lambda x: x.sin().sin(), x)
    x.record_stream(torch.cuda.Stream())
    output.sum().backward()
    active = torch.cuda.memory_stats()["active_bytes.all.current"]
    del x
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == active


def test_a_side_stream_holds_no_more():
    def forward(call, x):
        for _ in range(8):
            x = call(lambda x: (x + (x * x.pow(2).mean(-1, keepdim=True).rsqrt()) @ weight).sin(), x)
        return x

    with torch.cuda.stream(torch.cuda.Stream()):
        weight = nn.Parameter(torch.randn(1024, 1024, device="cuda"))
        x = torch.randn(4096, 1024, device="cuda", requires_grad=True)
        x @ weight
        ours, theirs = (
            held_by(functools.partial(forward, c, x))[0] for c in (fxstruct.checkpoint, stock_checkpoint)
        )
    assert ours <= theirs


@pytest.mark.parametrize("keep", [None, "attention"])
def test_offloading_empties_the_device_and_reuses_its_host_buffers(keep):
    with torch.device("cuda"):
        model = llama(32, hidden_size=512, intermediate_size=1024, num_attention_heads=8, use_cache=False)
        model, ids = model.model.bfloat16(), torch.zeros(1, 2048, dtype=torch.int64)

    def step():
        held, output = held_by(lambda: model(ids).last_hidden_state.sum())
        output.backward()
        torch.cuda.synchronize()
        return held

    fxstruct.mark(model, keep=keep)
    step()
    without = step()
    fxstruct.mark(model, keep=keep, offload=True)
    assert step() <= 0.35 * without
    allocations = torch.cuda.host_memory_stats()["num_host_alloc"]
    step(), step()
    assert torch.cuda.host_memory_stats()["num_host_alloc"] == allocations > 0


def test_a_copy_runs_on_the_side_stream_between_a_wait_and_an_event():
    link, log = offload.Link(torch.device("cuda", 0)), []
    side, computing = link.side, link.computing()

    class Watched:
        __enter__, __exit__ = side.__enter__, side.__exit__

        def wait_stream(self, stream):
            log.append(("wait for", stream))

        def record_event(self):
            log.append(("event", side))

    class Target:
        def copy_(self, source, non_blocking):
            log.append(("copy", link.computing(), non_blocking))

    link.side = Watched()
    link.copy([Target()], [None])
    assert log == [("wait for", computing), ("copy", side, True), ("event", side)]
    assert side != computing == link.computing()


@pytest.mark.cuda_memory
def test_recurrent_dropout_is_seeded_as_often_as_in_the_plain_model(monkeypatch):
    """Seeding draws a number, so it shows in the generator's offset."""
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", lambda self: None)
    lstm, x = torch.nn.LSTM(32, 32, 2, dropout=0.3).cuda(), torch.randn(16, 8, 32, device="cuda")

    def body(x):
        # The null runtime has no recurrent kernel, but seeds first.
        with contextlib.suppress(RuntimeError, SystemError):
            lstm(x)
        return (x * torch.rand_like(x)).sin() * torch.nn.functional.dropout(x).cos()

    def offset_after(run):
        torch.manual_seed(1)
        for _ in range(3):
            run(x.requires_grad_()).sum().backward()
        return torch.cuda.default_generators[0].get_offset()

    assert offset_after(fxstruct.region(body)) == offset_after(body)
