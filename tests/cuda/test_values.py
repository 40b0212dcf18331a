"""Values on CUDA. Tests elsewhere that take `device` run there too."""

import copy
import importlib.util

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxstruct
from tests.helpers import (
    WIDTH,
    Layer,
    Stack,
    assert_same_training,
    errors_against,
    llama,
    peak,
    rows,
    stateful_layer,
    step,
    twins,
)
from tests.tape.test_kernels import assert_right_and_lean

pytestmark = pytest.mark.cuda

ENTRIES = {
    "region": lambda model, x: model,
    "backend": lambda model, x: torch.compile(model, backend="fxstruct", options={"compiler": "eager"}),
    "transform": lambda model, x: fxstruct.transform(model, (x,)),
}


def marked_twins(layer, depth=3):
    model, plain = twins(Stack(depth, layer).cuda())
    return fxstruct.mark(model, ["layers.*"]), plain


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_cuda_generator_advances_once(entry):
    (model, plain), x = marked_twins(stateful_layer), rows(device="cuda")
    run = ENTRIES[entry](model, x)
    assert_same_training(model, run, plain, x)
    after = torch.cuda.get_rng_state()
    step(plain, x)
    assert torch.equal(after, torch.cuda.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("entry", ENTRIES)
def test_autocast_with_a_grad_scaler(entry, dtype):
    (model, plain), x = marked_twins(Layer), rows(device="cuda")
    for module, run in ((model, ENTRIES[entry](model, x)), (plain, plain)):
        scaler, optimizer = torch.amp.GradScaler(init_scale=256), torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            with torch.autocast("cuda", dtype):
                loss = run(x).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-2, atol=1e-3)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(16, -1, x.shape[-1]))[0].flatten(0, 1)


@pytest.mark.real_gpu
def test_cudnn_draws_recurrent_dropout_once():
    (model, plain), x = marked_twins(lambda: Recurrent(WIDTH, WIDTH, 2, dropout=0.3)), rows(device="cuda")
    assert_same_training(model, model, plain, x)


def convolutions():
    return nn.Sequential(*(part for _ in range(2) for part in (nn.Conv2d(64, 64, 3, padding=1), nn.GELU())))


@pytest.mark.real_gpu
@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize("entry", ["limit", "backend"])
def test_a_budget_leaves_room_for_cudnns_workspaces(entry):
    (model, plain), x = twins(Stack(12, convolutions).cuda()), torch.randn(16, 64, 64, 64, device="cuda")
    budget = min(peak(plain, plain, x, device="cuda") for _ in range(2)) // 2
    if entry == "limit":
        fxstruct.limit(model, budget)
    else:
        model.compile(backend="fxstruct", options={"budget": budget, "compiler": "eager"})
    for _ in range(3):
        assert_same_training(model, model, plain, x)
    assert peak(model, model, x, device="cuda") <= budget


def test_a_bias_overwritten_on_a_side_stream():
    (model, plain), x = marked_twins(Layer), rows(device="cuda")
    step(plain, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = model(x).loss
        model.layers[0].up.bias.detach().add_(1)
        loss.backward()
    torch.cuda.synchronize()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


class Flash(nn.Module):
    def forward(self, x):
        heads = x.view(4, -1, 2, 64).transpose(1, 2).half()
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            mixed = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2, is_causal=True)
        return mixed.transpose(1, 2).reshape(x.shape).float()


@pytest.mark.real_gpu
@pytest.mark.parametrize("entry", ENTRIES)
def test_flash_attention_with_dropout(entry):
    (model, plain), x = marked_twins(lambda: Layer(Flash())), rows(device="cuda")
    assert_same_training(model, ENTRIES[entry](model, x), plain, x, tolerance=1e-2)


TRITON_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def sine(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.sin(tl.load(source + at, at < count)), at < count)
"""


@pytest.mark.real_gpu
def test_a_triton_kernel_in_a_region(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "kernel.py").write_text(TRITON_KERNEL)  # Triton reads a kernel's source from its file
    spec = importlib.util.spec_from_file_location("kernel", tmp_path / "kernel.py")
    kernel = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(kernel)

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            out = torch.empty_like(x)
            kernel.sine[(-(-x.numel() // 1024),)](x, out, x.numel(), 1024)
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    assert_right_and_lean(lambda x: Sine.apply(x), "cuda")


@pytest.mark.real_gpu
def test_cuda_graphs_through_inductor():
    (model, plain), x = marked_twins(Layer), rows(device="cuda")
    run = torch.compile(model, backend="fxstruct", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_training(model, run, plain, x, tolerance=1e-3)


@pytest.mark.real_gpu
def test_a_captured_step_with_eager_regions():
    (model, plain), x = marked_twins(Layer), rows(device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        step(model, x)
    torch.cuda.synchronize()
    model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x).loss.backward()
    x.normal_()
    graph.replay()
    step(plain, x)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.real_gpu)])
def test_sixteen_bit_tiles_are_as_close_to_float32_as_the_plain_model(dtype, compile):
    exact = llama(2, 8192, hidden_size=64, use_cache=False).to(dtype).float().cuda()
    model, plain = twins(copy.deepcopy(exact).to(dtype))
    ids = torch.randint(8192, (4, 256), device="cuda")
    errors = errors_against(exact, ids)
    allowed = 2 * errors(plain)
    fxstruct.limit(model, 4 * 8192 * ids.numel(), compile=compile)  # the bytes of the logits in float32
    for _ in range(3):
        assert (errors(model) <= allowed).all()
    assert fxstruct.plan_of(model).deferred
