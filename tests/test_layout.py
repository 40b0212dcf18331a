"""The floors of the package, and the one home of torch's private names."""

import ast
import graphlib
import importlib
import re

import pytest

import fxstruct
from fxstruct._compat import lookup, torch_inductor
from tests.helpers import Stack, rows
from tests.test_docs import ROOT

# Lowest first. Whatever is not named is an entry point, on the top floor.
FLOORS = (
    {"_errors", "_budget", "_compat", "_structure", "_regions", "_planner", "_config", "_sizes"},
    {"_ir", "_tiling", "_report", "_runtime"},
    {"_tape", "_call", "_deferred", "passes", "_trace", "_eager"},
)
SOURCES = {
    ".".join(("fxstruct", *path.relative_to(base).with_suffix("").parts)).removesuffix(".__init__"): path
    for base, folder in ((ROOT / "fxstruct", "fxstruct"), (ROOT, "passes"))
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(name):
    found = set()
    for node in ast.walk(ast.parse(SOURCES[name].read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(path if path in SOURCES else node.module for path in paths)
    return found


def floor_of(name):
    part = f"{name}.".split(".")[1]
    return next((index for index, floor in enumerate(FLOORS) if part in floor), len(FLOORS))


def test_nothing_imports_from_a_higher_floor():
    upward = [
        (name, target)
        for name in SOURCES
        for target in imports_of(name) & SOURCES.keys()
        if floor_of(target) > floor_of(name)
    ]
    assert upward == []


def test_there_are_no_import_cycles():
    imports = {name: imports_of(name) & SOURCES.keys() for name in SOURCES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_the_solver_is_free_of_torch():
    imported = {target for name in SOURCES if "._planner" in name for target in imports_of(name)}
    foreign = [
        name for name in imported if name.startswith(("torch", "fxstruct")) and "._planner" not in name
    ]
    assert imported and foreign == []


def test_private_torch_names_live_in_one_folder():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_|check\b)")
    assert {path.parent.name for path in SOURCES.values() if private.search(path.read_text())} == {"_compat"}


def test_every_private_name_exists_and_is_used():
    text = "".join(path.read_text() for path in SOURCES.values())
    for owner, paths in lookup.PATHS.items():
        for name in paths:
            assert getattr(importlib.import_module(owner), name) is not None
            assert re.search(rf"({owner.rpartition('.')[2]}|_this)\.{name}\b", text), name


def test_a_missing_private_name_fails_only_the_feature_that_needs_it(monkeypatch):
    monkeypatch.setitem(lookup.PATHS[torch_inductor.__name__], "compile_fx", "torch._inductor:gone")
    monkeypatch.setitem(vars(torch_inductor), "compile_fx", None)
    monkeypatch.delitem(vars(torch_inductor), "compile_fx")
    model = fxstruct.mark(Stack(1))
    model(rows(2)).loss.backward()
    model.compile(backend="fxstruct")
    with pytest.raises(fxstruct.Error, match=r"needs torch\._inductor\.gone .* tested releases"):
        model(rows(2))
