"""Every way in which a rule tiles an operator gives the untiled operator's values and gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fxstruct._compat import torch_fakes
from fxstruct._tiling import propagate, rules
from fxstruct._tiling.function import EagerLauncher, run_program
from fxstruct._tiling.lowering import Lowering
from fxstruct._tiling.splits import SUM
from fxstruct._tiling.terms import ancestry, leaf

aten = torch.ops.aten

# An operand is named by its sizes. "b<c" holds indices of shape b into a dimension of size c.
CALLS = [
    ("abc c", lambda x, y: torch.addcmul(x.sin(), x, y) / 2),
    ("abc a1c", lambda x, y: torch.where(x > y, x, y).to(torch.float32).to(torch.float64)),
    ("abc b1", lambda x, y: torch.max(x, y).masked_fill(y > 0, 2.0) * torch.ones_like(x).detach()),
    ("abc", lambda x: F.gelu(x) + F.silu(x) + F.mish(x) + F.elu(x) + F.relu(x) + F.leaky_relu(x) + F.celu(x)),
    ("abc", lambda x: F.hardswish(x) + F.hardtanh(x) + F.softplus(x) + F.logsigmoid(x) + F.hardsigmoid(x)),
    ("abc", lambda x: F.softshrink(x) + F.hardshrink(x) + F.threshold(x, 0.1, 2.0) + (1 - x)),
    ("abc b", lambda x, w: F.prelu(x, w)),
    (
        "ab ab",
        lambda x, y: x.clone().copy_(y) + torch.fill(x, 2) + torch.full_like(x, 3) + torch.zeros_like(x),
    ),
    ("ab ab", lambda x, y: aten.alias(x) * torch.floor_divide(x.detach(), y.detach())),
    ("ab bc", torch.mm),
    ("c ab bc", lambda bias, x, w: torch.addmm(bias, x, w, beta=0.5, alpha=2)),
    ("a1 ab bc", torch.addmm),
    ("abc dc d", F.linear),
    ("abc acd", torch.bmm),
    ("1bd abc acd", torch.baddbmm),
    ("ab b", torch.mv),
    ("a ab b", torch.addmv),
    ("a a", torch.dot),
    ("abc dc", lambda x, y: torch.einsum("abc,dc->dab", x, y)),
    ("abc dc", lambda x, y: torch.cdist(x, y, p=1.5)),
    ("abc adc", lambda x, y: torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")),
    ("abc", lambda x: F.interpolate(x, 7, mode="linear") + F.interpolate(x, 7)),
    (
        "abcd",
        lambda x: sum(F.interpolate(x, (7, 8), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
    ),
    ("abcd", lambda x: F.interpolate(x, (7, 8), mode="bilinear", antialias=True)),
    (
        "abcd1",
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear") + F.interpolate(x, scale_factor=2),
    ),
    ("abc", lambda x: x.triu(1) + x.tril(-1) * 2),
    ("aa", torch.diag),
    ("ab", lambda x: x.t() * 2),
    ("abc", lambda x: x.transpose(-1, 0).permute(1, -1, 0) * 2),
    ("abc", lambda x: x.flatten(0, 1) * 2),
    ("abc", lambda x: x.flatten(1).unflatten(1, x.shape[1:]).unsqueeze(1).squeeze(1) * 2),
    ("abc", lambda x: x.transpose(0, 1).reshape(-1, x.size(2)) * 2),
    ("a1c b", lambda x, y: x.expand(2, -1, len(y), -1) * 2),
    ("abc", lambda x: x[:, 1:] - x[:, :-1]),
    ("abc", lambda x: x[:, -1:, ::2] * 2),
    ("abc", lambda x: x[:, 1:].flatten(0, 1).sum(-1)),
    ("abc", lambda x: x[:, -1] * x.unbind(1)[0]),
    ("abc", lambda x: x.split(1, -1)[1] * x.split([1, x.size(2) - 1], 2)[1]),
    ("abc adc", lambda x, y: torch.cat([x, y], -2)),
    ("abc abc", lambda x, y: torch.stack([x, y], 1)),
    ("abc", lambda x: F.pad(x, (0, 0, 1, 2), value=3.0)),
    ("abc", lambda x: x.flip(1) * x.roll(1, 1)),
    ("abc", lambda x: F.glu(torch.cat([x, x.cos()], 1), 1)),
    ("ab", lambda x: x + x.new_zeros(x.shape) + x.new_ones(x.shape) + x.new_full(x.shape, 2)),
    (
        "ab",
        lambda x: (
            x * torch.ones(x.shape) * torch.full(x.shape, 2) + torch.zeros(x.shape) + torch.eye(*x.shape)
        ),
    ),
    ("abc", lambda x: x.softmax(1) + x.log_softmax(1) + aten._safe_softmax(x, 1)),
    ("abc", lambda x: x.cumsum(0) + x.cumprod(0) + x.logcumsumexp(0)),
    ("abc", lambda x: x.sort(1).values[:, :2] * x.topk(2, 1).values * x.topk(2, 1).indices),
    ("abc", lambda x: x.sum()),
    ("abc", lambda x: x.sum((0, 2), keepdim=True)),
    ("abc", lambda x: x.mean(1)),
    ("abc ", lambda x, y: -(x.mean() * y - x.square().sum() / y)),
    ("abc", lambda x: x.amax(1) + x.amin(1) + x.max(1).values + x.min(1).indices + x.prod(1)),
    ("abc", lambda x: x.argmax(-1) + x.argmin(-1) + (x > 0).any(-1) + (x > 0).all(-1)),
    ("abc", lambda x: x.logsumexp((0, 2)) + torch.linalg.vector_norm(x, dim=(0, 2))),
    ("abc", lambda x: x.var(1) + x.std(1) + sum(torch.var_mean(x, 1)) + sum(torch.std_mean(x, 1))),
    ("abc c c", lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    ("abc c", lambda x, w: F.rms_norm(x, w.shape, w) + F.normalize(x, dim=-1)),
    ("abc abd<c", lambda x, i: x.gather(2, i)),
    ("ab a1<b", lambda x, i: x.scatter(1, i, 2.0)),
    ("abc d<b", lambda x, i: x.index_select(1, i)),
    ("abc da<b", lambda x, i: x[:, i]),
    ("abc d1<a 1c<b", lambda x, i, j: x[i, j - x.size(1)]),
    ("ab a<b", lambda x, i: x[torch.arange(x.size(0)), i - x.size(1)]),
    ("ab cd<a", lambda w, i: F.embedding(i, w)),
    ("ab cd<a", lambda w, i: F.embedding(i, w, padding_idx=0)),
    ("ab c<a cb", lambda x, i, y: x.index_add(0, i, y, alpha=2)),
    ("ab cb<a cb", lambda x, i, y: x.scatter_add(0, i, y)),
    ("ab cb<a cb", lambda x, i, y: x.scatter_reduce(0, i, y, "sum")),
    ("ab c<a cb", lambda x, i, y: x.index_put((i,), y, accumulate=True)),
    (
        "ab a<b b",
        lambda x, i, w: F.cross_entropy(x, i.index_fill(0, i[:1] * 0, 1), w.detach().abs(), ignore_index=0),
    ),
    ("abc ac<b", lambda x, i: F.cross_entropy(x, i, label_smoothing=0.2, reduction="sum", ignore_index=1)),
    (
        "ab ab",
        lambda x, y: F.cross_entropy(x, y.softmax(1)) + F.kl_div(x, y, reduction="sum", log_target=True),
    ),
    ("ab ab", lambda x, y: F.mse_loss(x, y) + F.smooth_l1_loss(x, y) + F.huber_loss(x, y, reduction="sum")),
    (
        "ab ab",
        lambda x, y: F.soft_margin_loss(x, y.detach()) + F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
    ),
    ("ab ab b", lambda x, y, w: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach())),
]


def operands(spec, sizes):
    def one(name):
        dims, _, bound = name.partition("<")
        shape = [sizes.get(dim, 1) for dim in dims]
        if bound:
            return torch.randint(sizes[bound], shape)
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    return [one(name) for name in spec.split(" ")]


def lowered(function, tensors):
    """The term of the result, and the tensor of each leaf."""
    fake_mode = torch_fakes.FakeTensorMode()
    fakes = [fake_mode.from_tensor(tensor) for tensor in tensors]
    leaves = [leaf(fake) for fake in fakes]
    with torch_fakes.running_on_fakes(fake_mode):
        lowering = Lowering(list(zip(fakes, leaves, strict=True)))
        result = lowering.result(lowering.run(function, fakes, {}))
    assert lowering.is_exact
    return result, dict(zip(leaves, tensors, strict=True))


def tilings(term):
    """A program for each way to tile `term`. It also tiles as much before the term as it can."""
    chain = propagate._Propagation([term], (), ())
    chain.dependent = {other for other in chain.terms if other.op is not None}
    shapes = [other.shape for other in chain.terms]
    chain.lengths = {size: size for shape in shapes for size in shape if size > 1}
    chain._outers = dict.fromkeys([1, *(size for shape in shapes for size in shape)])
    for length in chain.lengths:
        splits = [split for dim, size in enumerate(term.shape) for split in chain.splits(length, dim, size)]
        for placement in (*splits, SUM):
            if chain.strategy(term, placement, length):
                yield propagate._write([term], chain, [propagate._Draft(chain, length, {term: placement})])


def with_gradients(result, tensors):
    if not result.requires_grad:
        return result
    weights = torch.arange(result.numel(), dtype=result.dtype).reshape(result.shape).cos()
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    return result, torch.autograd.grad(result, wanted, weights, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize(
    ("spec", "function"), CALLS, ids=[f"{i}:{spec}" for i, (spec, _) in enumerate(CALLS)]
)
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(sizes=st.fixed_dictionaries({dim: st.integers(2, 6) for dim in "abcd"}), tiles=st.integers(2, 4))
def test_tiles_give_what_the_whole_operator_does(spec, function, sizes, tiles):
    tensors = operands(spec, sizes)
    result, values = lowered(function, tensors)
    expected = with_gradients(function(*tensors), tensors)
    programs = list(tilings(result))
    assert programs
    for program, inputs, _ in programs:
        (actual,) = run_program(program, [values[term] for term in inputs], {}, EagerLauncher(tiles))
        torch.testing.assert_close(with_gradients(actual, tensors), expected, rtol=1e-5, atol=1e-6)


def test_every_rule_is_tried():
    sizes = dict(zip("abcd", (2, 3, 4, 5), strict=True))
    tried = {term.name for spec, f in CALLS for term in ancestry([lowered(f, operands(spec, sizes))[0]])}
    # The first exists only on GPUs. The second is no operator, and the tests of tiled blocks try it.
    assert (rules._AXES.keys() | rules._RESIZING.keys()) - tried <= {"_fused_rms_norm", "frozen_product"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.bernoulli(x),
        lambda x: x.repeat(2, 2),
        lambda x: x.roll(1),
        lambda x: x.max(),
        torch.diagonal,
    ],
)
def test_an_operator_with_no_independent_axis_is_not_tiled(function):
    result, _ = lowered(function, [torch.randn(4, 4)])
    assert list(tilings(result)) == []
