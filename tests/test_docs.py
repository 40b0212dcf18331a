"""Each page's Python examples run, in order, in one namespace."""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._budget import parse_bytes
from fxstruct._runtime.step import Step

NAMES_BYTES = re.compile(r'(limit\(.*|budget"?[=:] ?|total"?[=:] ?)"[\d.]+ ?[KMG]iB"')
TRAINS = re.compile(r"backward\(|\.train\(\)$|\.fit\(", re.MULTILINE)
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_within_the_budgets_that_they_name(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps, check = [], Step.check
    monkeypatch.setattr(
        Step, "check", lambda step, seen: (steps.append((seen.peak, step.budget_bytes)), check(step, seen))
    )
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        steps.clear()
        exec(compile(example, str(page), "exec"), namespace)
        assert all(peak <= budget for peak, budget in steps if budget)
        if NAMES_BYTES.search(example) and TRAINS.search(example):
            assert any(budget for _, budget in steps), f"No step was held to a budget in:\n{example}"
    assert "torch" in namespace
    namespace.clear()  # Dynamo holds on to it


def test_the_first_example_fits_by_an_independent_meter():
    set_up, _, step = examples(ROOT / "README.md")[0].partition("fxstruct.limit")
    exec(set_up, namespace := {})
    budget = parse_bytes(re.search(r'"(\w+)"', step)[1])
    assert peak_bytes(lambda: exec(f"fxstruct.limit{step}", namespace)) <= budget
    model, x = fxstruct.unmark(namespace["model"]), namespace["x"]
    assert peak_bytes(lambda: model(x).square().mean().backward()) > 1.5 * budget


def test_stock_checkpointing_loses_the_subclass_of_the_readme():
    example = examples(ROOT / "README.md")[-1]
    stock = functools.partial(functools.partial, checkpoint, use_reentrant=False)
    namespace = {"torch": torch, "mlp": torch.nn.Linear(4, 4), "x": torch.randn(2, 4), "stock": stock}
    with pytest.raises(AttributeError, match="'Tensor' object has no attribute 'scale'"):
        exec(example.replace("fxstruct.region", "stock"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
