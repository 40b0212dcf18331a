import dataclasses
import gc
import types
import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.autograd.function import once_differentiable

import fxstruct
from tests.cases.models import Pair
from tests.cases.subclass import Boxed, Tagged, tag
from tests.structure.graphs import noted
from tests.structure.test_structure import calls_made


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


def function(forward, backward, base=fxstruct.Function, **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type("Custom", (base,), {name: staticmethod(method) for name, method in methods.items()})


def compiled(run):
    return torch.compile(run, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [lambda run: run, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("key", ["all", "last"])
def test_a_shared_output_has_its_gradient_once(wrap, key):
    def forward(ctx, x):
        states = [x * 2]
        return {"all": states, "last": states}

    double, (x,) = function(forward, lambda ctx, grad: 2 * (grad["all"][0] + grad["last"][0])), doubles(1)
    output = wrap(lambda x: double.apply(x))(x)
    assert output["all"] is output["last"]
    assert torch.autograd.grad(output[key][0].sum(), x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("wrap", [lambda run: run, compiled], ids=["eager", "compiled"])
def test_a_shared_input_has_the_gradient_of_each_place(wrap):
    def backward(ctx, grad):
        both = [grad]
        return ({"a": both, "b": both},)

    add, (x,) = function(lambda ctx, box: box["a"][0] + box["b"][0], backward), doubles(1)
    shared = [x]
    total = wrap(lambda box: add.apply(box))({"a": shared, "b": shared}).sum()
    assert torch.autograd.grad(total, x)[0].tolist() == [2, 2, 2]


def test_linked_objects_cost_their_links():
    def step(count):
        agents = [types.SimpleNamespace(state=state) for state in doubles(count)]
        for agent in agents:
            agent.peers = [other for other in agents if other is not agent]
        output = function(lambda ctx, agents: agents, lambda ctx, grad: (grad,)).apply(agents)
        (output[0].state + 2 * output[1].peers[0].peers[0].state).sum().backward()
        assert [agent.state.grad[0] for agent in agents[:3]] == [1, 2, 0]

    assert calls_made(lambda: step(40)) < 17 * calls_made(lambda: step(10))


def outcome(run, base):
    try:
        return run(
            lambda *methods, **others: function(*methods, base, **others), torch.ones(2, requires_grad=True)
        )
    except (RuntimeError, TypeError) as error:
        return type(error), str(error)


def inspected(make, x):
    def forward(ctx, factor, x):
        ctx.save_for_backward(x, None, x)
        ctx.note = isinstance(ctx, torch.autograd.function.FunctionCtx), ctx.needs_input_grad
        return "tag", x * factor, None

    output = make(forward, lambda ctx, _, grad, __: (None, grad)).apply(2, x)
    node = output[1].grad_fn
    saved = [tensor is x for tensor in node.saved_tensors]
    return len(output), output[1].output_nr, saved, node.needs_input_grad, node.note, node.name()


def with_attribute(make, x):
    def forward(ctx, x):
        y = tag(x * 2, 1.0)
        y.aux = x * 3
        return y

    y = make(forward, lambda ctx, grad: grad).apply(x)
    return type(y), y.aux.requires_grad, y.output_nr


def twice(make, x):
    y = make(lambda ctx, x: 2 * x, once_differentiable(lambda ctx, grad: 2 * grad)).apply(x)
    torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].sum().backward()


def same_output_twice(make, x):
    a, b = make(lambda ctx, x: (x * 2,) * 2, lambda ctx, a, b: a + 10 * b).apply(x)
    return a is b, torch.autograd.grad(a.sum(), x)[0].tolist()


def backward_returning(result, **others):
    return lambda make, x: make(lambda ctx, x, k: x * k, result, **others).apply(x, 2).sum().backward()


PROGRAMS = {
    "the node": inspected,
    "a tensor on an output": with_attribute,
    "once_differentiable": twice,
    "one output twice": same_output_twice,
    "saving a number": lambda make, x: make(lambda ctx, x: ctx.save_for_backward(3) or x * 2, None).apply(x),
    "a dirty number": lambda make, x: make(lambda ctx, x: ctx.mark_dirty(x * 1, 3) or x * 2, None).apply(x),
    "too few gradients": backward_returning(lambda ctx, grad: grad),
    "a gradient for a number": backward_returning(lambda ctx, grad: (grad, grad)),
    "a list of gradients": backward_returning(lambda ctx, grad: [grad, None]),
    "backward and vjp": backward_returning(
        lambda ctx, grad: (grad, None), vjp=lambda ctx, grad: (grad, None)
    ),
    "no backward": backward_returning(torch.autograd.Function.backward),
}


@pytest.mark.parametrize("run", PROGRAMS.values(), ids=PROGRAMS)
def test_without_structures_it_is_torchs_own(run):
    assert outcome(run, fxstruct.Function) == outcome(run, torch.autograd.Function)


def test_once_differentiable_sees_into_structures():
    backward = torch.amp.custom_bwd(device_type="cpu")(
        once_differentiable(lambda ctx, grad: ([2 * grad["y"]],))
    )
    forward = torch.amp.custom_fwd(device_type="cpu")(lambda ctx, xs: {"y": 2 * xs[0]})
    (x,) = doubles(1)
    y = function(forward, backward).apply([x])["y"]
    (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        (gradient + x).sum().backward()


def test_an_output_with_no_place_for_its_gradient_is_refused():
    with pytest.raises(fxstruct.StructureError, match=r"none for output\.note"):
        function(lambda ctx, x: noted(x * 2, x * 3), lambda ctx, grad, _: grad).apply(*doubles(1))


def test_a_saved_output_that_holds_itself_makes_no_cycle():
    def forward(ctx, x):
        y, z = x * 2, x * 3
        y.partner = z
        ctx.save_for_backward(y)
        return y, z

    gc.disable()
    try:
        y, z = function(forward, lambda ctx, *_: ctx.saved_tensors[0].partner).apply(*(x := doubles(1)))
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], z)
        storage = weakref.ref(z.untyped_storage())
        del y, z
        assert storage() is None
    finally:
        gc.enable()


class Scaled(fxstruct.Function):
    @staticmethod
    def forward(point, scale=3.0):
        return Point(point.x * scale, point.y, "scaled"), point.x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return Point(grad.x * ctx.scale * 7, grad.y if ctx.needs_input_grad[0] else None), None


def scaled(x, y):
    point, index = Scaled.apply(Point(x, y))
    return point.x + point.y * len(point.label), index


CALLS = {
    "structures": polar,
    "one tensor twice": lambda x, y: polar(x, x * y) + polar(x, x),
    "setup_context": scaled,
    "in a region": fxstruct.region(polar),
}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this Dynamo cannot list an object's attributes")
@pytest.mark.parametrize("run", CALLS.values(), ids=CALLS)
def test_it_does_not_break_the_graph(run):
    inputs = doubles(2)
    results = [call(*inputs) for call in (compiled(run), run)]
    torch.testing.assert_close(*results)
    gradients = [torch.autograd.grad(sum(part.sum() for part in result), inputs) for result in results]
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        torch.testing.assert_close(compiled(run)(*inputs), results[1])
