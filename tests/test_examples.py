"""Each recipe runs at its small size, within its budget."""

import runpy
import sys

import pytest

import fxstruct
from tests.integrations.test_distributed import torchrun
from tests.test_docs import ROOT


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize(
    "name",
    ["longest_context", *(pytest.param(name, marks=pytest.mark.long) for name in ("fastest", "qlora"))],
)
def test_a_recipe_fits(name, monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "examples"))
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    plan = fxstruct.plan_of(runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["model"])
    assert plan.measured_peak_bytes <= plan.budget_bytes < plan.baseline_peak_bytes


@pytest.mark.long
def test_the_recipe_for_weights_on_the_host_runs():
    assert torchrun("examples/larger_than_the_gpu.py").count("step 2: loss") == 2
