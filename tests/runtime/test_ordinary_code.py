"""Ordinary code inside and around a limited model does what it does with the plain one."""

import copy
import functools
import inspect
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tape import held
from tests.helpers import (
    WIDTH,
    Call,
    Layer,
    Stack,
    assert_same_training,
    backward_ops,
    peak,
    rows,
    step,
    twins,
)

MIB = 2**20


def classifier():
    return nn.Sequential(Stack(2).layers[0], Layer(), nn.Linear(WIDTH, 8192))


def test_a_call_puts_nothing_on_any_module():
    model = fxstruct.limit(Stack(3), "min")
    signature, seen = inspect.signature(model.layers[0].forward), []

    def look(*_):
        seen.append(
            [(type(module), set(vars(module)), len(module._forward_hooks)) for module in model.modules()]
        )
        assert inspect.signature(model.layers[0].forward) == signature
        assert pickle.loads(pickle.dumps(model.layers[0])).up.weight is not model.layers[0].up.weight

    with model.layers[1].up.register_forward_pre_hook(look):
        look()
        step(model, rows(64))
    assert seen[0] == seen[1]


def test_a_forward_that_is_set_during_a_call_stays():
    class Lazy(Stack):
        def forward(self, x):
            for layer in self.layers:
                if "forward" not in vars(layer):
                    layer.forward = functools.partial(lambda inner, x: inner(x) / 2, layer.forward)
            return super().forward(x)

    model, plain = twins(Lazy(3))
    fxstruct.limit(model, "min")
    for _ in range(3):
        assert_same_training(model, model, plain, rows(64))


def test_layers_keep_their_class_and_are_covered_all_the_same():
    model = fxstruct.limit(classifier(), "12MiB")
    x, labels = rows(1024), torch.arange(1024)

    def by_parts():
        F.cross_entropy(model[2](model[1](model[0](x))), labels).backward()

    assert max(peak_bytes(by_parts) for _ in range(2)) <= 12 * MIB and type(model[2]) is nn.Linear
    layers = fxstruct.limit(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), "1MiB")
    assert {type(layer) for layer in layers} == {nn.Linear}


@pytest.mark.parametrize("install", [fxstruct.mark, functools.partial(fxstruct.limit, budget="min")])
def test_a_block_may_construct_a_tensor_subclass(install):
    def attend(x):
        heads = x[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, causal_lower_right(len(x), len(x)))[0, 0]

    model, plain = twins(Stack(2, lambda: Layer(Call(attend))))
    assert_same_training(model, install(model), plain, rows(16))


def test_a_function_outside_the_dispatcher_that_keeps_state_runs_once():
    calls, generator = [], np.random.default_rng(0)

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(factor := generator.uniform(1, 2))
            np.multiply(x.detach().numpy(), factor, out=(result := torch.empty_like(x)).numpy())
            return result

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    x = rows(64).requires_grad_()
    with pytest.warns(fxstruct.MemoryUseWarning, match="Noisy runs a kernel outside the dispatcher"):
        fxstruct.checkpoint(lambda x: Noisy.apply(x).sin(), x).sum().backward()
    torch.testing.assert_close(x.grad, (x * calls[0]).cos())
    assert len(calls) == 1


def test_a_function_that_keeps_an_activation_on_ctx_is_named():
    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.parts = None, x
            return 2 * x

    with pytest.warns(fxstruct.MemoryUseWarning, match="Keeping keeps an activation on ctx"):
        fxstruct.checkpoint(lambda x: Keeping.apply(x.sin()), rows(64).requires_grad_())


def test_predictions_outlast_loading_other_weights():
    (model, plain), x = twins(classifier()), rows(256)
    with torch.no_grad():
        logits = fxstruct.limit(model, "12MiB")(x)
    model.load_state_dict({name: -weight for name, weight in model.state_dict().items()})
    torch.testing.assert_close(logits.logsumexp(-1), plain(x).logsumexp(-1))
    torch.testing.assert_close(torch.tensor([logits[0, 1], logits[2, 3]]), plain(x)[[0, 2], [1, 3]])


def test_a_tiled_backward_takes_a_batch_of_gradients():
    (model, plain), x = twins(classifier()), rows(256)
    jacobians = (
        torch.autograd.functional.jacobian(lambda x, run=run: run(x).logsumexp(-1)[:2], x, vectorize=True)
        for run in (fxstruct.limit(model, "12MiB"), plain)
    )
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("data", [lambda count: ["text"] * count, np.zeros])
def test_an_evaluation_is_limited_when_its_size_is_in_no_tensor(data):
    model = nn.Sequential(Call(lambda items: rows(len(items))), classifier(), Call(lambda y: y.logsumexp(-1)))
    fxstruct.limit(model, "12MiB")
    with torch.no_grad():
        model(data(2))
        assert peak_bytes(lambda: model(data(2048))) <= 12 * MIB


def test_new_lengths_add_nothing_to_torchs_cache_of_fakes():
    model, sizes = fxstruct.limit(classifier(), "12MiB"), []
    for count in (300, 299, 298, 297):
        F.cross_entropy(model(rows(count)), torch.arange(count)).backward()
        sizes.append(len(FakeTensorMode.cache))
    assert sizes[-1] == sizes[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_stock_checkpoints_are_taken_over_and_given_back(reentrant):
    class Checkpointed(Layer):
        def __call__(self, x):
            return checkpoint(super().__call__, x, use_reentrant=reentrant)

    (model, plain), x = twins(Stack(6, lambda: Checkpointed(nn.Dropout()))), rows().requires_grad_()
    fxstruct.limit(model, "1GiB")
    for _ in range(2):
        assert_same_training(model, model, plain, x)
    model.zero_grad()
    assert backward_ops(model(x).loss)["gelu"] == 0
    assert backward_ops(fxstruct.unmark(model)(x).loss)["gelu"] == 6
    budget = int(1.1 * peak(plain, plain, x))
    assert max(peak(model, fxstruct.limit(model, budget), x) for _ in range(2)) <= budget


def cast_around_forward(model):
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.requires_grad_(False).bfloat16()
        layer.register_forward_pre_hook(lambda layer, _: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.bfloat16() and None)


def swap_on_a_thread(model):
    """The last blocks' weights take the memory of the first blocks', until backward is past them."""

    def swap(leaving, coming):
        def run():
            place, leaving.weight.data = leaving.weight.data, leaving.weight.data.clone()
            coming.weight.data = place.copy_(coming.weight.data)

        (thread := threading.Thread(target=run)).start()
        thread.join()

    for early, late in zip(model.layers[:4], model.layers[4:], strict=True):
        early.register_forward_hook(lambda *_, pair=(early.up, late.up): swap(*pair))
        late.register_full_backward_hook(lambda *_, pair=(late.up, early.up): swap(*pair))


@pytest.mark.parametrize("allowance", [0, held.COPY_ALLOWANCE])
@pytest.mark.parametrize("mover", [cast_around_forward, swap_on_a_thread])
def test_a_replay_reads_the_weights_that_forward_read(mover, allowance, monkeypatch):
    monkeypatch.setattr(held, "COPY_ALLOWANCE", allowance)
    (model, plain), x = twins(Stack(8)), rows(256).requires_grad_()
    mover(model), mover(plain)
    fxstruct.limit(model, "min", defer=False)
    for _ in range(3):
        assert_same_training(model, model, plain, x)


def test_a_weight_too_large_to_copy_is_refused_after_a_fused_step(monkeypatch):
    def gradient(critic):
        x = torch.ones(64, WIDTH, requires_grad=True)
        loss = critic(x).loss
        step(critic, rows(64))
        torch.optim.Adam(critic.parameters(), 0.1, fused=True).step()
        return torch.autograd.grad(loss, x)

    model, plain = twins(Stack(2))
    large = fxstruct.mark(copy.deepcopy(model))
    torch.manual_seed(0)
    expected = gradient(plain)
    torch.manual_seed(0)
    torch.testing.assert_close(gradient(fxstruct.mark(model)), expected)
    monkeypatch.setattr(held, "COPY_ALLOWANCE", 0)
    with pytest.raises(fxstruct.ReplayError, match="has been changed since forward"):
        gradient(large)
