"""`limit`: a budget with no compiler, measured at the allocator."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._runtime.profile import StepProfile
from tests.helpers import (
    Layer,
    Output,
    Stack,
    assert_same_training,
    backward_ops,
    llama,
    peak,
    rows,
    stateful_layer,
    step,
    tokens,
    twins,
)

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


def peaks(model, run, steps=3):
    """Each of the first steps, measured apart on copies, so that the earlier ones run unprofiled."""
    found = []
    for count in range(steps):
        twin = copy.deepcopy(model)
        for _ in range(count):
            run(twin)
            twin.zero_grad()
        found.append(peak_bytes(functools.partial(run, twin)))
    return found


def train_on(x):
    return lambda model: model(x).loss.backward()


@pytest.mark.parametrize("share", [0.4, 0.7])
def test_every_step_fits_and_later_ones_use_the_room(share):
    model, plain = twins(Stack(8, stateful_layer))
    x = rows(1024)
    budget = int(share * peak(plain, plain, x))
    first, second, third = peaks(fxstruct.limit(model, budget, defer=False), train_on(x))
    assert first <= budget and 0.85 * budget < second == third <= budget


@pytest.mark.parametrize("budget", ["8MiB", 0.6, "min", "1GiB"])
def test_training_is_unchanged(device, budget):
    model, plain = twins(Stack(4, stateful_layer).to(device))
    fxstruct.limit(model, budget)
    for _ in range(3):
        assert_same_training(model, model, plain, rows(1024, device))


def test_a_share_and_the_lowest_peak():
    model, x = Stack(8), rows()
    whole = peak(model, model, x)
    half, lowest = (peaks(fxstruct.limit(model, b), train_on(x))[-1] for b in (0.5, "min"))
    marked = fxstruct.mark(fxstruct.unmark(model))
    assert 0.4 * whole < half <= 0.5 * whole
    assert lowest <= 1.01 * peak(marked, marked, x)


def test_a_step_that_fits_as_it_is_recomputes_nothing():
    model, plain = twins(Stack())
    step(fxstruct.limit(model, "64MiB"), rows())
    model.zero_grad()
    assert backward_ops(model(rows()).loss) == backward_ops(plain(rows()).loss)


def test_the_plan_reports_what_the_allocator_saw():
    model, x = fxstruct.limit(Stack(), "12MiB"), rows()
    with pytest.raises(fxstruct.Error, match="no plan yet"):
        fxstruct.plan_of(model)
    loss = model(x).loss
    assert fxstruct.plan_of(model).measured_peak_bytes is None
    loss.backward()
    model.zero_grad()
    train_on(x)(model)
    plan, measured = fxstruct.plan_of(model), peak(model, model, x)
    assert plan.measured_peak_bytes == pytest.approx(measured, rel=0.001)
    assert plan.peak_bytes == pytest.approx(measured, rel=0.02)
    assert plan.budget_bytes == 12 * MIB and "layers.*" in str(plan)


def test_the_plan_is_accurate_for_blocks_that_end_in_a_norm():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 128, batch_first=True), 4)
    x = torch.randn(8, 64, 32)
    whole = peak_bytes(lambda: model(x).square().mean().backward())
    fxstruct.limit(model, int(0.6 * whole), defer=False)
    for _ in range(2):
        model.zero_grad()
        model(x).square().mean().backward()
    plan = fxstruct.plan_of(model)
    assert plan.peak_bytes == pytest.approx(plan.measured_peak_bytes, rel=0.02)
    assert plan.baseline_peak_bytes == pytest.approx(whole, rel=0.02)


class Flat(nn.Module):
    """No blocks, and operators that work in place."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(48, 32, 32) / 6)

    def forward(self, x):
        for weight in self.weights:
            x = (x @ weight).add_(1).tanh().sin()
        return Output(x.square().mean(), x)


class Branching(Stack):
    """Its operators differ from one step to the next."""

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x[0, 0] > 0:
                x = x.sin().cos()
        return Output(x.square().mean(), x)


class Sparse(Stack):
    def forward(self, x):
        adjacency = torch.eye(len(x)).to_sparse() if len(x) < 64 else self.adjacency
        for layer in self.layers:
            x = torch.sparse.mm(adjacency, layer(x))
        return Output(x.square().mean(), x)


def sparse():
    model = Sparse(8)
    edges = torch.randint(1024, (2, 2048))
    model.adjacency = torch.sparse_coo_tensor(
        edges, torch.rand(2048), (1024, 1024), check_invariants=True
    ).coalesce()
    return model


@pytest.mark.parametrize("build", [Flat, functools.partial(Branching, 8), sparse])
def test_models_of_other_kinds_fit(build):
    model, plain = twins(build())
    budget = int(0.5 * peak(plain, plain, rows(1024)))
    fxstruct.limit(model, budget, defer=False)
    for _ in range(4):
        assert peak(model, model, rows(1024)) <= budget
        assert_same_training(model, model, plain, rows(1024))


def unrolled(cell, x, count):
    for _ in range(count):
        x = cell(x)
    x.square().mean().backward()


def test_a_cell_called_more_often_than_before_still_fits():
    cell, plain = twins(Layer())
    x = rows(1024)
    fxstruct.limit(cell, "8MiB")
    for count in (2, 2, 16, 16, 16):
        for model in (cell, plain):
            model.zero_grad()
            unrolled(model, x, count)
        assert fxstruct.plan_of(cell).measured_peak_bytes <= 8 * MIB
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (cell, plain)))
    assert fxstruct.plan_of(cell).measured_peak_bytes > 6 * MIB


def test_a_gradient_penalty_is_part_of_the_step():
    def penalized(model):
        x = rows(512).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).loss, x, create_graph=True)
        slope.square().sum().backward()

    model, plain = twins(Stack(4))
    whole = peak_bytes(lambda: penalized(plain))
    fxstruct.limit(model, int(1.2 * whole), defer=False)
    for _ in range(3):
        for either in (model, plain):
            either.zero_grad()
            torch.manual_seed(1)
            penalized(either)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
        assert fxstruct.plan_of(model).measured_peak_bytes > 0.8 * whole


@pytest.mark.long
def test_a_cache_that_the_caller_holds_is_allowed_for():
    model, batch = llama(4), tokens(4, 128)
    budget = int(0.5 * peak(model, model, **batch))
    assert max(peaks(fxstruct.limit(model, budget), lambda model: step(model, **batch))) <= budget


def test_wide_logits_are_never_whole_wherever_the_loss_is():
    model, plain = twins(llama(vocab=8192))
    ids = tokens(1, 1024)["input_ids"]

    def outside(model):
        F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), ids.flatten()).backward()

    fxstruct.limit(model, "20MiB")
    for run in (outside, lambda model: step(model, input_ids=ids, labels=ids)):
        assert max(peaks(model, run)) <= 20 * MIB < 4 * 1024 * 8192
    assert_same_training(model, model, plain, input_ids=ids, labels=ids)
    assert type(fxstruct.limit(model, "1GiB", defer=False)(input_ids=ids).logits) is torch.Tensor


class WideHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Layer() for _ in range(12)))
        self.head = nn.Linear(32, 16000, bias=False)

    def forward(self, x):
        return F.cross_entropy(self.head(self.blocks(x)), torch.zeros(len(x), dtype=torch.long))


def test_a_plan_scaled_down_to_fewer_rows_counts_the_whole_gradient_of_the_head():
    model = WideHead()
    model(rows(8)).backward()  # gradients accumulate, so the head's early one is a second copy
    fxstruct.limit(model, 16 * MIB)
    for count in (3000, 3000, 1130, 670, 670, 670, 1130):
        model(rows(count)).backward()
        assert fxstruct.plan_of(model).measured_peak_bytes <= 16 * MIB


@pytest.mark.long
def test_a_hundred_shapes_need_few_plans(monkeypatch):
    searches, search = [], StepProfile.plan
    monkeypatch.setattr(StepProfile, "plan", lambda *call: searches.append(call) or search(*call))
    model, sizes = fxstruct.limit(llama(3, attn_implementation="eager"), "5MiB"), random.Random(0)
    measured = []
    for _ in range(100):
        model(**tokens(sizes.randint(1, 8), sizes.randint(8, 96))).loss.backward()
        model.zero_grad()
        measured.append(fxstruct.plan_of(model).measured_peak_bytes)
    assert 0 < len(searches) <= 6 and 4 * MIB < max(measured) <= 5 * MIB


def test_an_outside_loss_that_grows_is_reported_once_and_then_allowed_for():
    model, x = fxstruct.limit(Stack(), "12MiB", defer=False), rows()

    def train(count):
        y = model(x).hidden[:count]
        (y @ y.T).logsumexp(-1).mean().backward()
        model.zero_grad()
        return fxstruct.plan_of(model).measured_peak_bytes

    with pytest.warns(
        fxstruct.MemoryUseWarning, match=r"peaked at 1\d\.\d MiB, over the budget of 12"
    ) as caught:
        measured = [train(count) for count in (10, 10, 500, 500, 500)]
    assert len(caught) == 1 and measured[2] > 12 * MIB >= max(measured[3:])


def test_a_teacher_is_named_as_the_cause():
    model, teacher, x = fxstruct.limit(Stack(), "8MiB"), nn.Linear(32, 2048).requires_grad_(False), rows()
    with pytest.warns(fxstruct.MemoryUseWarning, match=r"Code outside the model.* added 16\.\d MiB"):
        (model(x).loss * teacher(x).mean()).backward()


def test_two_limited_models_do_not_count_each_other():
    models, x = [fxstruct.limit(Stack(), "12MiB") for _ in range(2)], rows()
    for _ in range(3):
        for loss in [model(x).loss for model in models]:
            loss.backward()
    assert all(10 * MIB < fxstruct.plan_of(model).measured_peak_bytes <= 12 * MIB for model in models)


def test_a_total_counts_weights_gradients_and_the_optimizer():
    model, x = Stack(6), rows()
    model.ballast = nn.Parameter(torch.zeros(MIB // 4))
    model.register_forward_hook(lambda model, _, out: out._replace(loss=out.loss + model.ballast.sum()))
    optimizer = torch.optim.AdamW(fxstruct.limit(model, total="16MiB").parameters())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    for update in range(3):
        for batch in range(2):
            train_on(x)(model)
            resident = weights * (1 + batch + 2 * bool(update))
            assert resident + fxstruct.plan_of(model).measured_peak_bytes <= 16 * MIB
        optimizer.step()
        optimizer.zero_grad()
    assert 14 * MIB < fxstruct.plan_of(model).total_bytes <= 16 * MIB
    with pytest.raises(fxstruct.BudgetError, match=r"weights \(1\.2 MiB\), gradients \(1\.2 MiB\)"):
        fxstruct.limit(model, total="2MiB")(x)


@pytest.mark.parametrize("backend", ["fxstruct", "aot_eager"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_limited_model_may_be_compiled(backend, in_place):
    model, plain = twins(Stack(4))
    fxstruct.limit(model, "6MiB" if backend == "fxstruct" else "64MiB", defer=False)
    options = {"backend": backend, "fullgraph": True}
    options |= {"options": {"compiler": "eager"}} if backend == "fxstruct" else {}
    run = (model.compile(**options) or model) if in_place else torch.compile(model, **options)
    for _ in range(3):
        model.zero_grad()
        train_on(rows())(run)
    plan = fxstruct.plan_of(run)
    assert plan.measured_peak_bytes == pytest.approx(peak(model, run, rows()), rel=0.01)
    assert 5 * MIB < plan.measured_peak_bytes <= plan.budget_bytes
    assert_same_training(model, run, plain, rows(512))


class Resumed(nn.Module):
    """Its first graph has no backward, and its second has wide results."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(32, 32).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

    def forward(self, x):
        x = self.frozen(x)
        torch._dynamo.graph_break()
        return Output(self.head(x).square().mean(), x)


def test_a_graph_may_be_tiled_and_compiled_in_the_midst_of_a_recording():
    model, plain = twins(Resumed())
    fxstruct.limit(model, "4MiB").compile(backend="fxstruct", options={"compiler": "eager"})
    for _ in range(3):
        assert_same_training(model, model, plain, torch.randn(2048, 32))
    assert fxstruct.plan_of(model).tiled


def test_a_limit_holds_inside_a_larger_compiled_function():
    model, x = fxstruct.limit(Stack(4), "6MiB"), rows()
    run = torch.compile(lambda x: model(x).loss * 2, backend=fxstruct.backend(compiler="eager"))
    for _ in range(3):
        assert peak_bytes(lambda: run(x).backward()) <= 6 * MIB
        model.zero_grad()
