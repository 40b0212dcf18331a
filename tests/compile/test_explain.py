import functools
import sys

import pytest
import sympy
import torch
from torch._inductor.codecache import PyCodeCache
from torch.export import Dim

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._planner.report import progress
from fxstruct._planner.report.resident import resident_of
from tests.compile.test_budget import Broken
from tests.helpers import Stack, is_region, llama, peak, rows, step, tokens

BATCH = sympy.Symbol("batch")


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_formula_holds_far_from_the_example(compiler):
    model, shapes = Stack(3), {"x": {0: Dim("batch")}}
    plan = fxstruct.explain(model, (rows(512),), regions="auto", dynamic_shapes=shapes, compiler=compiler)
    assert not any(map(is_region, model.modules()))
    run = torch.compile(fxstruct.mark(model), backend=fxstruct.backend(compiler=compiler), dynamic=False)
    x = rows(3072)
    step(run, x)
    measured = peak(model, run, x)
    assert plan.peak_formula.free_symbols == {BATCH}
    assert float(plan.peak_formula.subs(BATCH, 3072)) == pytest.approx(measured, rel=0.05)
    largest = plan.largest("batch", within=measured)
    assert plan.peak_formula.subs(BATCH, largest) <= measured < plan.peak_formula.subs(BATCH, largest + 1)
    with pytest.raises(fxstruct.Error, match="Did you mean 'batch'"):
        plan.largest("batchsize", within="1GiB")


def test_the_formula_spans_graph_breaks():
    model = Broken(4)
    plan = fxstruct.explain(model, (rows(512),), dynamic_shapes=({0: Dim("batch")},), compiler="eager")
    run = torch.compile(model, backend=fxstruct.backend(compiler="eager"))
    x = rows()
    step(run, x)
    assert float(plan.peak_formula.subs(BATCH, 2048)) == pytest.approx(peak(model, run, x), rel=0.05)


def test_a_meta_model_is_planned_without_memory(tmp_path):
    with torch.device("meta"):
        model = llama(vocab=128_000, hidden_size=1024, num_attention_heads=8, use_cache=False)
    batch = tokens(4, 2048)
    plans = []
    assert (
        peak_bytes(lambda: plans.append(fxstruct.explain(model, (), batch, budget="min", compiler="eager")))
        < 2**20
    )
    (plan,) = plans
    assert plan.baseline_peak_bytes > plan.peak_bytes > 4 * 2048 * 128_000 * 4  # the logits that it returns
    for expected in (
        "Peak memory",
        "Extra time",
        "model.layers.*",
        "modeling_llama.py:",
        "Tiled",
    ):
        assert expected in str(plan)
    plan.plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_explaining_builds_no_kernel(monkeypatch):
    built = []
    monkeypatch.setattr(PyCodeCache, "load_by_key_path", lambda *args, **kwargs: built.append(args))
    plan = fxstruct.explain(Stack(2), (rows(),), budget="min")
    assert plan.peak_bytes < plan.baseline_peak_bytes
    assert not built


def test_budgets_are_met_or_refused():
    plan = fxstruct.explain(Stack(), (rows(),), budget="6MiB", compiler="eager")
    assert plan.peak_bytes <= plan.budget_bytes == 6 * 2**20 < plan.baseline_peak_bytes
    assert plan.planning_seconds > 0
    assert fxstruct.explain(Broken(4), (rows(),), budget=0.5, compiler="eager").peak_bytes < 11 * 2**20
    with pytest.raises(fxstruct.BudgetError):
        fxstruct.explain(Stack(), (rows(),), budget="1MiB", compiler="eager")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"args": rows(4)}, "as a tuple"),
        ({"args": (rows(4),), "budget": 0.5, "total": "1GiB"}, "not both"),
        ({"args": (rows(4),), "optimizer": "adam"}, "torch.optim.AdamW"),
        ({"args": (rows(4),), "dynamic_shapes": {"y": {0: Dim("n")}}}, "'y', which is not an input"),
        ({"args": (rows(1),), "dynamic_shapes": {"x": {0: Dim("n")}}}, "at least 2"),
    ],
)
def test_bad_examples_are_explained(arguments, message):
    with pytest.raises(fxstruct.Error, match=message):
        fxstruct.explain(Stack(1), **arguments)


OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "fused adam": functools.partial(torch.optim.AdamW, fused=True, amsgrad=True),
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "factored": torch.optim.Adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizers_state_is_found_without_allocating_it(name):
    model, device = Stack(2), torch.device("cpu")
    model.layers[0].requires_grad_(False)
    optimizer = OPTIMIZERS[name](model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    found = [resident_of(model, given, device) for given in (optimizer, OPTIMIZERS[name])]
    assert not optimizer.state and all(parameter.grad is None for parameter in model.parameters())
    step(model, rows(4))
    optimizer.step()
    state = sum(t.nbytes for own in optimizer.state.values() for t in own.values() if t.dim())
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert found[0] == found[1] and found[0][:3] == (weights, weights // 2, state)
    assert found[0].update == pytest.approx(peak_bytes(optimizer.step), rel=0.3, abs=1024)


def test_a_total_counts_everything(tmp_path):
    with torch.device("meta"):
        model = Stack(3)
    options = {"optimizer": torch.optim.AdamW, "dynamic_shapes": ({0: Dim("batch")},), "compiler": "eager"}
    options["tile"] = False  # every operator here is row-wise, so one loop could run the whole model
    plan = fxstruct.explain(model, (rows(512),), total="8MiB", **options)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert plan.total_bytes == plan.peak_bytes + 4 * weights + rows(512).nbytes <= 8 * 2**20
    assert all(row in str(plan) for row in ("weights", "gradients", "optimizer state", "activations"))
    plan.plot(tmp_path / "plan.png")

    largest = plan.largest("batch", total="8MiB")
    assert largest > plan.largest("batch", within=plan.budget_bytes)  # it is planned again as it grows
    options["dynamic_shapes"] = None
    assert fxstruct.explain(model, (rows(int(0.99 * largest)),), total="8MiB", **options)
    with pytest.raises(fxstruct.BudgetError):
        fxstruct.explain(model, (rows(int(1.1 * largest)),), total="8MiB", **options)
    with pytest.raises(fxstruct.BudgetError, match=r"weights \(\d.*optimizer state \(\d"):
        plan.largest("batch", total=3 * weights)
    with pytest.raises(fxstruct.OptionError, match="either"):
        plan.largest("batch")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_slow_work_shows_progress(on_terminal, monkeypatch, capsys, caplog):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    with caplog.at_level("INFO", "fxstruct"):
        fxstruct.explain(Stack(1), (rows(4),), compiler="eager")
    assert ["running the model" in text for text in (capsys.readouterr().err, caplog.text)] == [
        on_terminal,
        not on_terminal,
    ]


def test_a_small_integer_that_stays_real_is_written_once():
    class Counting(torch.nn.Linear):
        def forward(self, x):
            assert int(torch.zeros((), dtype=torch.long).add_(3)) == 3
            return super().forward(x).sum()

    assert fxstruct.explain(Counting(8, 8), (torch.randn(4, 8),)).peak_bytes
