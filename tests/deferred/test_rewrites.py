"""Calls that are tiled by way of equal ones give the plain values, and make no tensor of the whole width."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fxstruct._tiling.deferred import deferring
from fxstruct._tiling.function import EagerLauncher

BATCH, LENGTH, WIDTH, CLASSES = 4, 64, 8, 256
LOGITS = 4 * BATCH * LENGTH * CLASSES


class Largest(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
        return result


def largest_in(program, head=None):
    """The most bytes in one tensor, once values, gradients and the generator match the plain run's."""
    head, x = head or nn.Linear(WIDTH, CLASSES), torch.randn(BATCH, LENGTH, WIDTH, requires_grad=True)
    labels = torch.randint(1, CLASSES, (BATCH, LENGTH))

    def outcome(loss):
        trained = [x, *(weight for weight in head.parameters() if weight.requires_grad)]
        return loss, torch.autograd.grad(loss, trained, materialize_grads=True), torch.rand(1)

    torch.manual_seed(1)
    expected = outcome(program(head, x, labels))
    torch.manual_seed(1)
    with Largest() as largest:
        with deferring(LOGITS // 4, EagerLauncher(8)):
            loss = program(head, x, labels)
        found = outcome(loss)
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5, equal_nan=True)
    return largest.nbytes


def shifted_and_masked(head, x, labels):
    mask = labels[:, 1:] > 20
    return F.cross_entropy(head(x).float()[:, :-1][mask], labels[:, 1:][mask])


def masked_after_a_softmax(head, x, labels):
    logs = (head(x) * x[..., :1]).transpose(0, 1).log_softmax(-1)
    return F.nll_loss(logs[labels.t() > 20, :], labels.t()[labels.t() > 20])


def masked_when_flat(head, x, labels):
    labels = labels.flatten()
    return F.cross_entropy(head(x).view(-1, CLASSES)[labels > 20], labels[labels > 20])


def masked_by_nothing(head, x, labels):
    return F.cross_entropy(head(x)[labels < 0], labels[labels < 0], reduction="sum")


def masked_by_example(head, x, labels):
    return head(x)[torch.tensor([True, False, True, True])].logsumexp(-1).mean()


def last_of_each_row(head, x, labels):
    return F.cross_entropy(head(x)[torch.arange(BATCH), -(labels[:, 0] % LENGTH) - 1], labels[:, 0])


def selected_twice(head, x, labels):
    return head(x.flatten(0, 1)).index_select(0, labels.flatten() // 2).tanh().mean()


def entropy_in_chunks(head, x, labels):
    logits = head(x)
    with torch.no_grad():
        chunks = logits[:, :-1].reshape(-1, CLASSES).split(64)
        entropy = torch.cat([(chunk.softmax(-1) * chunk.log_softmax(-1)).sum(-1) for chunk in chunks])
    return F.cross_entropy(logits.mT, labels) * entropy.mean()


def nearest(head, x, labels):
    return torch.cdist(x.flatten(0, 1), head.weight).min(1).values.mean()


def nearest_in_batches(head, x, labels):
    return torch.cdist(x, head.weight, p=1).amin(-1).mean()


def resized(mode):
    def program(head, x, labels):
        logits = F.interpolate(x.view(8, 16, 4, 4), (32, 16), mode=mode)
        return F.cross_entropy(logits, (labels.view(8, 32, 1) % 16).expand(-1, -1, 16), ignore_index=3)

    return program


def ctc(head, x, labels):
    logs = head(x).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(logs, labels[:, :12] % 5 + 1, [64, 50, 3, 64], [12, 7, 9, 0], zero_infinity=True)


def ctc_of_joined_targets_without_a_softmax(head, x, labels):
    lengths = torch.tensor([64, 50, 30, 64]), torch.tensor([5, 7, 1, 3])
    return F.ctc_loss(head(x).transpose(0, 1) - 6, labels[0, :16], *lengths, blank=0, reduction="none").sum()


def dropped(head, x, labels):
    return (F.dropout(head(x).softmax(-1), 0.3) @ head.weight).square().sum()


def dropped_in_place(head, x, labels):
    return (F.dropout(head(x).tanh() * 2, p=0.3, inplace=True) @ head.weight).square().mean()


def pairs(x):
    return x.flatten(0, 1) @ x.flatten(0, 1).t()


def signed_by_an_identity(head, x, labels):
    signs = 2 * torch.eye(CLASSES) - torch.ones(CLASSES, CLASSES)
    return -F.logsigmoid(signs * pairs(x)).mean()


def causal(head, x, labels):
    mask = torch.full((CLASSES, CLASSES), -torch.inf).triu(1)
    return ((pairs(x) + mask).softmax(-1) @ x.flatten(0, 1)).square().mean()


def without_the_diagonal(head, x, labels):
    scores = pairs(x)
    scores.fill_diagonal_(-torch.inf)
    return F.cross_entropy(scores, torch.arange(CLASSES).roll(1))


def on_the_diagonal(head, x, labels):
    return pairs(x).log_softmax(1).diag().mean()


def same_labels(head, x, labels):
    same = (labels.view(-1, 1) == labels.view(1, -1)).float()
    return (pairs(x).log_softmax(1) * same).sum(1).mean()


def one_hot(head, x, labels):
    return (F.one_hot(labels, CLASSES) * head(x).log_softmax(-1)).sum(-1).mean()


@pytest.mark.parametrize(
    "program",
    [
        shifted_and_masked, masked_after_a_softmax, masked_when_flat, masked_by_nothing, masked_by_example,
        last_of_each_row, selected_twice, entropy_in_chunks, nearest, nearest_in_batches,
        *map(resized, ("bilinear", "nearest")), ctc, ctc_of_joined_targets_without_a_softmax, dropped,
        dropped_in_place, signed_by_an_identity, causal,
        without_the_diagonal, on_the_diagonal, same_labels, one_hot,
    ],
)  # fmt: skip
def test_nothing_is_as_large_as_the_logits(program):
    assert largest_in(program) <= LOGITS // 4


def test_rows_that_depend_on_each_other_are_picked_from_all_of_them():
    largest_in(lambda head, x, labels: head(x).cumsum(1)[labels > 20].square().mean())
    largest_in(lambda head, x, labels: (x @ x.mT)[labels > 20].square().mean())


@pytest.mark.parametrize(
    "program",
    [
        lambda logits: logits[torch.tensor([0]), torch.tensor([LENGTH])],
        lambda logits: logits[torch.ones(BATCH, LENGTH - 1, dtype=torch.bool)],
        lambda logits: F.one_hot(torch.full((BATCH, LENGTH), CLASSES), CLASSES),
    ],
)
def test_an_index_out_of_range_still_raises(program):
    with deferring(LOGITS // 4, EagerLauncher(8)), pytest.raises((IndexError, RuntimeError)):
        program(nn.Linear(WIDTH, CLASSES)(torch.randn(BATCH, LENGTH, WIDTH)))


class Quantized(torch.Tensor):
    """Integers with a scale for each row. It may round activations too."""

    def __new__(cls, weight, rounds):
        self = torch.Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype)
        self.scale, self.rounds = weight.abs().amax(1) / 127, rounds
        self.integers = (weight / self.scale.unsqueeze(1)).round().to(torch.int8)
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})
        x, self, _ = args + (None,) * (3 - len(args))
        return (x + (x.round() - x).detach() if self.rounds else x) @ self.integers.float().t() * self.scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(op)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_quantized_head_is_tiled_unless_it_changes_the_activations(rounds):
    weight = Quantized(torch.randn(CLASSES, WIDTH), rounds)
    largest = largest_in(lambda head, x, labels: F.cross_entropy(F.linear(x, weight).mT, labels))
    assert (largest < LOGITS) != rounds
