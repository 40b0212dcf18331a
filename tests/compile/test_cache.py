"""A restart neither searches nor compiles, and never gets a plan that was made for something else."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

import fxstruct
from fxstruct._compat import torch_inductor
from fxstruct._planner import search
from fxstruct._runtime import cache
from tests.helpers import Stack, assert_same_training, peak, rows, twins

BUDGET = 2**20


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """fxstruct's own entries start empty. Torch's folder stays, so that kernels are built only once."""
    real = torch_inductor.cache_folder
    monkeypatch.setattr(torch_inductor, "cache_folder", lambda: real() and tmp_path)
    return tmp_path / "fxstruct"


@pytest.fixture
def work(entries, monkeypatch):
    counts, real = Counter(), search.plan
    monkeypatch.setattr(search, "plan", lambda *args: counts.update(["searches"]) or real(*args))
    return counts


def start(work, budget=BUDGET, compiler="eager"):
    """What a new process does. Returns its plan, and the work that it took."""
    torch.compiler.reset()
    work.clear()
    misses = counters["aot_autograd"]["autograd_cache_miss"]
    (model, plain), x = twins(Stack(4)), rows(256)
    backend = fxstruct.backend(budget=budget, compiler=compiler, tile=False)
    run = torch.compile(model, backend=backend)
    assert_same_training(model, run, plain, x)
    assert peak(model, run, x) <= budget
    work["compiles"] = counters["aot_autograd"]["autograd_cache_miss"] - misses
    return backend.plans[-1], set(+work)


def test_a_restart_reuses_everything_and_a_new_budget_only_searches(work):
    start(work, compiler="inductor")
    plan, _ = start(work, compiler="inductor")  # the first may have measured the compiler's own tensors
    again, done = start(work, compiler="inductor")
    assert not done and again.timeline == plan.timeline
    tight, done = start(work, BUDGET * 7 // 8, "inductor")
    assert done == {"searches"} and tight.peak_bytes < plan.peak_bytes


def test_damaged_entries_are_ignored(work, entries):
    plan, _ = start(work)
    (path,) = entries.iterdir()
    start(work, BUDGET * 7 // 8)
    (other,) = set(entries.iterdir()) - {path}
    for damaged in (other.read_bytes(), path.read_bytes()[:-20]):
        path.write_bytes(damaged)
        again, done = start(work)
        assert done == {"searches"} and again.timeline == plan.timeline
    assert not start(work)[1]


def test_another_release_searches_again(work, monkeypatch):
    start(work)
    monkeypatch.setattr(cache, "source_digest", lambda: "another release")
    assert start(work)[1] == {"searches"}


@pytest.mark.parametrize("folder", ["_PACKAGE", "_PASSES"])
def test_the_version_is_that_of_the_source(folder, tmp_path, monkeypatch):
    released, source = cache.source_digest(), getattr(cache, folder)
    monkeypatch.setattr(cache, folder, copy := shutil.copytree(source, tmp_path / source.name))
    assert cache.source_digest.__wrapped__() == released
    with (copy / "__init__.py").open("a") as file:
        file.write("\n")
    assert cache.source_digest.__wrapped__() != released


@pytest.mark.parametrize("switch", [{"force_disable_caches": True}, {"fx_graph_cache": False}])
def test_torchs_switches_are_respected(switch):
    assert torch_inductor.cache_folder() == Path(cache_dir())
    with config.patch(switch):
        assert torch_inductor.cache_folder() is None


def test_no_folder_is_needed(work, entries):
    entries.touch()  # nothing can be written below a file
    assert start(work)[1] == start(work)[1] == {"searches"}
