"""A region repeats only what is known to repeat, and under the settings that forward saw."""

import cProfile
import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint as stock
from torch import nn

import fxstruct
from tests.helpers import backward_ops
from tests.tape.test_held import assert_same_gradient

_names = itertools.count()


def custom(function, **options):
    op = torch.library.custom_op(
        f"repeats::op{next(_names)}", function, mutates_args=(), schema="(Tensor x) -> Tensor", **options
    )
    op.register_autograd(lambda ctx, grad: grad)
    return op


def replays(op):
    loss = fxstruct.checkpoint(lambda x: op(x).sin(), torch.randn(4096, requires_grad=True)).sum()
    with cProfile.Profile() as profile:  # torch's own profiler does not list custom operators on 2.14
        loss.backward()
    return any(entry.code is op._init_fn.__code__ for entry in profile.getstats())


@pytest.mark.filterwarnings("error::fxstruct.MemoryUseWarning")
@pytest.mark.parametrize(
    "function", [lambda x: x * 2, lambda x: x + torch.rand_like(x)], ids=["pure", "seeded"]
)
def test_a_custom_operator_that_repeats_is_replayed(function):
    op = custom(function)
    assert_same_gradient(lambda call, x: call(lambda x: op(op(x).sin()).sin(), x))
    assert replays(op)


@pytest.mark.parametrize("source", ["its own generator", "Python's", "a counter", "a list"])
def test_a_custom_operator_with_state_runs_once_and_is_stored(source):
    generator, calls, state = torch.Generator(), [], {}
    op = custom(
        {
            "its own generator": lambda x: x + torch.rand(x.shape, generator=generator),
            "Python's": lambda x: x + random.random(),
            "a counter": lambda x: x + next(state["count"]),
            "a list": lambda x: calls.append(1) or x + len(calls),
        }[source]
    )

    def program(call, x):
        generator.manual_seed(0), random.seed(0), calls.clear(), state.update(count=itertools.count())
        return call(lambda x: op(op(x).sin()).sin(), x)

    with pytest.warns(fxstruct.MemoryUseWarning, match="keeps state"):
        assert_same_gradient(program)
        assert not replays(op)


@pytest.mark.parametrize(
    "decide",
    [lambda s: s.argmax(-1), lambda s: s.topk(1)[1][:, 0], lambda s: (s[:, 0] > s[:, 1]).long()],
    ids=["argmax", "topk", "comparison"],
)
def test_backward_follows_the_routing_of_forward(decide):
    runs = []

    def wobble(x):
        runs.append(1)
        up = torch.rand(x.shape, generator=torch.Generator().manual_seed(len(runs))) > 0.5
        return torch.where(up, x.nextafter(x + 1), x)

    wobbling = custom(wobble, tags=(torch.Tag.nondeterministic_seeded,))

    def program(call, x):
        runs.clear()
        experts = torch.randn(2, 64)
        return call(lambda x: (x * experts[decide(wobbling(x[:, :1].repeat(1, 2)))]).sin(), x)

    assert_same_gradient(program)


def test_an_lstm():
    lstm = nn.LSTM(64, 8)
    assert_same_gradient(lambda call, x: call(lambda x: lstm(x)[0].sin(), x))


@pytest.mark.filterwarnings("ignore:TF32")
def test_backend_flags_that_were_set_inside():
    def function(x):
        with torch.backends.mkldnn.flags(enabled=False):
            return F.gelu(F.conv2d(x, x[:, :, :3, :3])).sin()

    assert_same_gradient(lambda call, x: call(function, x), (8, 8, 32, 32), rtol=0, atol=0)
    assert torch.backends.mkldnn.enabled


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a policy is not shown the output")
def test_a_policy_may_read_the_output():
    contexts = functools.partial(
        stock.create_selective_checkpoint_contexts, lambda context, *_, **__: context.op_output.numel() < 10
    )
    x = torch.randn(4, 4, requires_grad=True)
    counts = backward_ops(fxstruct.checkpoint(lambda x: x.exp().sum(0).tanh().sum(), x, context_fn=contexts))
    assert (counts["exp"], counts["tanh"]) == (1, 0)
