"""A restart neither searches nor compiles, and never gets a plan that was made for something else."""

import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

import fxstruct
from fxstruct._compat import torch_caches
from fxstruct._compile import cache, lowering
from fxstruct._compile.inductor import compiler
from tests.helpers import Stack, assert_same_training, peak, rows, twins

BUDGET = 3 * 2**18


@pytest.fixture
def entries(tmp_path, monkeypatch):
    """fxstruct's own entries start empty. Torch's folder stays, so that kernels are built only once."""
    real = torch_caches.folder
    monkeypatch.setattr(torch_caches, "folder", lambda: real() and tmp_path)
    return tmp_path / "fxstruct"


@pytest.fixture
def work(entries, monkeypatch):
    """Counts searches, joint graphs and the halves that Inductor schedules."""
    counts = Counter()

    def count(module, function, name):
        original = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *args: (counts.update([name]), original(*args))[1])

    count(cache, "decide", "searches")
    count(lowering, "partition", "traces")
    count(compiler, "reuse_below_the_peak", "halves")
    return counts


def start(work, budget=BUDGET, compiler="inductor", prepare=lambda model: model, size=256):
    """What a new process does. Returns its plan, and the work that it took."""
    torch.compiler.reset()
    work.clear()
    (model, plain), x = twins(Stack(3)), rows(size)
    backend = fxstruct.backend(budget=budget, compiler=compiler)
    run = torch.compile(prepare(model), backend=backend)
    assert_same_training(model, run, plain, x)
    assert peak(model, run, x) <= budget
    return backend.plans[-1], set(work)


def test_a_restart_reuses_everything_and_survives_damage(work, entries):
    plan, done = start(work)
    assert done == {"searches", "traces", "halves"}
    again, done = start(work)
    assert not done and again.timeline == plan.timeline

    with torch._functorch.config.patch(enable_autograd_cache=False):  # as for a graph that it bypasses
        start(work)
        again, done = start(work)
    assert done == {"traces"} and again.timeline == plan.timeline

    paths = sorted(entries.iterdir())
    paths[0].write_bytes(paths[1].read_bytes())  # another key's entry
    for path in paths[1:]:
        path.write_bytes(path.read_bytes()[:-20])
    again, done = start(work)
    assert done == {"searches", "traces", "halves"} and again.timeline == plan.timeline
    assert not start(work)[1]


def test_a_new_budget_gets_new_code(work):
    roomy, _ = start(work, 4 * BUDGET)
    tight, done = start(work)
    assert "halves" in done and tight.peak_bytes < roomy.peak_bytes


def keys(prepare=lambda model: model, budget=BUDGET, size=256, device="cpu"):
    """The keys of the compiles that a first step asks for."""
    found, original = [], cache.module_key
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "module_key", lambda *args: found.append(original(*args)) or sys.exit())
        torch.compiler.reset()
        with pytest.raises(SystemExit):
            torch.compile(prepare(Stack(2).to(device)), backend=fxstruct.backend(budget=budget))(
                rows(size, device)
            )
    return found


def test_each_change_misses(monkeypatch):
    found = [keys()]
    assert keys() == found[0] != [None]
    found += [keys(budget=2 * BUDGET), keys(size=128), keys(device="meta"), keys(fxstruct.mark)]
    found.append(keys(lambda model: fxstruct.mark(model, "layers.0")))
    found += [
        keys(lambda model, kept=kept: fxstruct.mark(model, keep=kept)) for kept in ("matmul", "attention")
    ]
    for owner, name, value in (
        (torch, "__version__", type(torch.__version__)(f"{torch.__version__}.1")),
        (cache, "source_digest", lambda: "another release"),
        (torch, "get_num_threads", lambda: 77),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            found.append(keys())
    with torch.autocast("cpu"):
        found.append(keys())
    assert len({key for (key,) in found} - {None}) == len(found)


def test_a_policy_in_the_users_code_has_no_key():
    assert keys(lambda model: fxstruct.mark(model, keep=lambda op: "mm" in op.__name__)) == [None]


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
    assert torch_caches.folder() == Path(cache_dir())
    with config.patch(switch):
        assert torch_caches.folder() is None


def test_the_eager_compiler_searches_once_and_needs_no_folder(work, entries):
    assert "searches" in start(work, 2**20, "eager")[1]
    assert start(work, 2**20, "eager")[1] == {"traces"}
    shutil.rmtree(entries)
    entries.touch()  # nothing can be written below a file
    assert "searches" in start(work, 2**20, "eager")[1]
