"""The CUDA paths that need no GPU. Autograd needs one, so the joint graph is written by hand."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fxstruct._ir.from_joint import model_of_joint
from fxstruct._ir.joint import JointGraph
from fxstruct._ir.kernels import order_kernels
from fxstruct._planner import solver
from fxstruct._planner.graph import Lifetimes
from fxstruct._sizes import bytes_of
from fxstruct._tape.operators import facts_of

aten = torch.ops.aten
needs_a_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build")


@needs_a_cuda_build
def test_sizes_are_rounded_as_the_allocator_rounds_them():
    with FakeTensorMode():
        assert [bytes_of(torch.empty(n, device="cuda")) for n in (1, 128, 129)] == [512, 512, 1024]


def attention_stack(primals_1, tangents_1):
    x, saved = primals_1, []
    for _ in range(8):
        out, lse, _, _, _, _, seed, offset, _ = aten._scaled_dot_product_flash_attention(x, x, x, 0.1)
        saved.append((x, x, x, out, lse, None, None, 256, 256, 0.1, False, seed, offset))
        x = aten.sin(out)
    grad = tangents_1
    for args in reversed(saved):
        grad = aten._scaled_dot_product_flash_attention_backward(aten.mul(grad, aten.cos(args[3])), *args)[0]
    return x, grad


@needs_a_cuda_build
@pytest.mark.parametrize("replays_random", [True, False], ids=["plain", "under CUDA graphs"])
def test_flash_attention_with_dropout_is_planned(replays_random):
    with FakeTensorMode():
        x, tangent = (torch.empty(8, 4, 256, 64, dtype=torch.bfloat16, device="cuda") for _ in range(2))
        module = make_fx(attention_stack)(x, tangent)
    for node, name in zip(
        module.graph.find_nodes(op="placeholder"), ("primals_1", "tangents_1"), strict=True
    ):
        node.target = name
    module.graph.eliminate_dead_code()
    joint = JointGraph(module, 1, (), False, int)
    model = model_of_joint(joint, order_kernels(joint), replays_random)
    problem = model.graph({})
    assert model.device.type == "cuda" and all(size % 512 == 0 for size in problem.sizes)
    assert max(op.workspace for op in problem.ops) >= 2 * x.nbytes  # the query's gradient in float32
    schedule = solver.lowest(problem)
    assert Lifetimes(problem, schedule).peak < Lifetimes(problem, list(range(len(problem.ops)))).peak
    repeats = [model.ops[index].origin for index in schedule[model.boundary :] if index < model.boundary]
    assert any("attention" in origin.what for origin in repeats) == replays_random


def test_cudnn_kernels_write_more_than_their_schemas_say():
    written = [
        [name for _, name in facts_of(op.default).writes] for op in (aten._cudnn_rnn, aten.cudnn_batch_norm)
    ]
    assert written == [["dropout_state"], ["running_mean", "running_var"]]
