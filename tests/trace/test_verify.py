import collections
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from tests.cases.harness import Snapshot, differences, gradients
from tests.cases.subclass import tag
from tests.helpers import Layer, Stack, llama, rows, stateful_layer, step, tokens
from tests.structure.graphs import Apply, Batch

_calls = itertools.count()


@torch.library.custom_op("fxstruct_tests::impure", mutates_args=(), tags=(torch.Tag.pointwise,))
def impure(x: torch.Tensor) -> torch.Tensor:
    """Breaks its promise to be pure: it gives another result during backward."""
    return x + (torch._C._current_autograd_node() is not None)


impure.register_autograd(lambda ctx, grad: grad)
impure.register_fake(torch.empty_like)


class Impure(nn.Module):
    def forward(self, x):
        return impure(x)


def test_a_sound_model_passes_and_is_left_as_it_was():
    model, x = fxstruct.mark(Stack(2, stateful_layer)), rows(8).requires_grad_()
    step(model, x)

    def state():
        return Snapshot(
            weights=model.state_dict(), gradients=gradients(model, (x,), {}), random=torch.get_rng_state()
        )

    before = state()
    report = fxstruct.verify(model, (x,))
    assert report and report.regions == ("layers.0", "layers.1") and "match" in str(report)
    assert not differences(before, state())


def test_the_first_region_that_differs_is_named():
    model = Stack(4)
    model.layers[1], model.layers[3] = Layer(Impure()), Layer(Impure())
    report = fxstruct.verify(fxstruct.mark(model), (rows(8),))
    assert not report and report.region == "layers.1"
    assert "gradient of layers.1.down.weight is off" in "\n".join(report.differences)


def test_a_model_that_is_not_repeatable_blames_no_region():
    model = fxstruct.mark(Stack(2))
    model.register_forward_pre_hook(lambda module, args: args[0] + next(_calls))
    report = fxstruct.verify(model, (rows(8),))
    assert not report and report.region is None and "differs from itself" in str(report)


def test_a_model_without_regions_is_refused():
    with pytest.raises(fxstruct.Error, match="No region ran"):
        fxstruct.verify(Stack(1), (rows(2),))


def leaf():
    return torch.randn(4, 3, requires_grad=True)


def wrong_for(pick):
    """A marked model whose only wrong gradient is that of `pick(model, x)`."""
    model = fxstruct.region(Apply(lambda layer, x: impure(pick(model, x)).sin() + layer(torch.ones(3))))
    return model


OUTER = nn.Linear(3, 3)
GRADIENTS = {
    "a leaf input": (leaf, lambda _, x: x),
    "a computed input": (lambda: leaf() * 1, lambda _, x: x),
    "a subclass input": (lambda: tag(leaf(), 1.0), lambda _, x: x),
    "an attribute of an input": (lambda: Batch([], leaf() * 1), lambda _, x: x.mask),
    "a parameter of another module": (leaf, lambda *_: OUTER.bias),
    "a computed attribute": (leaf, lambda model, _: model.memory),
}


@pytest.mark.parametrize(("make", "pick"), GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_gradient_is_compared_and_none_is_kept(make, pick, mode):
    model, x = wrong_for(pick), make()
    model.memory = OUTER(leaf()).tanh()
    with mode():
        report = fxstruct.verify(model, (x,))
    assert not report and report.differences[0].startswith("gradient of")
    assert all(parameter.grad is None for parameter in (*OUTER.parameters(), *model.parameters()))
    torch.autograd.grad(model.memory.sum(), OUTER.weight)  # its graph is whole


def test_a_loss_that_is_left_on_the_model_is_compared():
    def forward(layer, x):
        model.auxiliary = impure(layer(x)).sin().sum()
        return x * 2

    model = fxstruct.region(Apply(forward))
    assert not fxstruct.verify(model, (leaf(),)) and not hasattr(model, "auxiliary")


def test_it_does_not_pass_without_a_gradient():
    model = fxstruct.region(Apply(lambda layer, x: layer(x).argmax()))
    with pytest.raises(fxstruct.Error, match="computes no gradient"):
        fxstruct.verify(model, (leaf(),))


def test_hooks_optimizers_and_frozen_gradients_are_left_alone():
    model, calls = fxstruct.region(Apply(lambda layer, x: layer(x).sin())), []
    model(leaf()).sum().backward()
    frozen, optimizer = model.layer.bias.requires_grad_(False).grad, torch.optim.Adam([model.layer.weight])
    model.layer.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model.layer.weight.register_hook(calls.append)
    assert fxstruct.verify(model, (leaf(),))
    assert model.layer.bias.grad is frozen and not optimizer.state and not calls
    model(leaf()).sum().backward()
    assert optimizer.state and len(calls) == 1


def test_a_buffer_that_took_a_history_is_given_back_without_it():
    model = fxstruct.region(Apply(lambda layer, x: model.total.add_(layer(x)).sin()))
    model.register_buffer("total", torch.zeros(4, 3))
    assert fxstruct.verify(model, (leaf(),))
    assert not model.total.requires_grad and not model.total.any()


def test_a_reentrant_checkpoint_beside_a_region():
    inner = fxstruct.region(nn.Sequential(nn.Linear(3, 3), Impure(), nn.GELU()))
    model = Apply(lambda layer, x: inner(checkpoint(layer, x, use_reentrant=True)))
    assert not fxstruct.verify(model, (leaf(),))
    assert all(parameter.grad is None for parameter in (*inner.parameters(), *model.parameters()))


OUTPUTS = {
    "jagged": lambda y: torch.nested.nested_tensor_from_jagged(y, torch.tensor([0, 1, 4])),
    "a new lambda": lambda y: collections.defaultdict(lambda: 0, y=y),
    "sparse": lambda y: y.to_sparse(),
    "complex": lambda y: torch.complex(y, y.cos()),
    "an array": lambda y: (y, np.arange(3)),
}


@pytest.mark.parametrize("wrap", OUTPUTS.values(), ids=OUTPUTS)
def test_no_false_alarm_and_no_miss(wrap):
    assert fxstruct.verify(fxstruct.region(Apply(lambda layer, x: wrap(layer(x).sin()))), (leaf(),))
    assert not fxstruct.verify(
        fxstruct.region(Apply(lambda layer, x: wrap(impure(layer(x)).sin()))), (leaf(),)
    )


def test_a_lazy_model_is_refused_and_still_works():
    model = fxstruct.region(nn.Sequential(nn.LazyLinear(3), nn.Tanh()))
    with pytest.raises(fxstruct.OptionError, match="Call the model once before verify"):
        fxstruct.verify(model, (leaf(),))
    model(leaf())
    assert fxstruct.verify(model, (leaf(),))


SPARSE_WRITES = {
    "scale": lambda table: table.mul_(2),
    "values": lambda table: table.values().add_(1),
    "new entries": lambda table: table.add_(torch.ones(4, 4).to_sparse(layout=table.layout)),
    "clear": lambda table: table.zero_(),
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("write", SPARSE_WRITES)
def test_a_sparse_buffer_that_the_model_writes_is_put_back(write, layout):
    class Counting(nn.Linear):
        def forward(self, x):
            SPARSE_WRITES[write](self.table)
            return super().forward(x @ self.table.to_dense()).sin()

    model = Counting(4, 4)
    model.register_buffer("table", table := torch.eye(4).to_sparse(layout=layout))
    assert fxstruct.verify(fxstruct.region(model), (torch.randn(2, 4),))
    assert model.table is table and table.values().numel() == 4
    assert torch.equal(table.to_dense(), torch.eye(4))


def under(way, model, budget):
    if way == "limit":
        return fxstruct.limit(model, budget)
    return torch.compile(model, backend=fxstruct.backend(budget=budget, compiler="eager"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_limited_llama_passes_with_recomputed_blocks_and_a_tiled_head(dtype):
    model = fxstruct.limit(llama(3, 4096, use_cache=False).to(dtype), 500_000 * dtype.itemsize)
    report = fxstruct.verify(model, (), tokens(2, 128, 4096))
    assert report, str(report)
    assert report.steps[0] == "profiling" and report.steps[-1] == "planned"
    assert report.plan.tiled and any("layers." in module for module in report.plan.work.recomputed)


@pytest.mark.parametrize("way", ["limit", "backend"])
def test_a_model_keeps_its_plan_and_its_gradients(way):
    model, x = Stack(3, stateful_layer), rows(256)
    run = under(way, model, 0.6)
    for _ in range(3):
        step(run, x)

    def state():
        return Snapshot(
            weights=model.state_dict(), gradients=gradients(model, (), {}), random=torch.get_rng_state()
        )

    before, plan = state(), fxstruct.plan_of(run)
    report = fxstruct.verify(run, (x,), budget="min")
    assert report and report.steps[-1] == "planned" and report.plan.timeline is not plan.timeline
    assert not differences(before, state()) and fxstruct.plan_of(run).timeline is plan.timeline
    step(run, x)
    assert fxstruct.plan_of(run).timeline is plan.timeline


@pytest.mark.parametrize("way", ["limit", "backend"])
def test_the_step_and_the_block_that_differ_are_named(way):
    model = Stack(4)
    model.layers[2] = Layer(Impure())
    report = fxstruct.verify(under(way, model, "min"), (rows(256),))
    assert not report and report.region.endswith("layers.2") and "profiling step differs" in str(report)
    assert "layers.2.down.weight is off" in report.differences[0]


def test_a_transform_with_a_budget_is_verified_and_gets_no_plan_from_it():
    graph = fxstruct.transform(Stack(3), (rows(256),), budget="min")
    report = fxstruct.verify(graph, (rows(256),))
    assert report and report.steps[-1] == "planned" and report.plan.work.recomputed
    step(graph, rows(256))
    assert fxstruct.plan_of(graph).is_profiling


def test_a_batch_that_needs_no_plan_is_pointed_out():
    model = fxstruct.limit(Stack(3), "1GiB")
    assert "nothing recomputed" in str(fxstruct.verify(model, (rows(256),)))
    assert "nothing recomputed" not in str(fxstruct.verify(model, (rows(256),), budget=0.5))
    with pytest.raises(fxstruct.Error, match="no plan yet"):
        fxstruct.plan_of(model)
    with pytest.raises(fxstruct.OptionError, match="neither ran"):
        fxstruct.verify(fxstruct.mark(Stack(2)), (rows(8),), budget=0.5)


def test_a_plain_step_that_does_not_fit_gives_the_share_to_pass():
    def run_out(*_):
        raise torch.OutOfMemoryError

    model = fxstruct.limit(Stack(3), "min")
    step(model, rows(256))
    plan = fxstruct.plan_of(model)
    model.layers[1].register_forward_hook(run_out)
    share = plan.peak_bytes / plan.baseline_peak_bytes
    with pytest.raises(fxstruct.Error, match=f"smaller batch.*budget={share:.2f}"):
        fxstruct.verify(model, (rows(256),))


def test_a_gradient_that_is_only_rounding_is_no_alarm_under_autocast():
    model = fxstruct.limit(llama(2, 4096, use_cache=False, attention_bias=True), "1MiB")
    with torch.autocast("cpu", torch.bfloat16):
        report = fxstruct.verify(model, (), tokens(1, 128, 4096))
    assert report and report.plan.tiled, str(report)
