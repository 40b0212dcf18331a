"""What has been released, and the shape of the package."""

import importlib
import inspect
import shutil
import subprocess
import sys
import zipfile

import pytest

import fxstruct
from tests.test_docs import ROOT, examples

TRACED = "model, args=(), kwargs=None, *, regions=None, budget=None, dynamic_shapes=None"
SIGNATURES = {
    "region": "target=None, /, *, name=None, keep=None, offload=False",
    "mark": "model, regions='auto', *, keep=None, offload=False",
    "unmark": "model",
    "limit": "model, budget=None, *, total=None, regions='auto', offload=False, defer=True",
    "plan_of": "model",
    "keep": "tensor",
    "verify": "model, args=(), kwargs=None, *, budget=None",
    "backend": "*, budget=None, compiler='inductor'",
    "transform": TRACED,
    "explain": TRACED + ", compiler='inductor'",
    "gather": "outputs, device, dim=0",
    "scatter": "inputs, devices, dim=0",
    "DataParallel": "module, device_ids=None, output_device=None, dim=0",
    "register": "cls, flatten, unflatten",
    "Plan.largest": "self, dim, *, within",
    "Plan.plot": "self, path",
    "passes.mark_regions": "graph, regions='auto', *, keep=None, model=None",
    "passes.outline_regions": "graph",
    "passes.restore_outputs": "graph, like",
}
ERRORS = {"Error", "BudgetError", "OptionError", "ReplayError", "StructureError", "TraceError"}
NAMED_IN_PICKLES = (
    "_marking._new_marked", "_marking._MarkedForward", "_region.Region", "_keep.KeptOps",
    "_compile.backend.Backend", "_step.installed._new_limited", "_step.installed._call_unbound",
    "_step.limiter.Limiter", "_step.allowance.Allowance",
    "_marking._marked_members", "_eager.installed._limited_members", "_eager.installed._part_members",
    "_structure.class_swap.new_swapped",
    "_tiling.loop.Port", "_tiling.program.Step", "_tiling.program._step_by_name",
    "_transform._retransform", "_structure.Spec", "_structure.Node", "_structure.Kind",
    "passes._outline._as_region", "passes._outline.call_layer", "passes._restore.rebuild",
)  # fmt: skip


def test_the_public_names():
    others = {"checkpoint", "Function", "MemoryUseWarning"}
    released = {name.partition(".")[0] for name in SIGNATURES} | ERRORS | others
    assert set(fxstruct.__all__) == released
    assert all(issubclass(getattr(fxstruct, name), fxstruct.Error) for name in ERRORS)
    assert all(name in (ROOT / "docs" / "api.md").read_text() for name in fxstruct.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_released_signatures(name):
    """A later release may only add keyword options with defaults, or give one a default."""
    function = fxstruct
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    kept = [p for p in parameters if p.name in released]
    assert [(p.name, p.kind) for p in kept] == [(p.name, p.kind) for p in released.values()]
    assert all(released[p.name].default in (p.empty, p.default) for p in kept)
    added = [p for p in parameters if p.name not in (*released, "unknown")]
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in added)


@pytest.mark.parametrize("path", NAMED_IN_PICKLES)
def test_what_pickles_name_is_still_there(path):
    module, _, name = path.rpartition(".")
    assert hasattr(importlib.import_module(f"fxstruct.{module}"), name)


def test_a_wheel_runs_the_first_example_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    # This builds an sdist, and the wheel from that.
    subprocess.run(
        [sys.executable, "-m", "build", "-n", "-o", tmp_path, source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"fxstruct"}
    assert (site / "fxstruct" / "py.typed").exists()
    expected = [*(ROOT / "fxstruct").rglob("*.py"), *(ROOT / "passes").rglob("*.py")]
    assert len([*site.rglob("*.py")]) == len(expected), "pyproject.toml must list every folder"
    assert not any(path.is_symlink() for path in (ROOT / "fxstruct").rglob("*")), "Git on Windows makes none"
    script = examples(ROOT / "README.md")[0] + "print(fxstruct.passes.__file__)"
    finished = subprocess.run([sys.executable, "-c", script], cwd=site, capture_output=True, text=True)
    assert finished.stdout.strip().rpartition("\n")[2].startswith(str(site)), finished.stderr
