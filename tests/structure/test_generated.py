"""Generated graphs of objects, through every boundary, against the plain model.

A longer run, which also counts the refusals: python -m tests.structure.test_generated 5000
"""

import collections
import sys
import traceback
import warnings

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

import fxstruct
from fxstruct._structure import flatten
from tests.structure.graphs import Boxed, Reversed, assert_alike, build, mix, survey, tensors_of

CPUS = ["cpu", "cpu"]


class Through(nn.Module):
    """Reads one graph of objects, and returns a part of it in a new one."""

    def __init__(self, seed):
        super().__init__()
        self.layer, self.seed = nn.Linear(3, 3), seed

    def forward(self, structure):
        hidden = self.layer(mix(structure))
        return [build(self.seed + 1, lambda index: (hidden * (index + 1)).cos()), structure[1]]


def leaf():
    return torch.randn(4, 3, dtype=torch.float64, requires_grad=True)


def example(seed, x, **options):
    return build(seed, lambda index: x * (index + 2), **options)


def gradients(result, *leaves, into_tensors=True):
    loss = mix(result, into_tensors).sum()
    if not loss.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(loss, leaves, materialize_grads=True))


def assert_same_step(run, model, seed):
    x = leaf()
    actual, expected = run(example(seed, x)), model(example(seed, x))
    assert_alike(actual, expected)
    assert_close(gradients(actual, x, model.layer.weight), gradients(expected, x, model.layer.weight))
    return actual


def transform(seed, budget=None):
    model = Through(seed).double()
    graph = fxstruct.transform(model, (example(seed, leaf()),), regions=["layer"], budget=budget)
    first, second = (survey(assert_same_step(graph, model, seed))[1] for _ in range(2))
    assert not set(map(id, first)) & set(map(id, second))
    assert len(graph._fxstruct_variants) == 1, "like inputs were traced again"


def transform_with_a_budget(seed):
    transform(seed, "1GiB")


def region(seed):
    model = Through(seed).double()
    assert_same_step(fxstruct.region(model.forward), model, seed)


def restore_outputs(seed):
    like, wanted = (build(seed, lambda _: torch.randn(2)) for _ in range(2))
    tensors = flatten(wanted)[0]
    bare = [t if isinstance(t, Boxed) else t.as_subclass(torch.Tensor) for t in tensors]
    graph = fx.symbolic_trace(lambda parts: [parts[index] for index in range(len(bare))])
    assert_alike(fxstruct.passes.restore_outputs(graph, like)(bare), wanted)


class Identity(fxstruct.Function):
    @staticmethod
    def forward(ctx, structure):
        ctx.save_for_backward(structure)
        ctx.listing = survey(structure, False)[0]
        return structure

    @staticmethod
    def backward(ctx, gradient):
        assert survey(ctx.saved_tensors[0], False)[0] == ctx.listing
        return (gradient,)


class Copies(fxstruct.Function):
    """Every tensor of the output is twice the input."""

    @staticmethod
    def forward(ctx, x, seed):
        return build(seed, lambda _: 2 * x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * sum(tensors_of(gradient, False)), None


def function(seed):
    x = leaf()
    for actual, expected in (
        (Identity.apply(example(seed, x)), example(seed, x)),
        (Copies.apply(x, seed), build(seed, lambda _: 2 * x)),
    ):
        assert survey(actual, False)[0] == survey(expected, False)[0]
        assert_close(tensors_of(actual, False), tensors_of(expected, False))
        assert_close(gradients(actual, x, into_tensors=False), gradients(expected, x, into_tensors=False))


class Passes(fxstruct.Function):
    @staticmethod
    def forward(ctx, structure):
        return structure

    @staticmethod
    def backward(ctx, gradient):
        return (gradient,)


def compiled_function(seed):
    torch.compiler.reset()
    x = leaf()
    actual = torch.compile(lambda s: Passes.apply(s), backend="aot_eager")(example(seed, x, subclasses=False))
    expected = example(seed, x, subclasses=False)
    assert_alike(actual, expected)
    assert_close(gradients(actual, x), gradients(expected, x))


def scatter_and_gather(seed):
    x = leaf()
    shards = fxstruct.scatter(example(seed, x), CPUS)
    for shard, rows in zip(shards, x.chunk(2), strict=True):
        assert_alike(shard, example(seed, rows))
    assert_alike(fxstruct.gather(shards, "cpu"), example(seed, x))


def data_parallel(seed):
    model = Through(seed).double()
    assert_same_step(fxstruct.DataParallel(model, CPUS), model, seed)


def verify(seed):
    model, x = fxstruct.region(Through(seed).double()), leaf()
    structure = example(seed, x)
    try:
        report = fxstruct.verify(model, (structure,))
    except fxstruct.Error as error:
        if "computes no gradient" not in str(error) or mix(model(structure)).requires_grad:
            raise
    else:
        assert report, str(report)
    assert_alike(structure, example(seed, x))
    assert x.grad is None and model.layer.weight.grad is None


# Each with the share of the graphs that it is given: compiling takes a second.
BOUNDARIES = {
    **dict.fromkeys(
        [transform, region, restore_outputs, function, scatter_and_gather, data_parallel, verify], 1
    ),
    **dict.fromkeys([transform_with_a_budget, compiled_function], 25),
}


def is_refused(boundary, seed):
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fxstruct.MemoryUseWarning)
        try:
            boundary(seed)
        except fxstruct.StructureError as error:
            # The one thing generated that no walk can carry: `Failure` copies its children when it is made.
            if "inside itself" not in str(error):
                raise
            return True
    return False


@pytest.mark.parametrize("boundary", BOUNDARIES, ids=lambda boundary: boundary.__name__)
def test_generated_graphs(boundary):
    seeds = range(0, 50, BOUNDARIES[boundary])
    assert sum(is_refused(boundary, seed) for seed in seeds) <= len(seeds) // 10


def test_a_compiled_function_keeps_what_a_registered_flatten_leaves_out():
    def given(x):
        pair = Reversed(x.sin(), x.cos())
        pair.link = x.exp()
        return pair

    x = leaf()
    actual = torch.compile(lambda s: Passes.apply(s), backend="aot_eager")(given(x))
    assert_alike(actual, given(x))
    assert_close(gradients(actual, x), gradients(given(x), x))


def main(count, names):
    failed = 0
    for boundary in (b for b in BOUNDARIES if b.__name__ in names or not names):
        outcomes = collections.Counter()
        for seed in range(0, count, BOUNDARIES[boundary]):
            try:
                outcomes["refused" if is_refused(boundary, seed) else "same"] += 1
            except Exception:
                outcomes["failed"] += 1
                if outcomes["failed"] <= 2:
                    print(f"{boundary.__name__}({seed}): {traceback.format_exc(limit=-3)}", flush=True)
        print(boundary.__name__, dict(outcomes), flush=True)
        failed += outcomes["failed"]
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
