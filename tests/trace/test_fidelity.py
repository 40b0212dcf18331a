"""A transformed module holds on to nothing of its example, is never stale, and honours edits."""

import argparse
import contextvars
import copy
import dataclasses
import gc
import itertools
import os
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.testing import assert_close

import fxstruct
from fxstruct._structure.objects import hidden_tensors
from tests.cases.models import Pair
from tests.cases.subclass import Tagged, tag
from tests.helpers import Stack, peak, rows
from tests.structure.graphs import Apply, Batch, Plain


def leaf():
    return torch.randn(4, 3, requires_grad=True)


def with_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def closure_over(tensor):
    return lambda: tensor


INPUTS = {
    "attribute of a list": (lambda: Batch([leaf()], leaf()), lambda b: b[0] * b.mask),
    "list on a tensor": (lambda: with_attributes(leaf(), more=[leaf()]), lambda x: x * x.more[0]),
    "bound method": (lambda: Plain(leaf()).read, lambda read: read()),
    "method of a tensor": (lambda: leaf().mul, lambda times: times(2)),
    "closure": (lambda: closure_over(leaf()), lambda read: read()),
    "parameter": (
        lambda: with_attributes(nn.Parameter(leaf()), scale=3.0),
        lambda w: w * w.scale * isinstance(w, nn.Parameter),
    ),
    "strides": (lambda: torch.randn(4, 6)[:, ::2], lambda x: x * x.stride(1) * (1 + x.is_contiguous())),
    "expanded": (lambda: torch.randn(3).expand(4, 3), lambda x: x + x.stride(0)),
    "leaf": (lambda: tag(leaf().detach(), 1.0).requires_grad_(), lambda x: x * (1 + x.is_leaf)),
    "sparse": (lambda: torch.randn(4, 3).to_sparse(), lambda x: x.to_dense() * x.is_sparse),
}


@pytest.mark.parametrize(("make", "read"), INPUTS.values(), ids=INPUTS)
def test_inputs_are_inputs_and_are_traced_as_they_are(make, read):
    model, example = Apply(lambda layer, value: layer(read(value))), make()
    graph = fxstruct.transform(model, (example,))
    references = [weakref.ref(tensor) for tensor in hidden_tensors(example)]
    del example
    gc.collect()
    assert references and not any(reference() is not None for reference in references)
    value = make()
    assert_close(graph(value), model(value))
    assert len(graph._fxstruct_variants) == 1


def test_overlapping_inputs_overlap_while_traced_and_are_left_as_they_were():
    model = Apply(lambda layer, a, b: layer(a.mul_(2)) + b)
    x = torch.ones(4, 3)
    graph = fxstruct.transform(model, (x, x[:1]))
    assert x.eq(1).all() and x._version == 0
    assert_close(graph(x, x[:1]), model(y := torch.ones(4, 3), y[:1]))


def test_what_the_guards_do_not_compare_is_checked():
    model, x = Apply(lambda layer, x: layer(x) * x.is_leaf), leaf()
    with pytest.raises(fxstruct.TraceError, match="was True when traced"):
        fxstruct.transform(model, (x,))(x * 1)


SETTINGS = argparse.Namespace(temperature=1.0, nested={"table": np.ones(1)})
OPTIONS = types.ModuleType("options")
OPTIONS.factor = 1.0
HELPER_FACTOR = 1.0
LOCAL, VARIABLE, BYTES = threading.local(), contextvars.ContextVar("factor", default=1), bytearray([1])


def helper():
    return HELPER_FACTOR


class Base(nn.Module):
    inherited = 1.0


class Reader(Base):
    scale, table = 1.0, {"key": 1.0}

    def forward(self, x, weights, head, config):
        x = x * SETTINGS.temperature * float(SETTINGS.nested["table"][0]) * OPTIONS.factor * helper()
        x = x * self.scale * self.inherited * self.table["key"] * self.method() * getattr(SETTINGS, "new", 1)
        x = x * float(os.environ.get("FXSTRUCT_TEST_FACTOR", "1"))
        x = x * getattr(LOCAL, "factor", 1) * VARIABLE.get() * BYTES[0]
        return head(x * torch.from_numpy(weights) * config.gain * config.value)

    def method(self):
        return 1.0


class Config(Plain):
    gain = 1.0


CHANGES = {
    "a global's attribute": lambda patch, _: patch.setattr(SETTINGS, "temperature", 2.0),
    "a new attribute": lambda patch, _: patch.setattr(SETTINGS, "new", 2.0, raising=False),
    "a global array": lambda patch, _: SETTINGS.nested["table"].__iadd__(1),
    "a module's attribute": lambda patch, _: patch.setattr(OPTIONS, "factor", 2.0),
    "a helper's global": lambda patch, _: patch.setattr(sys.modules[__name__], "HELPER_FACTOR", 2.0),
    "a class attribute": lambda patch, _: patch.setattr(Reader, "scale", 2.0),
    "an inherited one": lambda patch, _: patch.setattr(Base, "inherited", 2.0),
    "a class's dict": lambda patch, _: patch.setitem(Reader.table, "key", 2.0),
    "a method": lambda patch, _: patch.setattr(Reader, "method", lambda self: 2.0),
    "the environment": lambda patch, _: patch.setenv("FXSTRUCT_TEST_FACTOR", "2"),
    "a thread's variable": lambda patch, _: patch.setattr(LOCAL, "factor", 2, raising=False),
    "a context's variable": lambda *_: VARIABLE.set(VARIABLE.get() + 1),
    "a buffer": lambda *_: BYTES.insert(0, BYTES[0] + 1),
    "a patched layer": lambda patch, _: patch.setattr(nn.Dropout, "forward", lambda self, x: 2 * x),
    "a layer's class": lambda _, inputs: setattr(inputs[2], "__class__", nn.Tanh),
    "a NumPy input": lambda _, inputs: inputs[1].fill(2),
    "the mode of a module that is passed": lambda _, inputs: inputs[2].train(),
    "an input's attribute": lambda _, inputs: setattr(inputs[3], "value", 2.0),
    "an input's class": lambda patch, _: patch.setattr(Config, "gain", 2.0),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_python_values_are_followed(change, monkeypatch):
    model, inputs = Reader(), (torch.ones(1), np.ones(1), nn.Dropout(1.0).eval(), Config(1.0))
    graph = fxstruct.transform(model, inputs)
    before = graph(*inputs)
    assert len(graph._fxstruct_variants) == 1
    change(monkeypatch, inputs)
    assert graph(*inputs) == model(*inputs) != before


def test_an_array_of_the_example_is_not_shared():
    example = np.ones(3, dtype=np.float32)
    graph = fxstruct.transform(Apply(lambda _, a: (torch.from_numpy(a), a[:2])), (example,))
    example.fill(5)
    for _ in range(2):
        tensor, array = graph(np.ones(3, dtype=np.float32))
        assert tensor.tolist() == [1, 1, 1] and array.tolist() == [1, 1]
        tensor += 1
        array += 1


def test_outputs_are_fresh_unless_they_are_older_than_the_call():
    Stats = dataclasses.make_dataclass("Stats", [("notes", list)])
    model = Apply(lambda layer, x, given: (layer(x), Stats([]), given.value, SETTINGS, dataclasses.MISSING))
    graph = fxstruct.transform(model, (leaf(), Plain([])))
    graph(leaf(), Plain([]))[1].notes.append("step 1")
    _, stats, value, settings, missing = graph(leaf(), given := Plain([]))
    assert (
        stats.notes == [] and value is given.value and settings is SETTINGS and missing is dataclasses.MISSING
    )


def test_a_generator_made_in_forward_starts_afresh():
    model = Apply(lambda layer, x: layer(x) * torch.rand(3, generator=torch.Generator().manual_seed(1)))
    graph, x = fxstruct.transform(model, (leaf(),)), leaf()
    assert_close([graph(x), graph(x)], [model(x)] * 2)


def test_a_python_value_that_a_function_returns_is_checked():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone(), int((x > 0).sum())

    graph = fxstruct.transform(Apply(lambda _, x: torch.mul(*Counted.apply(x))), (torch.ones(2),))
    assert graph(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(fxstruct.TraceError, match=r"result\[1\] is 2 in one and 0"):
        graph(-torch.ones(2))


MASKS, LOG = {}, []


def cached_mask(size):
    if size not in MASKS:
        MASKS[size] = torch.ones(size).cumsum(0)
    return MASKS[size]


def test_a_helper_may_fill_a_cache_but_not_keep_a_log():
    model, x = Apply(lambda layer, x: layer(x) * cached_mask(3)), leaf()
    graph = fxstruct.transform(model, (x,))
    assert not MASKS
    assert_close(graph(x), model(x))
    with pytest.raises(fxstruct.TraceError, match=r"changes LOG\[0\]"):
        fxstruct.transform(Apply(lambda layer, x: LOG.append(1) or layer(x)), (x,))
    assert not LOG


@pytest.mark.parametrize("numbers", [itertools.count(1), iter([1] * 9), (n for n in range(9))])
def test_drawing_from_an_iterator_is_refused(numbers):
    with pytest.raises(fxstruct.TraceError, match="changes numbers"):
        fxstruct.transform(Apply(lambda layer, x: layer(x) * next(numbers)), (leaf(),))


def test_an_output_that_captures_an_object_of_the_call_is_refused():
    def forward(layer, x):
        notes = []
        return layer(x), lambda: notes

    with pytest.raises(fxstruct.TraceError, match=r"output\[1\] is a function that captures an object"):
        fxstruct.transform(Apply(forward), (leaf(),))


def test_a_distribution_is_refused_with_the_fix_and_works_with_it():
    with pytest.raises(fxstruct.TraceError, match="validate_args=False"):
        fxstruct.transform(Apply(lambda layer, x: distributions.Normal(layer(x), 1.0, True)), (leaf(),))
    model, x = Apply(lambda layer, x: distributions.Normal(layer(x), 1.0, validate_args=False)), leaf()
    assert_close(fxstruct.transform(model, (leaf(),))(x).log_prob(x), model(x).log_prob(x))


def test_a_lazy_model_is_refused_and_still_works():
    model = nn.Sequential(nn.LazyLinear(3))
    with pytest.raises(fxstruct.OptionError, match=r"0\.weight is lazy"):
        fxstruct.transform(model, (leaf(),))
    assert model(leaf()).shape == (4, 3)


class Sines(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Apply(lambda layer, x: torch.sin(layer(x)))

    def forward(self, x):
        return torch.sin(self.block(x)).sum()


def edited(budget=None):
    model = Sines()
    graph = fxstruct.transform(model, (leaf(),), regions=["block"], budget=budget)
    for node in graph.graph.find_nodes(op="call_function", target=torch.sin):
        node.target = torch.cos
    graph.recompile()
    return graph, lambda x: model.block.layer(x).cos().cos().sum()


USES = {
    "a call": lambda graph, x: graph(x),
    "deepcopy": lambda graph, x: copy.deepcopy(graph)(x),
    "copy": lambda graph, x: copy.copy(graph)(x),
    "no_grad": lambda graph, x: torch.no_grad()(graph)(x),
    "eval": lambda graph, x: graph.eval()(x),
    "a repeated batch": lambda graph, x: graph(x.repeat(2, 1)) / 2,
}


@pytest.mark.parametrize("budget", [None, "1GiB"])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_edit_survives(use, budget):
    (graph, expected), x = edited(budget), leaf()
    assert_close(use(graph, x), expected(x))


def test_an_edit_that_cannot_be_carried_raises():
    graph, _ = edited()
    with pytest.raises(fxstruct.TraceError, match="has been edited, and a pickle"):
        pickle.dumps(graph)
    graph.block.function = lambda layer, x: layer(x)
    with pytest.raises(fxstruct.TraceError, match="has been edited, and this call needs another graph"):
        graph(leaf())


def test_a_copy_can_be_edited_before_it_is_called():
    model, x = Sines(), leaf()
    graph = fxstruct.transform(model, (x,))
    twin = copy.deepcopy(graph)
    twin.add_submodule("extra", nn.Tanh())
    (last,) = twin.graph.find_nodes(op="call_method", target="sum")
    with twin.graph.inserting_before(last):
        last.args = (twin.graph.call_module("extra", last.args),)
    twin.recompile()
    assert_close([twin(x), graph(x)], [model.block(x).sin().tanh().sum(), model(x)])


class Product(fxstruct.Function):
    @staticmethod
    def forward(ctx, pair):
        ctx.save_for_backward(pair)
        return {"y": pair.hidden * pair.gate}

    @staticmethod
    def backward(ctx, grad):
        (pair,) = ctx.saved_tensors
        return (Pair(grad["y"] * pair.gate, grad["y"] * pair.hidden),)


class Labelled(Stack):
    def forward(self, x):
        output = super().forward(Product.apply(Pair(x, x))["y"])
        return output._replace(hidden=tag(output.hidden[:1].clone(), 2.0))


def test_what_a_compiler_would_lose_still_fits_a_budget():
    model, x = Labelled(), rows()
    graph, budget = fxstruct.transform(model, (x,), budget="8MiB"), 8 * 2**20
    assert (type(graph(x).hidden), graph(x).hidden.gain) == (Tagged, 2.0)
    assert max(peak(model, graph, x) for _ in range(3)) <= budget < peak(model, model, x)
    gradients = [torch.autograd.grad(run(x).loss, list(model.parameters())) for run in (graph, model)]
    assert_close(*gradients)


def test_a_budget_is_planned_once_and_the_plan_shown_is_the_one_that_runs():
    model, x = Stack(), rows()
    graph = fxstruct.transform(model, (x,), budget="6MiB")
    assert all(parameter.grad is None for parameter in model.parameters())
    plans = []
    for _ in range(5):
        graph(x).loss.backward()
        model.zero_grad()
        plans.append(graph.plan)
    assert plans[-1].timeline is plans[-2].timeline
    assert fxstruct.plan_of(graph).peak_bytes == graph.plan.peak_bytes
    assert "layers" in str(graph.plan)
