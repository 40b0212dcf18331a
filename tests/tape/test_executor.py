"""A guided recording stores what it is told to, and recomputes each tensor on demand."""

import contextlib
import weakref

import torch
from torch import nn

from fxstruct._regions.label import Region, RegionCall
from fxstruct._regions.policy import SavePolicy
from fxstruct._tape import recording
from tests.helpers import OpCounts

aten = torch.ops.aten


class Keeping:
    def __init__(self, *ops):
        self.ops, self.calls, self.unpacked = ops, [], 0

    def will_store(self, op):
        return False

    def ran(self, call):
        self.calls.append((call.op, call.repeatable))
        return SavePolicy(call.op in self.ops)

    def recorded(self):
        pass

    def saved(self, tensor):
        return tensor.shape

    @contextlib.contextmanager
    def unpacking(self, token):
        self.unpacked += 1
        yield


def guided(executor):
    return recording.recorded(RegionCall(Region("model")), executor)


def replayed(loss, x, function):
    with OpCounts() as mode:
        (gradient,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(gradient, torch.autograd.grad(function(x), x)[0])
    return mode.counts


def test_replay_stops_at_what_is_kept_and_does_nothing_twice():
    def function(x):
        return nn.functional.layer_norm(x.exp().tanh().sigmoid() + 1, (2048,)).atan().sum()

    x, executor = torch.randn(4, 2048, requires_grad=True), Keeping(aten.tanh.default)
    with guided(executor):
        loss = function(x)
    counts = replayed(loss, x, function)
    assert [counts[name] for name in ("exp", "tanh", "sigmoid", "native_layer_norm")] == [1, 0, 1, 1]
    assert executor.unpacked >= 6


def test_a_checkpoint_keeps_what_is_alive_and_nothing_else():
    x = torch.randn(4, 2048, requires_grad=True)
    with guided(Keeping()) as tape:
        first = x.exp()
        second = first.tanh()
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (first, second)]
        del first
        third = second.sigmoid()
        tape.checkpoint()
        loss = third.atan().sum()
        del second, third
        assert [storage() is not None for storage in storages] == [False, True]
    counts = replayed(loss, x, lambda x: x.exp().tanh().sigmoid().atan().sum())
    assert [counts[name] for name in ("exp", "tanh", "sigmoid")] == [1, 0, 0]


def test_the_guide_is_told_what_cannot_be_repeated():
    executor = Keeping(aten.sin.default)
    with guided(executor):
        torch.randn(8, requires_grad=True).sin().mul_(2).cos().argmax()
    assert [repeatable for _, repeatable in executor.calls] == [True, True, False, True, False]
