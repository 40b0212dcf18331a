"""A deferred tensor cannot be told from the tensor that it stands for."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tiling.deferred import DeferredTensor, deferring
from fxstruct._tiling.function import EagerLauncher
from tests.helpers import OpCounts
from tests.tiling import jobs
from tests.tiling.jobs import assert_same, outcome

WIDE_BYTES = 2 * 3 * 20 * 300


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 300)
        self.register_buffer("x", torch.randn(3, 20, 8))
        self.register_buffer("labels", torch.randint(300, (3, 20)))

    def forward(self):
        return self.head(self.body(self.x))

    def deferred(self):
        with deferring(WIDE_BYTES, EagerLauncher(4)):
            logits = self()
        assert isinstance(logits, DeferredTensor)
        return logits


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Cloned(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 5 * gradient


def written_through_a_narrow_view(logits):
    logits[:, :, 7].fill_(-9.0)
    return logits


def written_while_a_view_lives(logits):
    view = logits[:, 1:]
    logits /= 2
    return view


def written_after_a_use(logits):
    before = logits * 2
    logits.mul_(3).add_(1)
    return before + logits


def assigned_then_given_to_a_function(logits):
    logits[0] = 1.5
    return Doubled.apply(logits)


def with_a_hook(logits):
    logits.register_hook(lambda gradient: 3 * gradient)
    return logits.softmax(-1)


READS = [
    lambda t: t,
    lambda t: t.mT.contiguous().double().clone(),
    lambda t: t[:, -1].softmax(-1),
    lambda t: t[t > 0.5],
    lambda t: t.topk(3).values + t.argmax(-1, keepdim=True),
    lambda t: torch.cat([t, t.detach()]).chunk(2, -1)[1],
    lambda t: t.tril() * t[0, 0, 0].item() * len(t) * len(t[0, 0, :2].tolist()),
    lambda t: F.dropout(t, 0.5),
    lambda t: torch.from_numpy(t.detach().numpy()) * t.data * t,
    lambda t: pickle.loads(pickle.dumps(t.detach())) * copy.deepcopy(t.detach()) * t,
    lambda t: torch.distributions.Categorical(logits=t).entropy(),
    lambda t: torch.vmap(torch.sin)(t),
    lambda t: checkpoint(lambda x: x.logsumexp(-1), t, use_reentrant=False),
    lambda t: torch.compile(lambda x: x.logsumexp(-1), backend="aot_eager")(t),
    lambda t: t.detach().set_(torch.ones(300)) * t,
    Doubled.apply,
    lambda t: Cloned.apply(t).logsumexp(-1),
    lambda t: Doubled.apply(t.div_(2)),
    written_through_a_narrow_view,
    written_while_a_view_lives,
    written_after_a_use,
    assigned_then_given_to_a_function,
    with_a_hook,
]


@pytest.mark.parametrize("read", READS)
def test_any_read_gives_the_plain_values_and_gradients(read):
    model = Scorer()

    def result(make):
        torch.manual_seed(1)
        value = read(make())
        return value + 0, torch.autograd.grad(value.square().sum(), list(model.parameters()))

    torch.testing.assert_close(result(model.deferred), result(model), rtol=1e-4, atol=1e-3)


def test_asking_about_it_computes_nothing():
    model = Scorer()
    plain, logits = model(), model.deferred()

    def facts(t):
        return t.shape, t.size(-1), t.dtype, t.device, t.stride(), t.ndim, t.requires_grad, t.is_leaf, len(t)

    with OpCounts() as ops:
        assert facts(logits) == facts(plain) and logits.float() is logits and {logits: 1}[logits]
        assert logits[..., :-1, :].contiguous().view(-1, 300).half().shape == (57, 300)
    assert not ops.counts["addmm"]
    assert repr(logits.detach()) == repr(plain.detach())


@pytest.mark.parametrize("job", jobs.JOBS)
def test_an_eager_job_keeps_its_gradients_in_less_than_its_widest_tensor(job):
    model = job(2)
    inputs = model.inputs()
    widest = model.widest_bytes(*inputs)

    def run(*inputs):
        with deferring(widest // 10, EagerLauncher(2, widest // 4)):
            return model(*inputs)

    assert_same(model, run, inputs)
    assert peak_bytes(lambda: outcome(model, run, inputs)) < widest


@pytest.mark.parametrize("fused", [False, True])
def test_it_has_forwards_values_after_an_optimizer_step(fused):
    model = Scorer()
    expected, logits = model().detach(), model.deferred()
    F.cross_entropy(logits.mT, model.labels).backward()
    torch.optim.AdamW(model.parameters(), lr=1.0, fused=fused).step()
    assert not torch.allclose(model(), expected)
    torch.testing.assert_close(logits.argmax(-1), expected.argmax(-1))
    torch.testing.assert_close(logits.detach().clone(), expected)


def test_a_weight_that_is_changed_through_data_is_copied_first():
    model = Scorer()
    expected, logits = model.deferred().sum().detach(), model.deferred()
    model.head.weight.data.add_(1)
    torch.testing.assert_close(logits.sum(), expected)


@pytest.mark.parametrize("through", [torch.Tensor.detach, lambda weight: weight.data])
def test_a_weight_that_is_changed_through_an_earlier_alias_raises(through):
    model = Scorer()
    alias, logits = through(model.head.weight), model.deferred()
    alias.add_(1)
    with pytest.raises(fxstruct.ReplayError, match=r"has been changed .* defer=False"):
        logits.sum()


def test_an_input_that_forward_goes_on_to_overwrite_is_copied():
    model = Scorer().requires_grad_(False)
    hidden = torch.randn(3, 20, 8)
    expected = model.head(hidden).sum(-1)
    with deferring(WIDE_BYTES, EagerLauncher(2)):
        logits = model.head(hidden)
        hidden[0] += 1
    torch.testing.assert_close(logits.sum(-1), expected, rtol=1e-4, atol=1e-4)


def test_its_own_gradient_is_whole_if_asked_for_in_time_and_raises_if_not():
    model = Scorer()
    gradients = []
    for logits in (model(), model.deferred()):
        logits.retain_grad()
        logits.logsumexp(-1).sum().backward()
        gradients.append(logits.grad)
    torch.testing.assert_close(*gradients)
    logits = model.deferred()
    loss = logits.logsumexp(-1).sum()
    for ask in (logits.retain_grad, lambda: torch.autograd.grad(loss, logits)):
        with pytest.raises(fxstruct.Error, match="Ask for the gradient before"):
            ask()


def test_it_keeps_the_casts_of_the_autocast_that_made_it():
    model = Scorer()
    with torch.autocast("cpu"):
        plain, logits = model(), model.deferred()
    assert logits.dtype == torch.bfloat16
    torch.testing.assert_close(logits.float().logsumexp(-1), plain.float().logsumexp(-1))
    torch.testing.assert_close(logits.clone(), plain)


def test_a_mistake_raises_torchs_own_error():
    with pytest.raises(RuntimeError, match="is invalid for input of size 18000"):
        Scorer().deferred().view(7, 7)


@pytest.mark.parametrize("stem", ["table", "product"])
def test_a_residual_stream_that_starts_deferred_does_not_stay_so(stem):
    first = nn.Embedding(50, 16) if stem == "table" else nn.Linear(2, 16)
    x = torch.randint(50, (4096,)) if stem == "table" else torch.randn(4096, 2)
    mlps = [nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(4)]

    def step():
        stream = first(x)
        for mlp in mlps:
            stream = stream + mlp(stream)
        is_deferred = isinstance(stream, DeferredTensor)
        return is_deferred, torch.autograd.grad(stream.clone().square().mean(), first.weight)

    with deferring(4 * 4096 * 16, EagerLauncher(32)):
        is_deferred, gradients = step()
        peak = peak_bytes(step)
    assert not is_deferred
    assert peak < 4 * 4096 * 256
    torch.testing.assert_close(gradients, step()[1])


def test_a_loop_over_small_slices_makes_the_tensor_whole_and_its_start_is_not_repeated():
    up, x = nn.Linear(8, 64), torch.randn(4, 100, 8)
    with deferring(1024, EagerLauncher(2)) as policy:
        inputs, state = up(x), 0
        for position in range(100):
            state = torch.tanh(state + inputs[:, position])
    assert type(inputs) is torch.Tensor and policy.wasted()
    expected = functools.reduce(lambda state, row: torch.tanh(state + row), up(x).unbind(1), 0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), up.weight) for y in (state, expected)))


def test_a_slice_saves_the_numbers_of_its_own_rows_only():
    rates, x = torch.randn(4, requires_grad=True), torch.randn(8, 1000, 1, requires_grad=True)
    saved = []
    with deferring(1024, EagerLauncher(2)):
        wide = (rates * x).exp()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            picked = wide[:, 5].clone()
    assert isinstance(wide, DeferredTensor)
    assert max(t.untyped_storage().nbytes() for t in saved if t.dtype is torch.int64) == 8 * 8
    torch.testing.assert_close(picked, (rates * x[:, 5]).exp())


def test_a_write_that_would_broadcast_its_target_raises_torchs_own_error():
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        Scorer().deferred().xlogy_(torch.ones(2, 3, 20, 300))
