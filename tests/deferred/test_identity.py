"""A tensor that is made whole is the plain tensor for everyone, and its sources are forward's."""

import contextlib
import copy
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._compat import torch_autograd, torch_modes
from fxstruct._tiling.deferred import DeferredTensor, calls, deferring
from fxstruct._tiling.function import EagerLauncher
from tests.deferred.test_tensor import WIDE_BYTES, Cloned, Doubled, Scorer
from tests.helpers import OpCounts

MIB = 2**20


def patched():
    owners = torch.Tensor, nn.Parameter, torch_autograd.owner_of_apply(), torch.UntypedStorage
    names = "data", "__new__", "apply", "resize_"
    return [vars(owner).get(name) for owner, name in zip(owners, names, strict=True)]


def gradients_of(model):
    return [weight.grad for weight in model.parameters()]


def assert_as_plain(program):
    """`program(model, logits)` gives the same result and gradients with deferred logits."""
    model = Scorer()
    plain = copy.deepcopy(model)
    found, expected = program(model, model.deferred()), program(plain, plain())
    torch.testing.assert_close(
        (found, gradients_of(model)), (expected, gradients_of(plain)), rtol=1e-4, atol=1e-4
    )


def test_every_holder_and_view_gets_the_plain_tensor_and_no_patch_stays():
    gc.collect()
    before, logits = patched(), Scorer().deferred()
    holders, row, derived = [logits], logits[1], logits.tanh()
    logits.note = "kept"
    logits.detach().numpy()
    assert {type(tensor) for tensor in (holders[0], row, derived)} == {torch.Tensor}
    assert vars(logits) == {"note": "kept"} and row.data_ptr() == logits[1].data_ptr()
    assert patched() == before


def test_a_hook_sees_the_gradient_through_a_function_and_through_an_earlier_result():
    def program(model, logits):
        earlier, later = logits.tanh(), Cloned.apply(logits)
        logits.register_hook(lambda gradient: 10 * gradient)
        (later.logsumexp(-1).sum() + earlier.sum()).backward()

    assert_as_plain(program)


def test_a_view_that_was_written_while_deferred_loses_its_hooks_as_a_plain_one_does():
    def program(model, logits):
        logits.mul_(0.5).register_hook(lambda gradient: 10 * gradient)
        with torch.inference_mode():
            logits.mul_(0.5)
        logits.sum().backward()

    assert_as_plain(program)


def test_it_is_made_whole_under_a_profiler_that_refers_weakly_to_what_operators_read():
    def program(model, logits):
        earlier = logits.tanh()
        with torch.profiler.profile(record_shapes=True):
            later = Cloned.apply(logits)
        (later.logsumexp(-1).sum() + earlier.sum()).backward()

    assert_as_plain(program)


def test_a_frozen_embedding_that_is_made_to_need_a_gradient_reaches_a_reentrant_checkpoint():
    table, adapter = nn.Embedding(8, 300).requires_grad_(False), nn.Linear(300, 1)
    with deferring(WIDE_BYTES, EagerLauncher(2)):
        hidden = table(torch.arange(60) % 8)
        assert isinstance(hidden, DeferredTensor)
        checkpoint(adapter, hidden.requires_grad_(), use_reentrant=True).sum().backward()
    torch.testing.assert_close(adapter.weight.grad[0], hidden.sum(0))


def test_none_stays_in_a_parameter_a_buffer_or_data():
    model = Scorer()
    expected, target = model().detach(), nn.Parameter(torch.zeros(()))
    model.weight = nn.Parameter(model.deferred().detach())
    model.register_buffer("seen", model.deferred().detach())
    target.data = model.deferred().detach()
    target.grad = model.deferred().detach()
    found = [model.weight, model.seen, target, target.grad]
    assert list(map(type, found)) == [nn.Parameter, torch.Tensor] * 2
    torch.testing.assert_close(found, [expected] * 4)


@pytest.mark.parametrize("made_whole", [False, True])
def test_watching_a_gradient_that_tiles_go_around_is_refused_until_backward_has_run(made_whole):
    logits = Scorer().deferred()
    loss = logits.logsumexp(-1).sum()
    if made_whole:
        logits.detach().numpy()
    for ask in (logits.retain_grad, lambda: logits.grad_fn.register_hook(print)):
        with pytest.raises(fxstruct.Error, match="Ask for the gradient before"):
            ask()
    loss.backward()
    logits.retain_grad()
    assert type(logits) is torch.Tensor


def test_the_gradient_of_compiled_logits_is_refused_once_the_graph_has_tiled_their_loss():
    class Both(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits.logsumexp(-1).mean(), logits

    model = Both(16, 2048)
    model.compile(backend="fxstruct", options={"budget": "min", "defer": True, "compiler": "eager"})
    _loss, logits = model(torch.randn(256, 16))
    with pytest.raises(fxstruct.Error, match="Ask for the gradient before"):
        logits.retain_grad()


def test_logits_may_be_read_between_a_checkpointed_loss_and_its_backward():
    def program(model, logits):
        loss = checkpoint(F.cross_entropy, logits.mT, model.labels, use_reentrant=False)
        logits.detach().numpy()
        loss.backward()

    assert_as_plain(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda head: setattr(head.weight, "data", head.weight.data.sign()),
        lambda head: head.requires_grad_(False),
        lambda head: head.bias.data.zero_(),
    ],
)
def test_sources_are_fixed_when_forward_reads_them(change):
    def program(model, logits):
        change(model.head)
        loss = F.cross_entropy(logits.mT, model.labels)
        model.requires_grad_(True)
        loss.backward()
        return loss

    assert_as_plain(program)


@pytest.mark.parametrize("write", [lambda data: data[17, 3].add_(1e-3), torch.Tensor.neg_])
def test_a_write_through_an_old_alias_is_noticed_even_after_an_optimizer_took_its_copy(write):
    model = Scorer()
    alias, logits = model.head.weight.data, model.deferred()
    write(alias)
    torch.optim.SGD(model.parameters()).step()
    with pytest.raises(fxstruct.ReplayError, match="through an alias"):
        logits.sum()


def test_a_teacher_may_change_before_the_backward_of_its_tiles():
    student, teacher = Scorer(), Scorer()
    expected = torch.autograd.grad((student() - teacher().detach()).square().sum(), student.head.weight)
    with torch.no_grad():
        targets = teacher.deferred()
    losses = (student.deferred() - targets).square().sum(-1)
    teacher.head.weight.data.mul_(0.9)
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), student.head.weight), expected)


def test_an_optimizer_copies_only_its_own_weights_also_after_a_closure():
    model, other, outputs = Scorer(), Scorer(), []
    expected, untouched = model().detach(), other.deferred()

    def closure():
        outputs.append(model.deferred())
        outputs[0].logsumexp(-1).sum().backward()

    torch.optim.SGD(model.parameters(), lr=1.0).step(closure)
    torch.testing.assert_close(outputs[0].logsumexp(-1), expected.logsumexp(-1))
    with OpCounts() as ops:
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert not ops.counts["clone"] + ops.counts["as_strided"] and isinstance(untouched, DeferredTensor)


@pytest.mark.parametrize("options", [{"max_norm": 1.0}, {"sparse": True}, {"scale_grad_by_freq": True}])
def test_a_lookup_with_side_effects_or_a_special_gradient_starts_no_chain(options):
    with deferring(WIDE_BYTES, EagerLauncher(2)):
        assert type(nn.Embedding(8, 300, **options)(torch.arange(60) % 8)) is torch.Tensor


@pytest.mark.parametrize("reading", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("making", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_metrics_leave_the_logits_deferred(making, reading):
    def metrics(logits):
        shifted = logits[..., :-1, :]
        chunks = (chunk.log_softmax(-1) for chunk in shifted.reshape(-1, 300).split(8))
        entropy = torch.cat([-(chunk.exp() * chunk).sum(-1) for chunk in chunks])
        last = logits[:, -1]
        return shifted.argmax(-1), entropy, last.clone(), last.tolist(), (last > 1).nonzero(), last.nonzero()

    model = Scorer()
    with making():
        plain, logits = model(), model.deferred()
    with reading():
        torch.testing.assert_close(metrics(logits), metrics(plain), rtol=1e-4, atol=1e-4)
    assert isinstance(logits, DeferredTensor) and logits.is_inference() == plain.is_inference()


def test_later_layers_and_steps_run_nothing_on_fakes():
    model = Scorer()
    F.cross_entropy(model.deferred().mT, model.labels)
    misses = calls.dry_run.cache_info().misses
    F.cross_entropy(Scorer().deferred().mT, model.labels)
    assert calls.dry_run.cache_info().misses == misses


class Fused(nn.Module):
    """An MLP whose wide activation goes to a custom Function."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.was_deferred = nn.Linear(16, 256), nn.Linear(256, 16), []

    def forward(self, x):
        wide = self.up(x)
        self.was_deferred.append(isinstance(wide, DeferredTensor))
        return x + self.down(Doubled.apply(wide)).tanh()


def test_a_chain_that_reaches_a_function_is_recomputed_and_then_not_started():
    model, x = nn.Sequential(*(Fused() for _ in range(12))), torch.randn(2048, 16)
    twin = fxstruct.limit(copy.deepcopy(model), 16 * MIB)
    assert peak_bytes(lambda: twin(x).sum().backward()) <= 16 * MIB  # the wide results take 48
    fxstruct.limit(model, 16 * MIB)
    for _ in range(4):
        model(x).sum().backward()
        model.zero_grad()
        assert fxstruct.plan_of(model).measured_peak_bytes <= 16 * MIB
    assert model[5].was_deferred == [True, False, False, False]


def test_an_overrun_names_the_call_that_needed_a_whole_tensor():
    model = fxstruct.limit(nn.Linear(16, 2048), "6MiB")
    wide = model(
        torch.randn(512, 16)
    )  # first: on torch 2.14, an `apply` that was looked up earlier is an alias
    with pytest.warns(fxstruct.MemoryUseWarning, match=r"Doubled at test_identity\.py:\d+ needs it whole"):
        Doubled.apply(wide).sum().backward()


def interrupted(step, moment):
    """Run `step`, with a Ctrl-C as its Python call number `moment` begins. Return how many began."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        if count == moment:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            step()
        finally:
            sys.settrace(None)
    return count


def test_an_interrupt_at_any_moment_of_a_call_leaves_nothing_behind(monkeypatch, moments=60):
    # Python drops one that lands in a callback. pytest would keep its frames, and so the step's graph.
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: None)

    class Loss(nn.Linear):
        def forward(self, x):
            return super().forward(x).logsumexp(-1).sum()

    model, x = Loss(16, 2048), torch.randn(128, 16)
    expected = torch.autograd.grad(model(x), model.weight)
    fxstruct.limit(model, "3MiB")
    gc.collect()
    before, total = patched(), interrupted(lambda: model(x), 0)
    for moment in range(1, total, total // moments + 1):
        interrupted(lambda: model(x), moment)
        assert not torch_modes.dispatch_modes() + torch_modes.function_modes(), moment
        assert torch_autograd.top_hooks(True) is None and torch.is_grad_enabled(), moment
        assert patched() == before, moment
        assert model.weight.neg().grad_fn and not torch._C._dispatch_tls_is_dispatch_key_included("Python")
    torch.testing.assert_close(torch.autograd.grad(model(x), model.weight), expected, rtol=1e-3, atol=1e-4)


def test_a_detached_teacher_gets_no_gradient_from_the_tiles():
    student, teacher = Scorer(), Scorer()
    F.mse_loss(student.deferred(), teacher.deferred().detach()).backward()
    assert student.head.weight.grad.any() and gradients_of(teacher) == [None] * 4


def test_a_subclass_is_compiled_while_a_deferred_tensor_is_alive():
    class Tagged(torch.Tensor):
        pass

    alive, x = Scorer().deferred(), torch.randn(4).as_subclass(Tagged)
    assert type(torch.compile(lambda x: x.sin() + 1, backend="eager")(x)) is Tagged
    assert type(alive) is DeferredTensor
