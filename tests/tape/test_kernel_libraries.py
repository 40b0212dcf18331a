"""A kernel library's Functions and operators are kept, recomputed and offloaded like torch's own."""

import contextlib

import pytest
import torch
from torch import nn

import fxstruct
from fxstruct._planner.model.cost import assumed_rates, effort_of
from tests.helpers import WIDTH, Layer, Stack, assert_same_training, peak, rows, twins

pytestmark = pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")


@contextlib.contextmanager
def kernel(*tensors):
    """Like a Triton kernel, this takes every address, and neither a mode nor a version shows what it does."""
    with torch._C._DisableTorchDispatch():
        for tensor in tensors:
            tensor.data_ptr()
        yield [tensor.data for tensor in tensors]


def function(forward, backward, package="liger_kernel.ops"):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward), "__module__": package}
    return type("Fused", (torch.autograd.Function,), members)


def product(package="liger_kernel.ops"):
    """Its backward writes each gradient over what it saved, as fused gated activations do."""

    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        with kernel(a, b, out) as (a, b, target):
            torch.mul(a.sin(), b, out=target)
        return out

    def backward(ctx, grad):
        with kernel(*ctx.saved_tensors) as (a, b):
            grad_b = grad * a.sin()
            a.cos_().mul_(b).mul_(grad)
            return a, b.copy_(grad_b)

    return function(forward, backward, package)


def scaling(returns_it):
    """Multiplies its argument in place, if that is contiguous and `in_place`."""

    def forward(ctx, x, factor, in_place):
        ctx.factor = factor
        x = x.contiguous() if in_place else x.clone()
        with kernel(x) as (data,):
            data *= factor
        return x.view_as(x) if returns_it else x + 0

    return function(forward, lambda ctx, grad: (grad * ctx.factor, None, None))


class Gated(Layer):
    def __init__(self, fused):
        super().__init__()
        self.gate, self.fused = nn.Linear(WIDTH, 4 * WIDTH), fused

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.fused(self.gate(normed), self.up(normed)))


ENTRIES = {
    "region": fxstruct.mark,
    "kept products": lambda model: fxstruct.mark(model, keep="matmul"),
    "min": lambda model: fxstruct.limit(model, "min", defer=False),
    "budget": lambda model: fxstruct.limit(model, "20MiB", defer=False),
}


def assert_trains(fused, entry):
    (model, plain), x = twins(Stack(4, lambda: Gated(fused))), rows()
    ENTRIES[entry](model)
    for _ in range(3):
        assert_same_training(model, model, plain, x)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_backward_that_overwrites_what_an_earlier_result_is_recomputed_from(entry):
    fused = product()

    def body(a, b):
        a = fxstruct.keep(a)
        return (a + 1).sin() + (b + 1).sin() + fused.apply(a, b)

    assert_trains(body, entry)


def test_a_backward_that_overwrites_a_regions_input_before_any_replay():
    fused, gradients = product(), []

    def body(a, b):
        return (a + 1).exp() + fused.apply(a, b)

    for call in (body, fxstruct.region(body), fxstruct.region(body)):
        x = torch.linspace(0, 1, 2**16, requires_grad=True)
        call(x * 2, x * 3).sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


@pytest.mark.parametrize("returns_it", [False, True])
@pytest.mark.parametrize("entry", ENTRIES)
def test_what_is_overwritten_depends_on_options_and_layouts(entry, returns_it):
    fused = scaling(returns_it)

    def body(a, b):
        before = (a + b).tanh()  # recomputed from the old contents
        unwritten = fused.apply(a, 0.5, False) + fused.apply(a.t(), 0.5, True).t() + fused.apply(b, 1.0, True)
        return before + unwritten + fused.apply(a, 0.5, True).sin() + (a + 1).sin()

    assert_trains(body, entry)


def test_an_argument_that_is_returned_is_written_although_it_is_zero_at_first():
    fused = scaling(returns_it=True)

    def body(x):
        return (x + 1).exp() + fused.apply(x, 3.0, True).sin()

    for start in (0.0, 1.0):
        x, y = (torch.full((4096,), start, requires_grad=True) for _ in range(2))
        body(x * 1).sum().backward()
        fxstruct.region(body)(y * 1).sum().backward()
        torch.testing.assert_close(y.grad, x.grad)


def test_a_first_call_with_no_rows_shows_nothing():
    fused = scaling(returns_it=False)

    def body(x):
        return (x + 1).exp() + fused.apply(x, 3.0, True).sin()

    for count in (0, 4096):
        x, y = (torch.ones(count, requires_grad=True) for _ in range(2))
        body(x * 1).sum().backward()
        fxstruct.region(body)(y * 1).sum().backward()
        torch.testing.assert_close(y.grad, x.grad)


def overwriting_later(package):
    def forward(ctx, x):
        with kernel(x) as (data,):
            if data.sum() <= 0:
                return data * 2
            data *= 2
        return x.view_as(x) if package == "liger_kernel" else x + 0

    fused = function(forward, lambda ctx, grad: grad * 2, package)
    return lambda x: (x + 1).exp() + fused.apply(x).sin()


def test_a_function_from_elsewhere_may_overwrite_on_any_call():
    body = overwriting_later("my_kernels")
    for start in (-1.0, -1.0, 1.0):
        x, y = (torch.full((4096,), start, requires_grad=True) for _ in range(2))
        body(x * 1).sum().backward()
        fxstruct.region(body)(y * 1).sum().backward()
        torch.testing.assert_close(y.grad, x.grad)


def test_a_librarys_function_that_starts_to_work_in_place_raises():
    region, x = fxstruct.region(overwriting_later("liger_kernel")), torch.ones(4096, requires_grad=True)
    region(-x)
    with pytest.raises(fxstruct.ReplayError, match="Fused overwrote an argument that it only read"):
        region(x * 1)


@pytest.mark.parametrize("package", ["liger_kernel.ops.swiglu", "_activation_cuda_8a730d9.layers"])
def test_kept_arguments_are_not_copied(package):
    def peak_with(fused):
        model, x = fxstruct.mark(Stack(6, lambda: Gated(fused.apply)), keep="matmul"), rows()
        return [peak(model, model, x) for _ in range(2)][-1]

    fused = product(package)
    plain = Stack(6, lambda: Gated(fused.apply))
    wide = 4 * rows().nbytes
    # Each layer but the last drops the product and the normed input.
    assert peak_with(fused) <= peak(plain, plain, rows()) - 5 * wide
    assert peak_with(product("my_kernels")) > peak_with(fused) + 0.9 * wide


def test_a_fused_loss_runs_once_and_holds_one_chunk_of_its_logits():
    calls = []

    def forward(ctx, x, weight):
        calls.append(len(x))
        grad, loss = torch.zeros_like(x), torch.zeros(())
        for chunk, target in zip(x.chunk(16), grad.chunk(16), strict=True):
            logits = chunk @ weight.t()
            with kernel(logits, loss) as (data, total):
                total += data.logsumexp(1).sum() / len(x)
                data.copy_(data.softmax(1) / len(x))
            torch.mm(logits, weight, out=target)
        ctx.save_for_backward(grad)
        return loss

    fused = function(forward, lambda ctx, grad: (grad * ctx.saved_tensors[0], None))

    class Model(Stack):
        def __init__(self):
            super().__init__(2)
            self.head = nn.Parameter(torch.randn(2048, WIDTH), requires_grad=False)

        def forward(self, x):
            output = super().forward(x)
            return output._replace(loss=fused.apply(output.hidden, self.head))

    (model, plain), x = twins(Model()), rows()
    fxstruct.limit(model, "min", defer=False)
    assert max(peak(model, model, x) for _ in range(3)) < 0.5 * 4 * 2048 * len(x)
    assert len(calls) == 3
    assert_same_training(model, model, plain, x)


@pytest.mark.cuda
def test_the_arguments_of_a_fused_kernel_are_offloaded():
    fused = product()
    (model, plain), x = twins(Stack(8, lambda: Gated(fused.apply)).cuda()), rows(2**11, "cuda")
    fxstruct.limit(model, budget := peak(plain, plain, x, device="cuda") // 3, offload="1GiB", defer=False)
    for _ in range(3):
        assert_same_training(model, model, plain, x)
    assert fxstruct.plan_of(model).host_bytes > 0
    assert peak(model, model, x, device="cuda") <= budget


attended = []


@torch.library.custom_op("_flash_attn3_cuda_8a730d9::fwd", mutates_args=())
def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, max_seqlen_k: int
) -> torch.Tensor:
    attended.append(q.shape)
    return q * k * v


@torch.library.custom_op("_quantization_cuda_0123abc::gemm_4bit", mutates_args=())
def multiply(a: torch.Tensor, packed: torch.Tensor, columns: int) -> torch.Tensor:
    return a.new_zeros(len(a), columns)


attend.register_autograd(lambda ctx, grad: (grad, None, None, None, None))
HUB_ATTENTION = torch.ops._flash_attn3_cuda_8a730d9.fwd.default


def seconds(op, args, result, **kwargs):
    reads = [arg for arg in args if isinstance(arg, torch.Tensor)]
    return effort_of(op, args, kwargs, reads, [result]).seconds(assumed_rates(torch.device("cuda")))


def test_a_librarys_attention_and_products_are_priced_as_torchs():
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    q, sdpa = empty(4, 8192, 32, 128), torch.ops.aten._scaled_dot_product_flash_attention.default
    like_sdpa = pytest.approx(seconds(sdpa, [q.transpose(1, 2)] * 3, q, is_causal=True), rel=0.25)
    assert seconds(HUB_ATTENTION, [q, q, q, True, 0], q) == like_sdpa
    assert seconds(HUB_ATTENTION, [*[q.flatten(0, 1)] * 3, True, 8192], q) == like_sdpa
    x, y, gemm = empty(8192, 8192), empty(8192, 4096), torch.ops._quantization_cuda_0123abc.gemm_4bit.default
    like_mm = pytest.approx(seconds(torch.ops.aten.mm.default, [x, empty(8192, 4096)], y), rel=0.05)
    assert seconds(gemm, [x, empty(2**23, 1), 4096], y) == like_mm


@pytest.mark.parametrize(("keep", "runs"), [(None, 2), ("attention", 1)])
def test_an_operator_from_the_hub_is_recomputed_unless_it_is_kept(keep, runs):
    region = fxstruct.region(lambda x: attend(x, x, x, True, 0).sin(), keep=keep)
    attended.clear()
    region(torch.randn(64, 64, requires_grad=True)).sum().backward()
    assert len(attended) == runs
