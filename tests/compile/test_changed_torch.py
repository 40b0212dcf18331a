"""On a torch that has changed, fxstruct still imports, and the backend still gives right results."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fxstruct
from fxstruct._compat import lookup, torch_aot, torch_donation, torch_inductor
from fxstruct._compile.inductor import allocations, compiler
from tests.test_docs import ROOT

IMPORT = """
import sys, torch, torch._dynamo, torch.utils.checkpoint
for name in dir(torch._C):
    if name.startswith(("_get_mkldnn", "_set_mkldnn", "_get_fp32", "_get_deterministic", "_set_cudnn")):
        delattr(torch._C, name)
import fxstruct
from fxstruct._compat.lookup import PATHS
print(*{name for owner in PATHS for name in PATHS[owner] if name in vars(sys.modules[owner])})
"""


def test_importing_reads_no_private_name():
    run = subprocess.run([sys.executable, "-c", IMPORT], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert set(run.stdout.split()) <= {"register_backend"}  # documented, and only for a checkout


def without_donation(patch):
    patch.setitem(vars(torch_aot), "aot_compiler", type("Changed", (), {}))
    patch.setitem(vars(torch_donation), "Wrapper", type("Changed", (), {}))
    return ["overwrite saved tensors"]


def without_settings(patch):
    patch.setattr(torch_inductor, "scheduler_hooks", lambda *hooks: {"gone": hooks[0]})
    patch.setattr(compiler, "_PASSES", {"gone": []})
    patch.setattr(compiler, "_choices_class", compiler._choices_class.__wrapped__)
    patch.setitem(lookup.PATHS[torch_inductor.__name__], "InductorChoices", "torch._inductor:gone")
    patch.delitem(vars(torch_inductor), "InductorChoices", raising=False)
    return ["read the schedule", "add its graph passes", "limit fusion"]


def with_another_schedule(patch):
    patch.setattr(allocations.LoweredGraph, "_read", lambda self, lowering: lowering.gone)
    patch.setitem(vars(torch_inductor), "GraphLowering", object)
    return ["read the schedule", "choose which buffers are reused", "lay out the operands"]


@pytest.mark.parametrize("change", [without_donation, without_settings, with_another_schedule])
def test_a_patch_of_inductor_that_no_longer_fits_is_left_out_with_a_warning(change, monkeypatch):
    monkeypatch.setattr(torch_inductor, "_failed_patches", set())
    purposes = change(monkeypatch)
    model, x = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh()), torch.randn(4, 8)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    backend = fxstruct.backend()
    with (
        pytest.warns(fxstruct.MemoryUseWarning) as caught,
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        loss = torch.compile(lambda x: model(x).sum(), backend=backend)(x)
    for retains in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight, retain_graph=retains), expected)
    assert [purpose for purpose in purposes if not any(purpose in str(w.message) for w in caught)] == []
    assert backend.plans[0].peak_bytes > 0
