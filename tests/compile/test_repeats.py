"""What the planner may recompute."""

import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import fxstruct
from fxstruct._compile.fused_groups import _overload_for
from tests.helpers import WIDTH, Call, Layer, Stack, assert_same_training, backward_ops, rows, twins


def at_lowest_peak(function):
    return torch.compile(function, backend=fxstruct.backend(budget="min", compiler="eager"))


@torch.library.custom_op("planner_tests::drop", mutates_args=())
def drop(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (
        torch.rand(x.shape, generator=torch.Generator().manual_seed(random.getrandbits(32))) > 0.5
    ).float()
    return x * mask, mask


drop.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
drop.register_autograd(
    lambda ctx, grad, _: grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class Drop(nn.Module):
    def forward(self, x):
        return drop(x)[0]


@pytest.mark.parametrize("marked", [False, True])
def test_an_unknown_operator_runs_once(marked):
    model, x, gradients = Stack(4, lambda: Layer(Drop())), rows(256).requires_grad_(), []
    for build in (lambda: model, lambda: at_lowest_peak(fxstruct.mark(model) if marked else model)):
        run = build()
        random.seed(0)
        gradients.append(torch.autograd.grad(run(x).loss, x))
    torch.testing.assert_close(*gradients)


@torch.library.custom_op("planner_tests::shake", mutates_args=["x"], tags=[torch.Tag.nondeterministic_seeded])
def shake(x: torch.Tensor) -> None:
    x.add_(torch.rand_like(x))


def shaken(x):
    noise = x.detach().clone()
    shake(noise)
    return x * noise


DRAWS = {
    "an unknown operator": lambda x: drop(x)[0],
    "a custom operator that writes": shaken,
    "one of torch's own": lambda x: x * torch.poisson(x.detach().exp()),
}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_two_draws_from_one_input_stay_two(compiler):
    def function(x):
        return {name: draw(x).sin() + 2 * draw(x).cos() for name, draw in DRAWS.items()}

    x, results = rows(8).requires_grad_(), []
    for run in (function, torch.compile(function, backend=fxstruct.backend(compiler=compiler))):
        random.seed(0)
        torch.manual_seed(0)
        outputs = run(x)
        results.append((outputs, torch.autograd.grad(sum(outputs.values()).sum(), x)))
    torch.testing.assert_close(*results)


class Route(nn.Module):
    def forward(self, x):
        return x.gather(1, x.topk(x.shape[1]).indices) * x.argmax(1, keepdim=True).cos()


def test_discrete_decisions_are_not_made_again():
    run = at_lowest_peak(fxstruct.mark(Stack(3, lambda: Layer(Route()))))
    ops = backward_ops(run(rows(256)).loss)
    assert ops["addmm"] > 0 and ops["topk"] == ops["argmax"] == 0


def summed(x):
    return x.index_add(0, torch.arange(len(x)) // 2, x)


GROUPS = [
    ("exact_smooth", lambda x, count: (x.sin(), count.cumsum(0) > 1)),
    ("exact_smooth", lambda x, count: (mask := count.float().sin() > 0, x * mask)),
    ("exact_rounds", lambda x, count: x > 0),
    ("exact_rounds", lambda x, count: x.round()),
    ("exact_selects", lambda x, count: x * x.argmax()),
    ("inexact_smooth", lambda x, count: summed(x)),
    ("inexact_rounds", lambda x, count: summed(x * (x > 0))),
    ("inexact_selects", lambda x, count: x * (summed(x) > 0)),
]


@pytest.mark.parametrize(("overload", "group"), GROUPS)
def test_a_fused_kernel_repeats_and_decides_as_its_operators_do(overload, group):
    graph = make_fx(group, tracing_mode="fake")(torch.randn(4), torch.arange(4)).graph
    assert _overload_for(graph) is getattr(torch.ops.fxstruct.fused, overload)


class FusedKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "fxstruct":
            self.names.add(op.__name__)
            self.dtypes.update(tensor.dtype for tensor in result)
        return result

    @classmethod
    def ignore_compile_internals(cls):
        return True


def test_fused_dropout_is_drawn_again_and_a_fused_argmax_is_not():
    def layer():
        return Layer(nn.Dropout(0.3), nn.Linear(4 * WIDTH, 4 * WIDTH), Call(lambda x: x * x.argmax().cos()))

    (model, roomy), x = twins(Stack(4, layer)), rows(512)
    fxstruct.limit(model, "min", compile=True)
    fxstruct.limit(roomy, "1GiB", compile=True)
    for _ in range(3):
        assert_same_training(model, model, roomy, x)
    with FusedKernels() as forward:
        loss = model(x).loss
    with FusedKernels() as backward:
        loss.backward()
    assert "fused.exact_selects" in forward.names - backward.names and torch.bool in backward.dtypes


def test_a_sparse_gradient_is_as_large_as_its_entries():
    table, backend = nn.Embedding(10**5, 32, sparse=True), fxstruct.backend(budget="1MiB", compiler="eager")
    torch.compile(lambda ids: table(ids).sin().sum(), backend=backend)(torch.arange(256)).backward()
    assert table.weight.grad.is_sparse and backend.plans[0].peak_bytes >= 256 * 32 * 4


@pytest.mark.parametrize("budget", [None, "min"])
def test_torchs_own_kernels_have_a_double_backward(budget):
    model, x = Stack(2), rows(8).requires_grad_()

    def penalty_gradient(run):
        (gradient,) = torch.autograd.grad(run(x).loss, x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), model.layers[0].up.weight)

    run = torch.compile(model, backend=fxstruct.backend(budget=budget, compiler="eager"))
    torch.testing.assert_close(penalty_gradient(run), penalty_gradient(model))


def test_double_backward_names_the_way_out():
    run = torch.compile(Stack(1), backend="fxstruct")
    x = rows(8).requires_grad_()
    (gradient,) = torch.autograd.grad(run(x).loss, x, create_graph=True)
    with pytest.raises(fxstruct.Error, match=r"double backward.*fxstruct\.limit"):
        gradient.square().sum().backward()
