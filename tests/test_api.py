"""What has been released, and the shape of the package."""

import ast
import graphlib
import importlib
import inspect
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import fxstruct
from fxstruct import _torch
from tests.helpers import Stack, rows
from tests.test_docs import ROOT, examples

TRACED = "model, args=(), kwargs=None, *, regions=None, budget=None, dynamic_shapes=None"
SIGNATURES = {
    "region": "target=None, /, *, name=None, keep=None",
    "mark": "model, regions='auto', *, keep=None",
    "unmark": "model",
    "keep": "tensor",
    "verify": "model, args=(), kwargs=None",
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
    "_compile.backend.Backend",
    "_transform._retransform", "_structure.Spec", "_structure.Node", "_structure.Kind",
    "passes._outline._as_region", "passes._outline.call_layer", "passes._restore.rebuild",
)  # fmt: skip
SOURCES = {
    ".".join(("fxstruct", *path.relative_to(base).with_suffix("").parts)): path
    for base, folder in ((ROOT / "fxstruct", "fxstruct"), (ROOT, "passes"))
    for path in (ROOT / folder).rglob("*.py")
    if path.name != "__init__.py"
}


def test_the_public_names():
    others = {"checkpoint", "Function", "MemoryUseWarning"}
    assert set(fxstruct.__all__) == {name.partition(".")[0] for name in SIGNATURES} | ERRORS | others
    assert all(issubclass(getattr(fxstruct, name), fxstruct.Error) for name in ERRORS)
    assert all(name in (ROOT / "docs" / "api.md").read_text() for name in fxstruct.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures(name):
    function = fxstruct
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "unknown"]
    assert str(inspect.Signature(bare)) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("path", NAMED_IN_PICKLES)
def test_what_pickles_name_is_still_there(path):
    module, _, name = path.rpartition(".")
    assert hasattr(importlib.import_module(f"fxstruct.{module}"), name)


def test_private_torch_names_live_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|check\b)")
    assert [name for name, path in SOURCES.items() if private.search(path.read_text())] == ["fxstruct._torch"]


def test_every_private_name_exists_and_is_used():
    text = "".join(path.read_text() for path in SOURCES.values())
    for name in _torch._HOMES:
        assert getattr(_torch, name) is not None
        assert re.search(rf"(_torch|_this)\.{name}\b", text), name


def test_a_missing_private_name_fails_only_the_feature_that_needs_it(monkeypatch):
    monkeypatch.setitem(_torch._HOMES, "compile_fx", ('compiler="inductor"', "torch._inductor:gone"))
    monkeypatch.setitem(vars(_torch), "compile_fx", None)
    monkeypatch.delitem(vars(_torch), "compile_fx")
    model = fxstruct.mark(Stack(1))
    model(rows(2)).loss.backward()
    model.compile(backend="fxstruct")
    with pytest.raises(fxstruct.Error, match=r"needs torch\._inductor\.gone .* tested releases"):
        model(rows(2))


def test_there_are_no_import_cycles():
    imports = {
        name: {
            target
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for target in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if target in SOURCES
        }
        for name, path in SOURCES.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_a_wheel_runs_the_first_example_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "build", "-wn", "-o", tmp_path, source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"fxstruct"}
    assert (site / "fxstruct" / "py.typed").exists()
    script = examples(ROOT / "README.md")[0] + "print(fxstruct.passes.__file__)"
    finished = subprocess.run([sys.executable, "-c", script], cwd=site, capture_output=True, text=True)
    assert finished.stdout.startswith(str(site)), finished.stderr
