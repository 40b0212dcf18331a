import collections
import dataclasses
import types

import torch
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._structure import listed_tensors, tensors_in


@dataclasses.dataclass(slots=True)
class Box:
    content: object


def test_tensors_are_found_in_order_in_any_holder():
    a, b, c = torch.randn(3).unbind()
    value = [a, {"box": Box((b, "text"))}, collections.UserDict(x=types.SimpleNamespace(c=c)), a]
    value += [value, nn.Linear(1, 1), lambda: b]
    assert list(map(id, tensors_in(value))) == list(map(id, [a, b, c, a]))
    assert list(map(id, listed_tensors(value))) == [id(a), id(a)]


def test_depth_is_no_limit():
    value = torch.zeros(1)
    for _ in range(5000):
        value = Box(value)
    assert len(tensors_in(value)) == 1


def test_a_limit_holds_for_a_larger_batch_in_a_dataclass_with_slots():
    class Boxed(nn.Sequential):
        def forward(self, box):
            return Box(super().forward(box.content).square().mean())

    blocks = [nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(8)]
    model, large = fxstruct.limit(Boxed(*blocks), "16MiB"), Box(torch.randn(4096, 32))
    for _ in range(2):
        model(Box(torch.randn(64, 32))).content.backward()
        model.zero_grad()
    assert peak_bytes(lambda: model(large).content.backward()) <= 16 * 2**20
