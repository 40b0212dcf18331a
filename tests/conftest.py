import contextlib
import gc
import importlib
import os

import pytest
import torch
import torch._inductor.config

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

IS_SIMULATED = torch.cuda.is_available() and torch.cuda.get_device_name().startswith("NULL")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

# Each takes from a quarter of a minute to two. `make test-long` runs them.
SLOWEST = (
    "test_a_skip_connection_does_not_hold_the_gradient_of_its_concatenation",
    "test_stock_gpt2_fits_across_its_graph_break_as_the_batch_grows",
    "test_matches_the_plain_model[inductor-dynamic_batch_size]",
    "test_the_formula_holds_far_from_the_example[inductor]",
    "test_regions_save_memory_under_stock_compile[inductor-Layer]",
    "test_one_budget_covers_graph_breaks[inductor]",
    "test_pretrained_lora_under_trainer",
    "test_compiled_lora_under_trainer",
    "test_the_example_runs_under_torchrun",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name in SLOWEST:
            item.add_marker("long")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: too slow for every run; ask for it with -m long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and "long" not in item.config.option.markexpr:
        pytest.skip("run it with -m long")
    if any(map(item.get_closest_marker, ("cuda", "cuda_memory"))) and not torch.cuda.is_available():
        pytest.skip("needs a GPU or the null runtime: make test-cuda")
    if item.get_closest_marker("cuda") and item.get_closest_marker("real_gpu") and IS_SIMULATED:
        pytest.skip("the null runtime has no values for these kernels: make gpu")


@pytest.fixture(autouse=True)
def null_runtime(request):
    """On the null runtime no Triton kernel is built, and the tests of values get them from the CPU."""
    with contextlib.ExitStack() as modes:
        if IS_SIMULATED:
            modes.enter_context(importlib.import_module("null_clock").unbuilt())
            if request.node.get_closest_marker("cuda"):
                modes.enter_context(importlib.import_module("null_values").running())
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def eager_random_numbers():
    """Inductor has a generator of its own, so by default it draws other numbers than the plain model."""
    with torch._inductor.config.patch(fallback_random=True):
        yield


@pytest.fixture(autouse=True)
def no_garbage_where_budgets_must_hold(request):
    """An earlier test's tensors, if collected during a profiling step, would pass for room in the budget."""
    filters = (mark.args[0] for mark in request.node.iter_markers("filterwarnings"))
    if "error::fxstruct.MemoryUseWarning" in filters:
        gc.collect()
