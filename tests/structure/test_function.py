import dataclasses
import gc
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import fxstruct
from tests.cases.models import Pair
from tests.cases.subclass import Boxed, Tagged, tag


@dataclasses.dataclass
class Point:
    x: torch.Tensor
    y: torch.Tensor
    label: str = "p"


class Polar(fxstruct.Function):
    """Takes a dataclass, and returns a named tuple of a tensor and a dict."""

    @staticmethod
    def forward(ctx, point, scale=1.0):
        ctx.save_for_backward(point)
        ctx.scale = scale
        return Pair(scale * point.x * point.y, {"sum": point.x + point.y.square(), "label": point.label})

    @staticmethod
    def backward(ctx, product, extra):
        (point,) = ctx.saved_tensors
        product = product * ctx.scale
        return Point(product * point.y + extra["sum"], product * point.x + 2 * point.y * extra["sum"]), None


class Exp(fxstruct.Function):
    """Saves its output, whose attribute backward needs."""

    @staticmethod
    def forward(ctx, x):
        out = tag((3 * x).exp(), 3.0)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx, grad):
        (out,) = ctx.saved_tensors
        return (grad * out * out.gain).as_subclass(torch.Tensor)


def polar(x, y):
    out = Polar.apply(Point(x, y), scale=2.0)
    assert type(out) is Pair and out.gate["label"] == "p"
    return out.hidden, out.gate["sum"]


def doubles(count):
    return [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("wrap", [lambda f: f, fxstruct.region], ids=["plain", "in a region"])
@pytest.mark.parametrize(
    ("function", "count"),
    [(polar, 2), (lambda x: polar(x, x), 1), (lambda x: Exp.apply(x.sin()).as_subclass(torch.Tensor), 1)],
)
def test_first_and_second_derivatives(wrap, function, count):
    assert gradcheck(wrap(function), doubles(count))
    assert gradgradcheck(wrap(function), doubles(count))


@pytest.mark.parametrize("wrap", [lambda f: f, fxstruct.region], ids=["plain", "in a region"])
def test_under_the_backend(wrap):
    def run(x, y):
        return sum(part.sum() for part in polar(x.sin(), y.cos())) + Exp.apply(x).sum()

    inputs = doubles(2)
    compiled = torch.compile(wrap(run), backend="fxstruct", options={"compiler": "eager"})
    torch.testing.assert_close(
        torch.autograd.grad(compiled(*inputs), inputs), torch.autograd.grad(run(*inputs), inputs)
    )


def test_a_saved_output_makes_no_cycle():
    gc.disable()
    try:
        out = Exp.apply(*doubles(1))
        assert (type(out), out.gain, out.grad_fn.name()) == (Tagged, 3.0, "ExpBackward")
        storage = weakref.ref(out.untyped_storage())
        del out
        assert storage() is None
    finally:
        gc.enable()


def test_wrappers_and_what_needs_a_gradient():
    seen = []

    class Probe(fxstruct.Function):
        @staticmethod
        def forward(boxed, weights):
            return weights[0] * 2

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0], None)

        @staticmethod
        def backward(ctx, grad):
            seen.extend([ctx.saved_tensors[0].unit, ctx.saved_tensors[1], ctx.needs_input_grad])
            return None, [grad * 2, None]

    weight = torch.ones(2, requires_grad=True)
    Probe.apply(Boxed(torch.ones(2), "volt"), [weight, torch.ones(2)]).sum().backward()
    assert seen == ["volt", None, (False, True)] and weight.grad.tolist() == [2, 2]


def test_forward_mode():
    class Square(fxstruct.Function):
        @staticmethod
        def forward(ctx, box):
            ctx.save_for_forward(box)
            return {"y": box["x"].square()}

        @staticmethod
        def jvp(ctx, tangent):
            return {"y": 2 * ctx.saved_tensors[0]["x"] * tangent["x"]}

    assert gradcheck(
        lambda x: Square.apply({"x": x})["y"],
        doubles(1),
        check_forward_ad=True,
        check_backward_ad=False,
        check_batched_grad=False,
        check_undefined_grad=False,
    )


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda g: (g, None), "is a Tensor, but belongs to a Point"),
        (lambda g: ({"z": g}, None), r"has \['z'\]"),
        (lambda g: (None,), "returned 1 entries"),
    ],
)
def test_a_gradient_of_the_wrong_structure_is_named(wrong, message):
    class Wrong(Polar):
        @staticmethod
        def backward(ctx, product, extra):
            return wrong(product)

    with pytest.raises(fxstruct.StructureError, match=message):
        Wrong.apply(Point(*doubles(2)), 1.0).hidden.sum().backward()
