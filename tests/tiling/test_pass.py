"""`passes.tile` on graphs from each tracer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct import passes
from tests.helpers import OpCounts
from tests.tiling import jobs
from tests.tiling.jobs import assert_same, outcome


def is_tiled(graph):
    return any(name.startswith("tiled") for name, _ in graph.named_children())


def tiled(model, inputs, **options):
    return passes.tile(fx.symbolic_trace(model), inputs, **options)


@pytest.mark.parametrize("job", jobs.JOBS)
def test_a_traced_job_keeps_its_gradients_at_other_sizes_in_less_than_its_widest_tensor(job):
    model = job(2)
    graph = tiled(model, model.inputs(), tiles=13)
    inputs = model.inputs(4, 71)
    assert_same(model, graph, inputs)
    assert peak_bytes(lambda: outcome(model, graph, inputs)) < model.widest_bytes(*inputs)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("picks", [1, 3])
def test_picks_from_a_log_softmax_have_the_plain_gradients(dim, picks):
    class Picking(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(8, 1024)

        def forward(self, x, index):
            scores = self.head(x) if dim else self.head(x).t()
            return scores.log_softmax(dim).gather(dim, index if dim else index.t()).sin().sum()

    model, inputs = Picking(), (torch.randn(256, 8), torch.randint(2, (256, picks)))
    tiled = passes.tile(fx.symbolic_trace(model), inputs)
    with torch.profiler.profile() as profile:
        outcome(model, tiled, inputs)
    assert "aten::_log_softmax_backward_data" not in {event.name for event in profile.events()}
    assert_same(model, tiled, inputs)


def test_an_exported_graph_needs_no_example_and_keeps_its_state_dict():
    model = jobs.Tied()
    inputs = model.inputs()
    graph = passes.tile(torch.export.export(model, inputs).module())
    assert is_tiled(graph) and graph.state_dict().keys() == model.state_dict().keys()
    assert_same(model, graph, inputs)


def test_a_tiled_graph_survives_pickle_and_deepcopy():
    model = jobs.Smoothed()
    inputs = model.inputs()
    graph = tiled(model, inputs)
    for twin in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert is_tiled(twin)
        torch.testing.assert_close(outcome(twin, twin, inputs), outcome(model, model, inputs))


def test_it_composes_with_the_other_passes():
    model = jobs.Messages()
    inputs = model.inputs()
    graph = passes.outline_regions(
        passes.tile(passes.mark_regions(fx.symbolic_trace(model), "layers.*"), inputs)
    )
    assert_same(model, graph, inputs)


def test_early_gradients_compute_the_head_once():
    model = jobs.Shifted()
    inputs = model.inputs()
    graph = tiled(model, inputs, tiles=3)
    with OpCounts() as ops:
        graph(*inputs).backward()
    assert ops.counts["_softmax"] == 3
    with OpCounts() as ops, torch.no_grad():
        graph(*inputs)
    assert ops.counts["_log_softmax"] == 3 and not ops.counts["_log_softmax_backward_data"]


@pytest.mark.parametrize("job", [jobs.Shifted, jobs.Preference])
def test_retained_and_second_gradients_are_right(job):
    model = job()
    inputs = model.inputs()

    def twice(run):
        loss = run(*inputs)
        first = torch.autograd.grad(3 * loss, model.head.weight, retain_graph=True)
        (again,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        return first, again, torch.autograd.grad(again.square().sum(), model.body.weight)

    torch.testing.assert_close(twice(tiled(model, inputs)), twice(model), rtol=1e-4, atol=1e-6)


def test_float16_gradients_are_found_under_the_loss_scale():
    class Faint(jobs.Shifted):
        def loss(self, logits, ids, labels):
            return super().loss(logits, ids, labels) * 1e-6

    model = Faint()
    inputs = model.inputs()
    with torch.autocast("cpu", torch.float16):
        graph = tiled(model, inputs, wider_than=1000)
        losses = graph(*inputs), model(*inputs)
    actual, expected = (torch.autograd.grad(loss * 2.0**26, model.head.weight)[0] for loss in losses)
    assert is_tiled(graph) and expected.abs().max() > 0.01
    torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-3)


def test_sixteen_bit_gradients_are_summed_in_32_bits():
    model = jobs.Shifted().bfloat16()
    inputs = model.inputs()
    exact = outcome(twin := copy.deepcopy(model).double(), twin, inputs)[1]["head.weight"]
    errors = [
        (outcome(model, run, inputs)[1]["head.weight"] - exact).norm()
        for run in (tiled(model, inputs, tiles=66), model)
    ]
    assert errors[0] < 1.1 * errors[1]


class Wide(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.up, self.finish = nn.Linear(8, 1024), finish

    def forward(self, x):
        return self.finish(self.up(x), x)


def through_a_view(wide, x):
    wide[:, 0].mul_(3)
    return wide.square().sum()


def after_its_input_changes(wide, x):
    x.mul_(2)
    return wide.detach().square().sum()


@pytest.mark.parametrize(
    "finish",
    [
        lambda wide, x: F.dropout(wide, 0.5).square().sum(),
        lambda wide, x: wide.repeat(2, 2).square().sum(),
        lambda wide, x: wide.softmax(0).softmax(1).square().sum(),
        lambda wide, x: (wide.square().sum(), wide),
        through_a_view,
        after_its_input_changes,
    ],
)
def test_a_chain_that_tiles_would_change_stays_whole(finish):
    model, x = Wide(finish), torch.randn(256, 8)
    graph = tiled(model, (x,))
    results = [(torch.manual_seed(1), run(x.clone()))[1] for run in (graph, model)]
    assert not is_tiled(graph)
    torch.testing.assert_close(*results)


def test_a_value_that_needs_every_tile_takes_a_second_pass():
    model = Wide(lambda wide, x: (wide - wide.mean(0) - wide.mean(1, True)).square().mean())
    inputs = (torch.randn(1024, 8),)
    graph = tiled(model, inputs, tiles=16)
    assert_same(model, graph, inputs)
    assert peak_bytes(lambda: outcome(model, graph, inputs)) < 4 * 1024 * 1024


def test_what_the_example_fixed_is_checked():
    model = jobs.Shifted()
    model.head.requires_grad_(False)
    inputs = model.inputs()
    graph = tiled(model, inputs)
    with pytest.raises(fxstruct.TraceError, match=r"tiled for a torch\.float32"):
        copy.deepcopy(graph).double()(*inputs)
    model.head.requires_grad_()
    with pytest.raises(fxstruct.Error, match="Set requires_grad before tiling"):
        graph(*inputs)


def test_a_graph_that_fails_on_fakes_leaves_autocast_as_it_was():
    graph = fx.Graph()
    x = graph.placeholder("x")
    entered = graph.call_function(torch.amp.autocast_mode._enter_autocast, ("cpu",))
    found = graph.call_function(torch.equal, (x, x))
    graph.call_function(torch.amp.autocast_mode._exit_autocast, (entered,))
    graph.output(found)
    with pytest.raises(fxstruct.TraceError, match="reads a tensor's data"):
        passes.tile(fx.GraphModule(nn.Module(), graph), (torch.ones(3),))
    assert not torch.is_autocast_enabled("cpu")


def test_bad_arguments_name_the_fix():
    graph = fx.symbolic_trace(jobs.Shifted())
    with pytest.raises(fxstruct.OptionError, match="Pass examples"):
        passes.tile(graph)
    with pytest.raises(fxstruct.OptionError, match="positive int"):
        passes.tile(graph, (), tiles=0)
    with pytest.raises(fxstruct.OptionError, match="Trace the model first"):
        passes.tile(jobs.Shifted())
