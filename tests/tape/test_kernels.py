"""Real foreign kernels inside a region: they stay right, stay compiled, and are recomputed."""

import os
import sys

import pytest
import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

import fxstruct
from fxstruct._compat import torch_autograd, torch_engine
from tests.cases.kernels import SineIntoEmpty, floats_at
from tests.helpers import Call, Layer, Stack, assert_same_training, peak, rows, twins

# The light headers compile in a third of the time that torch/extension.h takes.
SOURCE = """
#include <torch/csrc/utils/pybind.h>
#include <ATen/ops/empty_like.h>
#include <cmath>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("sine", [](const at::Tensor& x) {
    at::Tensor out = at::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = out.data_ptr<float>();
    for (int64_t i = 0; i < x.numel(); ++i) to[i] = std::sin(from[i]);
    return out;
  });
}
"""


def assert_right_and_lean(function, device="cpu"):
    model, plain = twins(Stack(6, lambda: Layer(Call(function))).to(device))
    x = rows(device=device)
    assert_same_training(model, fxstruct.mark(model), plain, x)
    assert peak(model, model, x, device=device) < 0.5 * peak(plain, plain, x, device=device)
    return model


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
def test_a_cpp_extension(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))  # torch 2.11 waits on a lock that 2.14 leaves
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # for ninja
    extension = load_inline("fxstruct_test_sine", SOURCE, no_implicit_headers=True, extra_cflags=["-O0"])

    class Sine(SineIntoEmpty):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return extension.sine(x)

    assert_right_and_lean(lambda x: Sine.apply(x))
    with pytest.warns(fxstruct.MemoryUseWarning, match="took the address"):  # with no Function around it
        model, plain = twins(Stack(1, lambda: Layer(Call(lambda x: x * extension.sine(x.detach() + 1)))))
        assert_same_training(model, fxstruct.mark(model), plain, rows(8))


@pytest.mark.real_gpu
@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
def test_an_inductor_compiled_callee(device):
    if torch_autograd.owner_of_apply() is torch.autograd.Function:
        pytest.skip("on this release a compiled callee's results are stored, with a warning")
    callee = torch.compile(lambda x: nn.functional.dropout(x.sin(), 0.2) * x.sigmoid(), fullgraph=True)
    model = assert_right_and_lean(callee, device)
    with torch.profiler.profile() as profile:
        model(rows(device=device)).loss.backward()
    assert "aten::sigmoid" not in {event.name for event in profile.events()}


def test_a_compiled_module_updates_its_buffers_once():
    model, plain = twins(Stack(2, lambda: Layer(nn.BatchNorm1d(128), nn.Linear(128, 128))))
    for layer in model.layers:
        layer.middle.compile()
    for _ in range(2):
        assert_same_training(model, fxstruct.mark(model), plain, rows(64))


def test_a_kernel_that_depends_on_hidden_state_is_caught():
    class Drifting(SineIntoEmpty):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            out = torch.empty_like(x)
            floats_at(out)[:] = floats_at(x) * (1 + torch_engine.in_backward())
            return out

    model = fxstruct.mark(Stack(1, lambda: Layer(Call(lambda x: Drifting.apply(x)))))
    with pytest.raises(fxstruct.ReplayError, match=r"'layers\.0', Drifting gave a different result"):
        model(rows(8)).loss.backward()
