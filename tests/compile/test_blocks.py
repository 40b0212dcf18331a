"""Compiled blocks inside a limited step: `limit(compile=True)`, and blocks that the user has compiled."""

import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, noop_context_fn

import fxstruct
from fxstruct._compat import torch_inductor
from tests.helpers import (
    Layer,
    Output,
    Stack,
    assert_same_training,
    llama,
    peak,
    rows,
    stateful_layer,
    step,
    tokens,
    twins,
)
from tests.tape.late_link import offloading_on_cpu

pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_fx = [], torch_inductor.compile_fx
    monkeypatch.setattr(torch_inductor, "compile_fx", lambda *a, **k: calls.append(a) or compile_fx(*a, **k))
    return calls


def test_one_compile_serves_every_block_and_every_budget(compiles, eager_random_numbers):
    model, plain = twins(Stack(8, stateful_layer))
    x = rows(1024).requires_grad_()  # as for the later blocks
    whole, peaks = peak(plain, plain, x), []
    for share in (0.25, 0.45):
        fxstruct.limit(model, int(share * whole), compile=True, defer=False)
        model.load_state_dict(plain.state_dict())
        for _ in range(2):
            assert_same_training(model, model, plain, x)
        peaks.append(peak(model, model, x) / whole)
    assert peaks[0] <= 0.25 < peaks[1] <= 0.45
    assert len(compiles) == 1 and not any("forward" in vars(layer) for layer in model.layers)

    torch.compiler.reset()  # as after a restart
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    model.load_state_dict(plain.state_dict())
    assert_same_training(model, model, plain, x)
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1

    fxstruct.limit(model, 2 * whole, compile=True, defer=False).zero_grad()
    loss = model(x).loss
    loss.backward(retain_graph=True)
    once = [2 * weight.grad for weight in model.parameters()]
    loss.backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], once)


@pytest.mark.long
def test_a_language_model_at_many_lengths_compiles_twice_and_tiles_its_head(compiles):
    model, plain = twins(llama(3, vocab=8192, use_cache=False))
    fxstruct.limit(model, "12MiB", compile=True)
    for length in (512, 384, 448, 320, 512):
        assert_same_training(model, model, plain, **tokens(1, length))
        assert fxstruct.plan_of(model).measured_peak_bytes < 4 * 512 * 8192
    assert len(compiles) == 2


@pytest.mark.parametrize("wrapped", [False, True])
def test_blocks_that_the_user_compiled_share_the_plan_and_offload(wrapped):
    model, plain = twins(Stack(8, stateful_layer))
    backend, x = fxstruct.backend(compiler="eager"), rows(1024)
    budget = peak(plain, plain, x) // 3
    model.load_state_dict(plain.state_dict())
    for layer in model.layers:
        if wrapped:
            layer.forward = torch.compile(layer.forward, backend=backend)
        else:
            layer.compile(backend=backend)
    with offloading_on_cpu() as link:
        fxstruct.limit(model, "min", offload="1GiB", defer=False)
        assert_same_training(model, model, plain, x)
    assert "in" in link.log and not backend.plans
    fxstruct.limit(model, budget, defer=False)
    model.zero_grad()
    step(model, x)
    assert 0.8 * budget < peak(model, model, x) <= budget


def test_a_block_that_a_stock_checkpoint_runs_again_is_not_compiled(compiles):
    class Checkpointed(Layer):
        def __call__(self, x):
            return checkpoint(super().__call__, x, use_reentrant=False, context_fn=lambda: noop_context_fn())

    model, plain = twins(Stack(2, lambda: Checkpointed(nn.Dropout())))
    fxstruct.limit(model, "64MiB", compile=True, defer=False)
    with pytest.warns(fxstruct.MemoryUseWarning, match="not compiled, because it runs under a checkpoint"):
        assert_same_training(model, model, plain, rows(64))
    assert not compiles


class Blockless(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Layer()

    def forward(self, x):
        return Output(self.layer(x).square().mean(), x)


def test_a_model_with_no_blocks_is_compiled_whole_also_after_pickling(compiles):
    model, plain = twins(Blockless())
    model = pickle.loads(pickle.dumps(fxstruct.limit(model, "64MiB", compile=True)))
    assert_same_training(model, model, plain, rows(64))
    assert len(compiles) == 1 and fxstruct.plan_of(model).measured_peak_bytes
