"""`keep=` and `keep()` mean the same through every entry point."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxstruct
from tests.helpers import Layer, Stack, assert_same_training, rows, twins

aten = torch.ops.aten
ENTRIES = {
    "region": lambda model, x: model,
    "backend": lambda model, x: torch.compile(
        model, backend=fxstruct.backend(compiler="eager"), fullgraph=True
    ),
    "transform": lambda model, x: fxstruct.transform(model, (x,)),
}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
EVERYTHING = {"addmm", "gelu", ATTENTION}


class Attending(Layer):
    inline = False

    def forward(self, x):
        h = self.up(self.norm(x))[None, None]
        if self.inline:
            fxstruct.keep(h)
        return x + self.down(self.middle(F.scaled_dot_product_attention(h, h, h))[0, 0])


def recomputed(model, entry):
    plain = fxstruct.unmark(twins(model)[1])
    x = rows(64)
    run = ENTRIES[entry](model, x)
    assert_same_training(model, run, plain, x)
    loss = run(x).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    return {event.name.removeprefix("aten::") for event in profile.events()} & EVERYTHING


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("keep", "stored"),
    [
        (None, set()),
        ("matmul", {"addmm"}),
        ("attention", {ATTENTION}),
        ([aten.gelu.default, aten.addmm], {"gelu", "addmm"}),
        ("up", {"addmm"}),
        (nn.GELU, {"gelu"}),
        (lambda op: op is aten.gelu.default, {"gelu"}),
    ],
)
def test_what_is_kept_is_not_recomputed(entry, keep, stored):
    assert recomputed(fxstruct.mark(Stack(2, Attending), keep=keep), entry) == EVERYTHING - stored


@pytest.mark.parametrize("entry", ENTRIES)
def test_inline_keep(entry):
    model = fxstruct.mark(Stack(2, Attending))
    for layer in model.layers:
        layer.inline = True
    assert recomputed(model, entry) == EVERYTHING - {"addmm"}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_decorator_keeps_submodules(entry):
    @fxstruct.region(keep="up")
    class Decorated(Attending):
        pass

    assert recomputed(Stack(2, Decorated), entry) == EVERYTHING - {"addmm"}


def test_outside_a_region_keep_does_nothing():
    x = torch.ones(1)
    assert fxstruct.keep(x) is x
    with pytest.raises(fxstruct.Error, match="not a str"):
        fxstruct.keep("matmul")


@dataclasses.dataclass
class Box:
    contents: dict


@pytest.mark.parametrize("entry", ENTRIES)
def test_keep_takes_any_structure(entry):
    class Boxing(Layer):
        def forward(self, x):
            box = fxstruct.keep(Box({"hidden": [self.up(self.norm(x))]}))
            return x + self.down(self.middle(box.contents["hidden"][0]))

    assert recomputed(fxstruct.mark(Stack(2, Boxing)), entry) == {"gelu"}
