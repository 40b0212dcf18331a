"""The layers of the package, and the one home of torch's private names."""

import ast
import graphlib
import importlib
import re
from collections import Counter

import pytest

import fxstruct
from fxstruct._compat import lookup, torch_inductor
from tests.helpers import Stack, rows
from tests.test_docs import ROOT

# Lowest first. A folder or module imports only from earlier layers, and every one must be listed.
LAYERS = (
    "_config _context _walking",
    "_errors _sizes",
    "_budget _compat",
    "_structure _regions",
    "_tape",
    "_tiling",
    "_planner passes",
    "_trace",
    "_runtime",
    "_compile",
    "_api",
    "_released",
    "__init__",
)
LAYER_OF = {folder: number for number, layer in enumerate(LAYERS) for folder in layer.split()}
SOURCES = {
    ".".join(("fxstruct", *path.relative_to(base).with_suffix("").parts)).removesuffix(".__init__"): path
    for base, folder in ((ROOT / "fxstruct", "fxstruct"), (ROOT, "passes"))
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(name):
    """Those that run. The context names the types of its fields under TYPE_CHECKING."""
    found, body = set(), ast.parse(SOURCES[name].read_text()).body
    running = (node for node in body if not ast.unparse(node).startswith("if TYPE_CHECKING"))
    for node in (inner for outer in running for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            paths = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(path if path in SOURCES else node.module for path in paths)
    return found


def folder_of(name):
    return f"{name}.__init__".split(".")[1]


def test_each_folder_imports_only_from_lower_layers():
    pairs = {
        (folder_of(name), folder_of(target))
        for name in SOURCES
        for target in imports_of(name) & SOURCES.keys()
    }
    assert {folder_of(name) for name in SOURCES} == LAYER_OF.keys()
    assert [(own, other) for own, other in pairs if own != other and LAYER_OF[other] >= LAYER_OF[own]] == []


def test_nothing_goes_around_the_layers():
    """By an import at run time, or by an untyped attribute for a higher layer to fill."""
    back_door = re.compile(r"import_module|__import__|self\.\w+: object = None")
    found = {name for name, path in SOURCES.items() if back_door.search(path.read_text())}
    assert found <= {"fxstruct._released", "fxstruct._compat.lookup"}  # old pickles' names, and torch's


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in SOURCES.values())
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_there_are_no_import_cycles():
    imports = {name: imports_of(name) & SOURCES.keys() for name in SOURCES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_the_planners_search_is_free_of_torch():
    names = {name for name, path in SOURCES.items() if path.parent.name == "_planner"} | {"fxstruct._config"}
    imported = {target for name in names for target in imports_of(name)}
    assert imported & SOURCES.keys() <= names and not any(name.startswith("torch") for name in imported)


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
