"""Small random models, and the comparison of one with its plain twin.

python -m tests.programs 20000
python -m tests.programs 20000 region limit   # only the share of these entry points
"""

import contextlib
import copy
import dataclasses
import gc
import sys
import traceback
import warnings
from collections import Counter
from unittest import mock

import torch
import torch._inductor.config
import torch.nn.functional as F
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import fxstruct
from benchmarks.meter import peak_bytes
from fxstruct._tape import memory
from fxstruct._tiling.deferred.mode import deferring
from fxstruct._tiling.function import EagerLauncher
from tests.cases.harness import Snapshot, differences, tensors
from tests.cases.models import Pair
from tests.cases.subclass import Boxed, GainedProduct, tag
from tests.tape.late_link import offloading_on_cpu

SIZE, WIDENING = 4, 16
LIMITED_SIZE = 32  # so that activations, and not scalars and generator states, set the peak


@dataclasses.dataclass
class Holder:
    first: torch.Tensor
    rest: dict


def write_slice(block, a, b):
    out = a.clone()
    out[:2] = b[-2:]
    return out


def write_through_view(block, a, b):
    out = a * 2
    out.t()[1].mul_(3).add_(b[0])
    return out


def moving_average(block, a, b):
    centred = a - block.mean
    block.mean.lerp_(b.detach().mean(0), 0.25)
    return centred


def wrapped(block, a, b):
    return (Boxed(a.detach(), "m") * 2).inner * b


@torch.library.custom_op("programs::bend", mutates_args=())
def bend(x: torch.Tensor, noisy: bool) -> torch.Tensor:
    """It has no tags, whether it draws or not."""
    return (x.tanh() + torch.rand(len(x)) if noisy else x.tanh()).contiguous()


bend.register_fake(lambda x, noisy: x.new_empty(x.shape))
bend.register_autograd(
    lambda ctx, grad: (grad / ctx.saved_tensors[0].cosh().square(), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


def resize(block, a, b):
    grown = torch.mul(a.detach().contiguous(), 2, out=a.new_empty(0))
    return grown.resize_(2 * len(a), len(a))[: len(a)] * b.sin()


def route(block, a, b):
    weights, experts = (a + block.ramp).topk(2)
    return (b[experts] * weights.softmax(-1)[..., None]).sum(1)[(b - block.ramp)[:, 0].argsort()]


def queue(block, a, b):
    older = block.queue[2 : 2 + len(a)] + a
    block.queue[3] = b.detach()[0]
    block.queue.index_copy_(0, torch.arange(1, 3), a.detach()[:2])
    return older.sin() + block.queue[: len(a)]


def tiled_loss(block, a, b):
    return b * F.cross_entropy(F.linear(a, block.wide), torch.arange(len(a)))


OPERATIONS = {
    "linear": lambda block, a, b: block.linear(a),
    "shared": lambda block, a, b: block.shared(a),
    "matmul": lambda block, a, b: (a @ b).tanh(),
    "add": lambda block, a, b: a + b,
    "multiply": lambda block, a, b: a * b.sin(),
    "softmax": lambda block, a, b: a.softmax(-1),
    "layer norm": lambda block, a, b: F.layer_norm(a + block.ramp, (len(a),), eps=0.1),
    "batch norm": lambda block, a, b: block.norm(a),
    "dropout": lambda block, a, b: F.dropout(a, 0.5),
    "noise": lambda block, a, b: a * torch.rand(len(a)),
    "transpose": lambda block, a, b: a.t(),
    "expand": lambda block, a, b: a[1:2].expand(a.shape),
    "reshape": lambda block, a, b: a.t().reshape(-1).view(a.shape),
    "detach": lambda block, a, b: a.detach() + b,
    "in place": lambda block, a, b: (a + 1).mul_(0.5).relu_(),
    "write slice": write_slice,
    "write through view": write_through_view,
    "split": lambda block, a, b: torch.cat([a.chunk(2)[1], b.split(len(b) // 2)[0]]),
    "var_mean": lambda block, a, b: b * sum(torch.var_mean(a, 0)).tanh(),
    "sort": lambda block, a, b: (a + block.ramp).sort(-1).values,
    "function": lambda block, a, b: GainedProduct.apply(a.tanh(), b),
    "subclass": lambda block, a, b: GainedProduct.apply(tag(a.sin(), 2.0), b).as_subclass(torch.Tensor),
    "wrapper": wrapped,
    "moving average": moving_average,
    "custom": lambda block, a, b: bend(a, False),
    "custom noise": lambda block, a, b: bend(a, True).sin(),
    "resize": resize,
    "route": route,
    "queue": queue,
    "recurrent": lambda block, a, b: block.lstm(a)[0],
    "tiled loss": tiled_loss,
    "tiled mlp": lambda block, a, b: F.gelu(F.linear(a, block.wide)) @ block.wide,
    "keep": lambda block, a, b: fxstruct.keep(a.cos()),
}
SHAPES = {
    "tuple": (lambda a, b: (a, b), lambda out: out),
    "named": (Pair, lambda out: (out.hidden, out.gate)),
    "nested": (lambda a, b: Holder(a, {"b": [b], "note": None}), lambda out: (out.first, out.rest["b"][0])),
}


class Block(nn.Module):
    """Runs instructions on a growing list of square matrices. An instruction may be another block."""

    def __init__(self, program, shared):
        super().__init__()
        self.instructions, self.shape, self.marked = program
        size = shared.in_features
        self.linear, self.shared, self.norm = nn.Linear(size, size), shared, nn.BatchNorm1d(size, eps=0.1)
        self.register_buffer("mean", torch.randn(size))
        self.register_buffer("ramp", torch.randn(size, size))
        self.register_buffer("queue", torch.randn(WIDENING * size, size))
        self.wide = nn.Parameter(torch.randn(WIDENING * size, size) / size)
        if any(op == "recurrent" for op, _, _ in self.instructions):
            self.lstm = nn.LSTM(size, size)
        inner = {
            str(i): Block(op, shared)
            for i, (op, _, _) in enumerate(self.instructions)
            if not isinstance(op, str)
        }
        self.inner = nn.ModuleDict(inner)

    def forward(self, first, second):
        values = [first, self.linear(second)]
        drawn = []  # these reach the output, since torch.compile alone drops a draw that does not
        for index, (op, left, right) in enumerate(self.instructions):
            a, b = values[-1 - left % len(values)], values[-1 - right % len(values)]
            if isinstance(op, str):
                values.append(OPERATIONS[op](self, a, b))
            else:
                block = self.inner[str(index)]
                values += SHAPES[block.shape][1](block(a, b))
            if not isinstance(op, str) or op in ("dropout", "noise", "custom noise"):
                drawn.append(values[-1].tanh())
        return SHAPES[self.shape][0](values[-1], sum(drawn, values[1] + values[-2]))


def blocks(operations):
    instructions = st.lists(
        st.tuples(operations, st.integers(0, 2), st.integers(0, 5)), min_size=2, max_size=6
    )
    return st.tuples(
        instructions.map(tuple), st.sampled_from(list(SHAPES)), st.sampled_from([True, True, False])
    )


names = st.sampled_from(list(OPERATIONS))
programs = blocks(st.one_of(names, blocks(st.one_of(names, names, names, blocks(names)))))
deep_programs = blocks(blocks(names))  # the shortest programs save too little for a budget to bite
COMPILERS = ("eager", "inductor")
LIMITS = ("limit", "limit over regions")
budgets = st.one_of(st.none(), st.just("min"), st.floats(0.5, 1.0))
BUDGETS = dict.fromkeys((*COMPILERS, "limit over regions"), budgets)
BUDGETS["limit"] = st.one_of(st.just("min"), st.floats(0.5, 0.9))
SLACK = "same, under a budget that did not lower the peak"


def loss_of(outputs):
    return sum(output.sin().sum() / (i + 1) for i, output in enumerate(tensors(outputs)))


def peak_of(model, inputs):
    """The allocator's peak over one more step."""
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    model.zero_grad()
    return peak_bytes(lambda: loss_of(model(*leaves)).backward(), "cpu")


def observe(model, run, inputs):
    torch.manual_seed(1)
    seen = []
    for _ in range(2):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        model.zero_grad()
        outputs = run(*leaves)
        loss_of(outputs).backward()
        # Compiled, a tensor that reaches the output only through detach gets zeros for a gradient.
        gradients = [
            torch.zeros_like(t) if t.grad is None else t.grad.contiguous()
            for t in (*leaves, *model.parameters())
        ]
        values = [output.detach().contiguous().clone() for output in tensors(outputs)]
        seen.append(
            Snapshot(
                kind=type(outputs),
                values=values,
                gradients=[g.clone() for g in gradients],
                state=[*model.buffers()],
            )
        )
    return Snapshot(steps=seen, random=torch.get_rng_state())


def enter(model, inputs, entry, budget):
    if entry == "transform":
        return fxstruct.transform(model, tuple(tensor.clone().requires_grad_() for tensor in inputs))
    if entry in COMPILERS:
        return torch.compile(model, backend=fxstruct.backend(budget=budget, compiler=entry))
    if entry == "deferred":
        return deferring(WIDENING * SIZE**2, EagerLauncher(2))(model)
    return fxstruct.limit(model, budget or "1GiB") if entry in LIMITS else model


def check(program, entry, budget):
    """Compare one program through one entry point with the plain model. Returns how it went."""
    torch.manual_seed(0)
    if entry in COMPILERS:
        torch.compiler.reset()
    size = LIMITED_SIZE if entry == "limit" else SIZE
    plain = Block(program, nn.Linear(size, size)).double()
    inputs = tuple(torch.randn(2, size, size, dtype=torch.float64))
    model = copy.deepcopy(plain)
    for block in model.modules():
        if getattr(block, "marked", False) and entry != "limit":
            fxstruct.region(block, offload=entry == "offload")
    nudged = copy.deepcopy(plain)
    expected = observe(plain, plain, inputs)
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(warnings.catch_warnings(action="ignore"))
        contexts.enter_context(torch._inductor.config.patch(fallback_random=True))
        if len(program[0]) % 2:  # as if its tensors were too large to be copied
            contexts.enter_context(mock.patch.multiple(memory, COPIED_BYTES=0, COPIED_VECTOR_BYTES=0))
        if entry == "offload":
            contexts.enter_context(offloading_on_cpu())
        try:
            found = differences(expected, observe(model, enter(model, inputs, entry, budget), inputs))
        except fxstruct.TraceError:
            return "transform refuses it"
        except fxstruct.BudgetError:
            return "budget too low"
        except KeyError as error:
            if "recompilation_reason_for_no_tensor_aliasing_guard" not in str(
                traceback.format_exception(error)
            ):
                raise
            return "Dynamo fails to word its reason for recompiling"
    if found and differences(expected, observe(nudged, nudged, [x.nextafter(2 * x) for x in inputs])):
        return "the plain model differs too, if its inputs change in the last bit"
    assert not found, found
    if entry == "limit":
        with warnings.catch_warnings(action="ignore"):
            return "same" if peak_of(model, inputs) < peak_of(plain, inputs) else SLACK
    return "same"


def explore(count, entry, start=0, progress=0):
    outcomes = Counter()

    @seed(start)
    @settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck), **_PHASES
    )
    @given(deep_programs if entry == "limit" else programs, BUDGETS.get(entry, st.none()))
    def run(program, budget):
        outcomes[check(program, entry, budget)] += 1
        if progress and outcomes.total() % progress == 0:
            print(entry, "so far", dict(outcomes), flush=True)

    gc.freeze()  # each measurement of a peak first collects garbage, which is slow with torch's whole heap
    try:
        run()
    finally:
        gc.unfreeze()
    return outcomes


_PHASES = {"phases": ["generate"]}  # shrinking a failure would take thousands of compiles
SHARES = {
    "region": 0.4, "offload": 0.15, "limit": 0.1, "limit over regions": 0.05, "deferred": 0.1,
    "transform": 0.15, "eager": 0.04, "inductor": 0.01,
}  # fmt: skip

if __name__ == "__main__":
    total, *entries = sys.argv[1:]
    for name in entries or SHARES:
        print(
            name,
            dict(
                explore(
                    round(int(total) * SHARES[name]), name, start=1, progress=20 if name in COMPILERS else 500
                )
            ),
            flush=True,
        )
