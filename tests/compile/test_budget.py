"""Budgets that recomputation alone must meet, measured at the allocator."""

import functools
import math
import pickle
import re
import warnings

import pytest
import torch
import transformers as hf
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._budget import parse_budget
from tests.helpers import (
    Layer,
    Output,
    Stack,
    assert_same_training,
    backward_ops,
    peak,
    rows,
    stateful_layer,
    step,
    tokens,
    twins,
)

MIB = 2**20


def compiled(model, budget, compiler="eager", **options):
    backend = fxstruct.backend(budget=budget, compiler=compiler, tile=False)
    return torch.compile(model, backend=backend, **options), backend.plans


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1GiB", 2**30),
        ("1 gib", 2**30),
        (" 1024 MiB ", 2**30),
        ("1.5GB", 1_500_000_000),
        ("500\u00a0mb", 5 * 10**8),
        ("12 bytes", 12),
    ],
)
def test_budgets_parse_as_people_type_them(text, size):
    assert parse_budget(text) == size


@pytest.mark.parametrize(
    "budget", ["2 gigs", "6G", "1024", "1,5GB", "0MB", "", -5, 0, 1.5, 0.0, math.nan, math.inf, True, [1]]
)
def test_an_ambiguous_or_impossible_budget_is_quoted(budget):
    with pytest.raises(fxstruct.Error, match=re.escape(repr(budget))):
        fxstruct.backend(budget=budget)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buget": 1}, "'buget'. Did you mean 'budget'"),
        ({"compiler": "eagre"}, "Did you mean 'eager'"),
        ({"budget": "2 gigs"}, "2 gigs"),
    ],
)
def test_bad_options_are_not_wrapped_by_dynamo(options, message):
    with pytest.raises(fxstruct.OptionError, match=message):
        torch.compile(Stack(1), backend="fxstruct", options=options)(rows(2))


@pytest.mark.parametrize(
    ("compiler", "budget"),
    [
        ("eager", 1.0),
        ("eager", 0.7),
        ("eager", 0.4),
        ("eager", "min"),
        pytest.param("inductor", 0.5, marks=pytest.mark.real_gpu),
        pytest.param("inductor", "min", marks=pytest.mark.real_gpu),
    ],
)
def test_training_is_unchanged_and_fits(device, compiler, budget, eager_random_numbers):
    model, plain = twins(Stack(5, stateful_layer).to(device))
    run, plans = compiled(model, budget, compiler)
    x = rows(device=device)
    for _ in range(2):
        assert_same_training(model, run, plain, x)
    model.zero_grad()
    measured, (plan,) = peak_bytes(lambda: step(run, x), device), plans
    assert plan.peak_bytes == pytest.approx(measured, rel=0.05)
    if budget == "min":
        assert measured < 0.4 * plan.baseline_peak_bytes
    else:
        assert measured <= plan.budget_bytes <= budget * plan.baseline_peak_bytes * 1.01


class Skipping(nn.Module):
    """A narrow skip connection is concatenated to a wide branch, as in a U-Net."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(40, 4, 3, padding=1)
        self.branch = nn.ModuleList(nn.Conv2d(c, 32, 3, padding=1) for c in (8, 32, 32))

    def forward(self, x):
        x = skip = self.first(x).tanh()
        for layer in self.branch:
            x = layer(x).tanh()
        x = self.last(torch.cat([x, skip], 1))
        return Output(x.square().mean(), x)


def test_a_skip_connection_does_not_hold_the_gradient_of_its_concatenation():
    model, plain = twins(Skipping())
    run, plans = compiled(model, "min", "inductor")
    x = torch.randn(4, 4, 64, 64)
    assert_same_training(model, run, plain, x)
    measured, branch_activation = peak(model, run, x), 8 * x.nbytes
    assert measured < 4 * branch_activation
    assert plans[0].peak_bytes == pytest.approx(measured, rel=0.05)


def test_the_first_step_fits_and_so_does_a_caller_that_holds_the_outputs():
    model = Stack()
    run, _ = compiled(model, "6MiB")
    x = rows()
    for _ in range(2):
        model.zero_grad()
        assert peak_bytes(lambda: step(run, x)) <= 6 * MIB


def test_an_infeasible_budget_says_what_would_do():
    model = Stack()
    with pytest.raises(
        fxstruct.BudgetError, match=r"(?s)lowest peak found.*layers\.\*.*helpers\.py:\d+"
    ) as caught:
        compiled(model, "1MiB")[0](rows())
    lowest = caught.value.lowest_peak_bytes
    run, _ = compiled(model, lowest)
    run(rows()).loss.backward()
    assert 0.95 * lowest < peak(model, run, rows()) <= lowest


def test_regions_are_recomputed_whatever_the_budget():
    model, plain = twins(Stack())
    run, _ = compiled(fxstruct.mark(model), "1GiB", fullgraph=True)
    step(run, rows())
    assert peak(model, run, rows()) < 0.5 * peak(plain, plain, rows())


def test_a_pickled_backend_keeps_its_options():
    backend = pickle.loads(pickle.dumps(fxstruct.backend(budget="6MiB", compiler="eager")))
    step(torch.compile(Stack(), backend=backend), rows())
    assert backend.plans[0].budget_bytes == 6 * MIB


def test_the_same_input_gives_the_same_plan():
    first, second = (fxstruct.explain(Stack(), (rows(),), budget=0.5, compiler="eager") for _ in range(2))
    assert str(first) == str(second)


class Broken(Stack):
    def forward(self, x):
        x = self.layers[1](self.layers[0](x))
        torch._dynamo.graph_break()
        x = self.layers[3](self.layers[2](x))
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_one_budget_covers_graph_breaks(compiler):
    model, plain = twins(Broken(4))
    run, _ = compiled(model, "10MiB", compiler)
    x = rows()
    peaks = [peak(model, run, x) for _ in range(3)]
    assert max(peaks) <= 10 * MIB < peak(plain, plain, x) / 2
    assert peaks[0] < peaks[1] == pytest.approx(peaks[2], rel=0.01)  # the first step is planned leanly
    assert_same_training(model, run, plain, x)


def test_one_budget_covers_a_block_graph_called_many_times():
    model, plain = twins(Stack(8))
    for layer in model.layers:
        layer.compile(backend="fxstruct", options={"budget": "14MiB", "compiler": "eager"})
    x = rows()
    peaks = [peak(model, model, x) for _ in range(3)]
    assert max(peaks) <= 14 * MIB < 0.7 * peak(plain, plain, x)
    assert_same_training(model, model, plain, x)


def test_unrelated_models_with_equal_options_have_a_budget_each():
    models, x = [Stack(), Stack()], rows()
    for model in models:
        model.compile(backend="fxstruct", options={"budget": "6MiB", "compiler": "eager"})
    alone = backward_ops(models[0](x).loss)
    for _ in range(2):
        losses = [model(x).loss for model in models]
        assert [backward_ops(loss)["mm"] for loss in losses] == [alone["mm"]] * 2


def test_models_that_feed_each_other_share_equal_budgets():
    layers, x = [Layer() for _ in range(8)], rows()
    for layer in layers:
        layer.compile(backend="fxstruct", options={"budget": "14MiB", "compiler": "eager"})

    def one_step():
        functools.reduce(lambda hidden, layer: layer(hidden), layers, x).square().mean().backward()

    assert max(peak_bytes(one_step) for _ in range(3)) <= 14 * MIB


def test_a_loss_outside_the_graph_is_allowed_for():
    model = nn.Sequential(*(Layer() for _ in range(6)), nn.Linear(32, 256))
    run, _ = compiled(model, "14MiB")
    x, labels = rows(), torch.randint(256, (2048,))

    def one_step():
        nn.functional.cross_entropy(run(x), labels).backward()
        model.zero_grad()

    with warnings.catch_warnings():
        warnings.simplefilter("error", fxstruct.MemoryUseWarning)
        assert max(peak_bytes(one_step) for _ in range(3)) <= 14 * MIB


def test_growing_batches_get_new_plans_but_not_one_each():
    model, plain = twins(Stack())
    run, plans = compiled(model, "6MiB")
    for count in range(1100, 2300, 100):
        x = rows(count)
        step(run, x)
        assert peak(model, run, x) <= 6 * MIB
    assert 2 < len(plans) < 12
    assert_same_training(model, run, plain, rows(2200))
    with pytest.raises(fxstruct.BudgetError):
        run(rows(8000))


def test_stock_gpt2_fits_across_its_graph_break_as_the_batch_grows():
    config = hf.GPT2Config(
        vocab_size=128, n_embd=32, n_layer=2, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    model = hf.GPT2LMHeadModel(config).train()
    budget = peak(model, model, **tokens(8, 128)) // 2
    run, _ = compiled(model, budget)
    for size in (4, 6, 8):
        batch = tokens(size, 128)
        for _ in range(2):
            step(run, **batch)
        assert peak(model, run, **batch) <= budget


def test_a_step_that_cannot_be_held_to_the_budget_warns_once():
    model = Stack(4)
    model.layers[0].compile(backend=fxstruct.backend(budget="6MiB", compiler="eager"))
    with pytest.warns(fxstruct.MemoryUseWarning, match=r"budget of 6\.0 MiB.*outside the") as caught:
        for _ in range(3):
            step(model, rows())
    assert sum(warning.category is fxstruct.MemoryUseWarning for warning in caught) == 1


def test_graphs_that_cannot_fit_together_are_refused():
    run, _ = compiled(Broken(4), "4MiB")
    with warnings.catch_warnings(), pytest.raises(fxstruct.BudgetError):
        warnings.simplefilter("ignore")
        for _ in range(2):
            step(run, rows())


def test_evaluation_needs_no_plan():
    run, plans = compiled(Stack(), "1KiB")
    with torch.no_grad():
        assert run(rows()).loss > 0
    assert not plans
