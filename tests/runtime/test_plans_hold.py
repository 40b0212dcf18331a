"""A plan holds in its first step, or the step falls back before it goes over."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._runtime.runner import Runner
from fxstruct._tiling.sweep import sweep_gradients
from tests.helpers import WIDTH, Layer, Output, Stack, assert_same_training, backward_ops, rows, twins

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


def train(model, plain, *args):
    """Returns the measured peak of one step, whose gradients must be the plain model's."""
    assert_same_training(model, model, plain, *args)
    return fxstruct.plan_of(model).measured_peak_bytes


class Caching(Stack):
    def __init__(self, returns_cache):
        super().__init__(8)
        self.head, self.returns_cache = nn.Linear(WIDTH, 2048), returns_cache

    def forward(self, x):
        cache = []
        for layer in self.layers:
            cache.append(x.repeat(1, 3) * 2)
            x = layer(x + cache[-1][:, :WIDTH])
        loss = F.cross_entropy(self.head(x), torch.zeros(len(x), dtype=torch.long))
        return Output(loss, cache if self.returns_cache else None)


@pytest.mark.parametrize("returns_cache", [False, True])
def test_a_plan_counts_what_python_holds(returns_cache):
    model, plain = twins(Caching(returns_cache))
    fxstruct.limit(model, 20 * MIB)
    peaks = [train(model, plain, rows()) for _ in range(3)]
    assert 17 * MIB < max(peaks) <= 20 * MIB
    assert fxstruct.plan_of(model).peak_bytes == pytest.approx(peaks[-1], rel=0.05)


class Skipping(Stack):
    def forward(self, x, skipped):
        for index, layer in enumerate(self.layers):
            x = x if index in skipped else layer(x)
        return Output(x.square().mean(), x)


@pytest.mark.parametrize("budget", [12 * MIB, 17 * MIB], ids=["recomputing", "keeping everything"])
def test_blocks_may_be_skipped_in_any_step(budget):
    model, plain = twins(Skipping(10))
    model.layers[9].middle = plain.layers[9].middle = nn.Sequential(nn.Tanh(), nn.GELU(), nn.Tanh())
    fxstruct.limit(model, budget, defer=False)
    for skipped in ({0, 4, 8, 9}, {0, 4, 8, 9}, {}, {1, 2}, {3}, {}, {9}, {}):
        assert train(model, plain, rows(), frozenset(skipped)) <= budget


def test_a_skipped_block_does_not_cost_the_others_their_plan():
    model = fxstruct.limit(Skipping(8), 16 * MIB, defer=False)
    counts = []
    for skipped in ({}, {}, {0}):
        counts.append(backward_ops(model(rows(), frozenset(skipped)).loss)["addmm"])
        model.zero_grad()
    assert counts[2] <= counts[1] < counts[0]


def test_memory_taken_in_mid_forward_is_made_room_for():
    model, plain = twins(Stack(8))
    fxstruct.limit(model, 18 * MIB, defer=False)
    assert max(train(model, plain, rows()) for _ in range(2)) > 16 * MIB
    taken = []
    model.layers[1].register_forward_hook(lambda *_: taken.append(torch.UntypedStorage(8 * MIB)))
    assert train(model, plain, rows()) <= 18 * MIB


@torch.library.custom_op("fxstruct_tests::hungry", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def hungry(x: torch.Tensor) -> torch.Tensor:
    noise = torch.rand_like(x)
    if failures and failures.pop():
        raise torch.OutOfMemoryError("made up")
    return x + noise


hungry.register_autograd(lambda ctx, gradient: gradient)
failures = []


class Hungry(Layer):
    def forward(self, x):
        return super().forward(hungry(x))


def test_an_operator_that_runs_out_of_memory_is_run_again_and_the_next_plan_leaves_room():
    model, plain = twins(Stack(8, Hungry))
    fxstruct.limit(model, 18 * MIB, defer=False)
    full = max(train(model, plain, rows()) for _ in range(2))
    failures[:] = [True] + [False] * (8 + 6)  # the plain model runs first
    assert train(model, plain, rows()) < 0.8 * full and not failures
    assert 0.6 * full < train(model, plain, rows()) <= 0.86 * full


def test_a_second_failure_is_the_callers():
    model = fxstruct.limit(Stack(8, Hungry), 18 * MIB, defer=False)
    for _ in range(2):
        model(rows()).loss.backward()
        model.zero_grad()
    failures[:] = [True, True] + [False] * 6
    with pytest.raises(torch.OutOfMemoryError, match="made up"):
        model(rows())
    model(rows()).loss.backward()
    assert fxstruct.plan_of(model).measured_peak_bytes <= 0.86 * 18 * MIB


def test_a_replay_that_runs_out_of_memory_is_run_again_once_something_is_freed(monkeypatch):
    model, plain = twins(Stack(8, Hungry))
    fxstruct.limit(model, "min", defer=False)
    monkeypatch.setattr(Runner, "make_room", lambda self: True)  # a CPU has no prefetch
    for _ in range(2):
        failures[:] = [True] + [False] * (8 + 8)
        train(model, plain, rows())
        assert not failures


def test_a_tile_that_runs_out_of_memory_in_backward_is_run_again_smaller(monkeypatch):
    def sweep(loop, count, *args):
        counts.append(count)
        if count < 8:
            raise torch.OutOfMemoryError("made up")
        return sweep_gradients(loop, count, *args)

    (layer, plain), x, counts = twins(Layer()), rows(), []
    monkeypatch.setattr("fxstruct._tiling.function.sweep_gradients", sweep)
    graph = fxstruct.passes.tile(torch.fx.symbolic_trace(layer), (x,), tiles=2)
    for either in (graph, plain):
        either(x).square().mean().backward()
    assert counts == [2, 8]
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (layer, plain)))


def penalized(model, x):
    model.zero_grad()
    (slope,) = torch.autograd.grad(model(x := x.clone().requires_grad_()).loss, x, create_graph=True)
    (len(x) * slope).square().sum().backward()
    return [weight.grad for weight in model.parameters()]


def test_what_a_first_derivative_saves_is_recomputed(device):
    (model, plain), x = twins(Stack(8, lambda: Layer(nn.SiLU())).to(device)), rows(device=device)
    whole = peak_bytes(lambda: penalized(plain, x), device)
    fxstruct.limit(model, "min", defer=False)
    for _ in range(3):
        torch.testing.assert_close(penalized(model, x), penalized(plain, x))
    assert peak_bytes(lambda: penalized(model, x), device) < 0.7 * whole


def test_blocks_are_left_uncompiled_for_a_second_derivative():
    (model, plain), x = twins(Stack(4)), rows(256)
    fxstruct.limit(model, "min", compile=True)
    with pytest.warns(fxstruct.MemoryUseWarning, match="not compiled, because a step calls autograd.grad"):
        for _ in range(3):
            torch.testing.assert_close(penalized(model, x), penalized(plain, x))


def test_second_derivatives_never_peak_above_the_plain_model():
    layers = [nn.Linear(2, 64), *(m for _ in range(4) for m in (nn.Tanh(), nn.Linear(64, 64)))]
    (model, plain), points = twins(nn.Sequential(*layers, nn.Tanh(), nn.Linear(64, 1))), torch.rand(4096, 2)

    def residual(net):
        net.zero_grad()
        x = points.clone().requires_grad_()
        (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
        (first[:, 1] - second[:, 0]).square().sum().backward()

    whole = peak_bytes(lambda: residual(plain))
    fxstruct.limit(model, whole // 3)
    for _ in range(3):
        with warnings.catch_warnings(action="ignore"):
            residual(model)
        assert fxstruct.plan_of(model).measured_peak_bytes <= 1.01 * whole
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_a_short_batch_does_not_pay_for_a_long_one():
    model = fxstruct.limit(Stack(8), 12 * MIB, defer=False)

    def recomputed(count):
        model.zero_grad()
        found = backward_ops(model(rows(count)).loss)
        assert fxstruct.plan_of(model).measured_peak_bytes <= 12 * MIB
        return found["addmm"] + found["gelu"]

    longest = [recomputed(count) for count in (4096, 4096, 3000, 2000, 4096, 2600)][1]
    assert recomputed(1200) <= longest // 2 and recomputed(500) == 0


def heavy_stack():
    """Its weights take 4 MiB."""
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(16)))


def test_gradients_that_a_hook_frees_are_not_counted_together():
    model, x = heavy_stack(), torch.randn(256, 256)
    optimizers = {weight: torch.optim.SGD([weight], momentum=0.9) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    fxstruct.limit(model, total=11 * MIB)  # weights, momentum and all the gradients would take 12
    for _ in range(4):
        model(x).sum().backward()
    plan = fxstruct.plan_of(model)
    assert 2 * MIB < plan.measured_peak_bytes <= plan.budget_bytes < 3 * MIB


def test_a_sparse_gradient_is_not_counted_as_dense():
    model = nn.Sequential(nn.Embedding(32768, WIDTH, sparse=True), Layer())
    fxstruct.limit(model, total=6 * MIB)(torch.arange(64)).sum().backward()
    assert model[0].weight.grad.is_sparse


def test_an_optimizer_whose_state_cannot_fit_is_refused_before_it_allocates():
    model = fxstruct.limit(heavy_stack(), total=14 * MIB)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 256)).sum().backward()
    with pytest.raises(fxstruct.BudgetError, match=r"optimizer state \(8\.0 MiB\)"):
        optimizer.step()
    assert not optimizer.state
