"""Measuring a step leaves the user's profiler, and the process, as they were."""

import copy
import os
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._compat import torch_profiler
from fxstruct._context import context
from fxstruct._planner.model.memory_trace import Trace
from fxstruct._runtime.monitor import MAX_WAITING_REPORTS
from tests.helpers import Stack, peak, rows, step

MIB = 2**20
RUN_BACKWARD = torch.autograd._engine_run_backward


@pytest.fixture(autouse=True)
def no_earlier_step():
    """The graph of another test's forward may still be alive, and is then still watched."""
    for earlier in list(context.monitors.open if context.monitors else ()):
        earlier.close()


def is_left_alone():
    return not (
        torch.autograd._profiler_enabled()
        or _get_current_dispatch_mode_stack()
        or torch.autograd._engine_run_backward is not RUN_BACKWARD
    )


def test_a_trace_gives_levels_peaks_and_scratch():
    trace = Trace([(1, 10), (2, -4), (3, 30), (4, 8), (5, -30), (9, 100), (10, -100)], without=[(8, 11)])
    assert (trace.peak, trace.moment_of_peak, trace.level(2.5), trace.highest(1, 3)) == (44, 4, 6, 36)
    assert (trace.scratch(1.5, 5), trace.scratch(1.5, 2)) == (30, 0)


def test_nothing_stays_on_after_a_step_however_it_ends():
    model = fxstruct.limit(Stack(2), "8MiB")
    output = step(model, rows(8))
    assert is_left_alone()
    output = model(rows(8))
    assert not is_left_alone()
    del output  # no backward
    assert is_left_alone()
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.ones(3))
    assert is_left_alone()
    peak_bytes(lambda: step(model, rows(16)))
    assert is_left_alone()


@pytest.mark.parametrize("next_call", ["backward", "limited call"])
def test_a_graph_that_is_kept_and_not_used_is_given_up(next_call):
    plain, x = Stack(2), rows(8)
    model = fxstruct.limit(copy.deepcopy(plain), "8MiB")
    kept = model(x).loss
    step(plain, x)
    assert not is_left_alone()
    for _ in range(MAX_WAITING_REPORTS // 2):  # each allocates and releases
        x + x
    if next_call == "backward":
        step(plain, x)
    else:
        with torch.no_grad():
            model(x)
    assert is_left_alone()
    expected = torch.autograd.grad(plain(x).loss, [*plain.parameters()])
    with pytest.warns(fxstruct.MemoryUseWarning, match="cannot be measured, because so much else ran"):
        torch.testing.assert_close(torch.autograd.grad(kept, [*model.parameters()]), expected)


def test_planned_steps_start_no_threads(monkeypatch):
    model, x = fxstruct.limit(Stack(2), "8MiB"), rows(8)
    for number in range(8):
        if number == 4:
            monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread} started"))
        step(model, x)
        model.zero_grad()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_is_not_profiled():
    model = fxstruct.limit(Stack(2), "8MiB")
    loss = model(rows(8)).loss
    if not (child := os.fork()):
        os._exit(not is_left_alone())
    assert os.waitpid(child, 0)[1] == 0
    loss.backward()
    assert fxstruct.plan_of(model).measured_peak_bytes > 0


def on_another_thread(loss):
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("tokens", "end", "message"),
    [
        (4096, lambda loss, model: loss.backward(), "over the budget"),  # the loss takes 64 tiles
        (256, lambda loss, model: loss.backward(create_graph=True), "over the budget"),
        (
            256,
            lambda loss, model: torch.autograd.grad(loss, model.bias, create_graph=True),
            "over the budget",
        ),
        (256, lambda loss, model: on_another_thread(loss), "cannot be measured"),
    ],
)
def test_however_a_step_ends_an_overrun_is_reported_once_at_the_users_line(tokens, end, message):
    model = fxstruct.limit(torch.nn.Linear(16, 2048), "64KiB")
    x, labels = torch.randn(tokens, 16), torch.randint(2048, (tokens,))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            end(F.cross_entropy(model(x), labels), model)
            model.zero_grad()
    (warning,) = (w for w in caught if w.category is fxstruct.MemoryUseWarning)
    assert message in str(warning.message) and warning.filename == __file__


def test_reports_are_stamped_by_the_clock_that_times_operators():
    assert torch_profiler.gets_reports.__wrapped__(torch.device("cpu"))


def test_reports_by_another_clock_are_not_taken_for_a_measurement(monkeypatch):
    other = time.time_ns if sys.platform in ("win32", "darwin") else time.perf_counter_ns
    monkeypatch.setattr(torch_profiler, "_nanoseconds", other)
    monkeypatch.setattr(torch_profiler, "gets_reports", torch_profiler.gets_reports.__wrapped__)
    model, x = fxstruct.limit(Stack(8), "16MiB"), rows()
    with pytest.warns(fxstruct.MemoryUseWarning, match="cannot be measured") as caught:
        for _ in range(3):
            step(model, x)
            model.zero_grad()
    assert len(caught) == 1 and fxstruct.plan_of(model).measured_peak_bytes is None
    unplanned = fxstruct.limit(Stack(8), "16MiB")
    assert peak(unplanned, unplanned, x) < peak(model, model, x) <= 16 * MIB


def test_the_user_may_start_a_profiler_in_the_middle_of_a_step():
    model = fxstruct.limit(Stack(2), "8MiB")
    loss = model(rows(8)).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    assert any(event.name == "aten::mm" for event in profile.events())
    assert fxstruct.plan_of(model).measured_peak_bytes is None and is_left_alone()


def test_a_model_that_is_always_profiled_is_still_planned():
    model, x = fxstruct.limit(Stack(8), "16MiB"), rows()
    first, second = (peak(model, model, x) for _ in range(2))
    assert 1.3 * first < second <= 16 * MIB


def test_a_large_last_gradient_does_not_raise_a_profiled_models_peak():
    class Tied(Stack):
        def __init__(self):
            super().__init__(8)
            self.table = torch.nn.Embedding(16384, 32)

        def forward(self, ids):
            output = super().forward(self.table(ids))
            return output._replace(loss=output.loss + self.table(ids).mean())

    model, ids = fxstruct.limit(Tied(), 8 * 2**20), torch.randint(16384, (1024,))
    assert max(peak(model, model, ids) for _ in range(3)) <= 8 * 2**20


def test_freeing_an_older_tensor_prints_nothing(capfd):
    model, older = fxstruct.limit(Stack(1), "8MiB"), [torch.ones(4) for _ in range(1001)]
    loss = model(rows(8)).loss
    older.clear()
    loss.backward()
    assert capfd.readouterr().err == ""


def test_the_backend_measures_with_no_budget_too():
    model, x = Stack(2), rows()
    model.compile(backend=(backend := fxstruct.backend(compiler="eager")))
    for _ in range(2):
        model.zero_grad()
        model(x).loss.backward()
    measured = fxstruct.plan_of(model).measured_peak_bytes
    assert measured == backend.plans[0].measured_peak_bytes == pytest.approx(peak(model, model, x), rel=0.01)


def test_the_backend_counts_eager_layers_before_its_first_graph():
    model, x = Stack(4), rows()
    model.layers[-1].compile(backend=fxstruct.backend(budget="6MiB", compiler="eager"))
    with pytest.warns(fxstruct.MemoryUseWarning, match="over the budget of 6.0 MiB"):
        for _ in range(3):
            model.zero_grad()
            model(x).loss.backward()
    assert fxstruct.plan_of(model).measured_peak_bytes == pytest.approx(peak(model, model, x), rel=0.05)


def test_the_backend_by_name_finds_a_wrapped_model():
    run = torch.compile(Stack(1), backend="fxstruct", options={"compiler": "eager"})
    step(run, rows(8))
    assert fxstruct.plan_of(run).measured_peak_bytes > 0


@pytest.mark.parametrize("is_reached", [True, False])
def test_running_out_of_memory_in_backward_lowers_the_next_plan(is_reached):
    def run_out(gradient):
        raise torch.OutOfMemoryError

    model, x = fxstruct.limit(Stack(8), "16MiB"), rows().requires_grad_()
    for _ in range(2):
        step(model, x)
        model.zero_grad()
    before, loss = fxstruct.plan_of(model).peak_bytes, 2 * model(x).loss
    noted = pytest.raises(torch.OutOfMemoryError, match=r"budget of 16\.0 MiB\. Run the step again")
    with (x if is_reached else loss).register_hook(run_out), noted:
        loss.backward()
    assert is_left_alone()
    model.zero_grad()
    step(model, x)
    assert fxstruct.plan_of(model).peak_bytes <= 0.85 * 16 * MIB < before
