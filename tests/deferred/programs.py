"""Random programs on deferred tensors, against the same programs on real ones.

They mix hooks, writes, views, custom Functions, grad modes, optimizer steps and copies.

python -m tests.deferred.programs 20000      # from seed 0, or from a second number
"""

import contextlib
import copy
import pickle
import random
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxstruct
from fxstruct._tape import memory
from fxstruct._tiling.deferred import DeferredTensor, deferring
from fxstruct._tiling.function import EagerLauncher

ROWS, WIDTH, CLASSES = 6, 2, 16
WIDE_BYTES = 8 * ROWS * CLASSES


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place):
        if in_place:
            ctx.mark_dirty(x)
        return x.mul_(2) if in_place else x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient * b, 3 * gradient * a


with warnings.catch_warnings(action="ignore"):
    SCRIPTED = torch.jit.CompilationUnit("def halve(x):\n    return x.mul_(0.5).sin()\n")


class Run(nn.Module):
    """One run of a program. Its forward runs the first instructions, and the rest come after."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        x, weight, bias, other = (
            torch.randn(shape, generator=generator, dtype=torch.float64)
            for shape in [(2, ROWS // 2, WIDTH), (CLASSES, WIDTH), (CLASSES,), (CLASSES, WIDTH)]
        )
        self.x, self.weight, self.bias, self.other = map(nn.Parameter, (x, weight, bias, other))
        self.register_buffer("kept", torch.zeros(()))
        self.pool, self.losses, self.seen, self.fired, self.retained = [], [], [], [], []
        self.deferred = 0

    def forward(self, instructions):
        self.hidden = self.x * 2
        self.add(F.linear(self.hidden, self.weight, self.bias))
        self.run(instructions)

    def run(self, instructions):
        for name, mode, first, second in instructions:
            a = self.pool[-1 - first % len(self.pool)]
            alike = [tensor for tensor in self.pool if tensor.shape == a.shape]
            with MODES[mode]():
                self.add(OPERATIONS[name](self, a, alike[second % len(alike)]))

    def add(self, result):
        if isinstance(result, torch.Tensor):
            self.deferred += isinstance(result, DeferredTensor)
            facts = result.shape, result.dtype, result.requires_grad, result.is_leaf, result.is_inference()
            self.seen.append(str((facts, [result is tensor for tensor in self.pool])))
            self.pool.append(result)

    def see(self, value):
        self.seen.append(torch.as_tensor(value).detach().clone())

    def score(self, value):
        self.losses.append(value.sin().sum())
        self.see(self.losses[-1])

    def backward(self, retain_graph=False):
        if losses := [loss for loss in self.losses if loss.requires_grad]:
            sum(losses).backward(retain_graph=retain_graph)
        self.losses = self.losses if retain_graph else []
        self.seen.append(str(sorted(index for index, _ in self.fired)))
        gradients = [gradient for _, gradient in sorted(self.fired, key=lambda pair: pair[0])]
        for gradient in (*gradients, *(tensor.grad for tensor in (*self.parameters(), *self.retained))):
            self.seen.append("no gradient" if gradient is None else gradient.clone())

    def finish(self, reads):
        for tensor in self.pool[-2:]:
            self.score(tensor.sum(-1) if tensor.dim() else tensor)
        self.backward()
        for tensor in (self.kept, *self.pool) if reads else ():
            self.see(torch.from_numpy(tensor.detach().numpy()))


def hook(run, a, b):
    index, fired = len(run.seen), run.fired
    run.seen.append(str(a.is_leaf))  # torch itself crashes on a hook for a view whose grad_fn is stale
    a.register_hook(lambda gradient: fired.append((index, gradient.clone())) or 2 * gradient)


def hook_on_the_node(run, a, b):
    if a.grad_fn is not None:
        a.grad_fn.register_prehook(lambda gradients: tuple(g if g is None else 3 * g for g in gradients))


def retain(run, a, b):
    a.retain_grad()
    run.retained.append(a)


def own_gradient(run, a, b):
    if losses := [loss for loss in run.losses if loss.requires_grad]:
        (gradient,) = torch.autograd.grad(losses, a, retain_graph=True, materialize_grads=True)
        run.see(gradient)


def cross_entropy(run, a, b):
    rows = a.reshape(-1, a.shape[-1])
    run.score(F.cross_entropy(rows, torch.arange(len(rows)) % rows.shape[1]))


def step(run, a, b, through_closure=False):
    def closure():
        run.backward()
        run.weight.grad = torch.ones_like(run.weight)

    optimizer = torch.optim.SGD([run.weight], lr=0.1, foreach=False)
    optimizer.step(closure if through_closure else closure())


def swap_weight(run, a, b):
    run.weight.data = run.weight.data.flip(0)


def write_data(run, a, b):
    a.data.add_(1)
    torch.autograd.graph.increment_version(a)  # or else autograd takes the new values for those it saved


def assign_to_data(run, a, b):
    target = torch.zeros((), dtype=a.dtype)
    target.data = a.detach()
    run.see(target)
    run.see(target.data_ptr() == a.data_ptr())


def assign_to_buffer(run, a, b):
    run.kept = a.detach()
    run.seen.append(str(type(run.kept)))


def drop(run, a, b):
    run.pool = [tensor for tensor in run.pool if tensor is not a] or run.pool


def discard(_):
    return None


STARTS = {
    "again": lambda run, a, b: F.linear(run.hidden, run.weight, run.bias),
    "other head": lambda run, a, b: run.hidden @ run.other.t(),
}
LAZY = {
    "scale": lambda run, a, b: a * 0.5,
    "tanh": lambda run, a, b: a.tanh(),
    "add": lambda run, a, b: a + b,
    "multiply": lambda run, a, b: a * b.sin(),
    "softmax": lambda run, a, b: a.softmax(-1),
    "same": lambda run, a, b: a.double().contiguous(),
    "detach": lambda run, a, b: a.detach(),
    "transpose": lambda run, a, b: a.transpose(0, -1),
    "flatten": lambda run, a, b: a.reshape(-1, a.shape[-1]),
    "slice": lambda run, a, b: a[..., 1:],
    "row": lambda run, a, b: a[:1],
    "no rows": lambda run, a, b: run.score(a[:0].softmax(-1)),
    "chunk": lambda run, a, b: a.chunk(2)[-1],
    "view as": lambda run, a, b: a.view_as(b),
    "in place": lambda run, a, b: a.mul_(0.5),
    "add in place": lambda run, a, b: a.add_(b.cos()),
    "sum": lambda run, a, b: run.score(a.sum(-1)),
    "cross entropy": cross_entropy,
    "narrow": lambda run, a, b: a.logsumexp(-1, keepdim=True),
    "values": lambda run, a, b: run.see(a[:1].tolist()),
    "drop": drop,
}
OTHERS = {
    "hook": hook,
    "hook on the node": hook_on_the_node,
    "retain": retain,
    "own gradient": own_gradient,
    "needs gradient": lambda run, a, b: a.requires_grad_(),
    "detach in place": lambda run, a, b: a.detach_(),
    "assign": lambda run, a, b: a.__setitem__(0, 1.5),
    "copy into": lambda run, a, b: a[:1].copy_(b[-1:].sin()),
    "write data": write_data,
    "identity": lambda run, a, b: Reversed.apply(a, False),
    "dirty": lambda run, a, b: Reversed.apply(a, True),
    "product": lambda run, a, b: Product.apply(a, b),
    "script": lambda run, a, b: SCRIPTED.halve(a),
    "checkpoint": lambda run, a, b: checkpoint(lambda t: t.sin().sum(-1, True), a, use_reentrant=False),
    "vmap": lambda run, a, b: torch.vmap(torch.sin)(a),
    "dropout": lambda run, a, b: F.dropout(a, 0.5),
    "clone": lambda run, a, b: a.clone(),
    "deepcopy": lambda run, a, b: copy.deepcopy(a.detach()),
    "pickle": lambda run, a, b: pickle.loads(pickle.dumps(a.detach())),
    "numpy": lambda run, a, b: run.see(a.detach().numpy()),
    "parameter": lambda run, a, b: nn.Parameter(a.detach()),
    "data": assign_to_data,
    "buffer": assign_to_buffer,
    "backward": lambda run, a, b: run.backward(retain_graph=True),
    "step": step,
    "step with a closure": lambda run, a, b: step(run, a, b, True),
    "swap weight": swap_weight,
    "freeze": lambda run, a, b: discard(run.weight.requires_grad_(not run.weight.requires_grad)),
    "write input": lambda run, a, b: discard(run.hidden.mul_(0.5)),
    "write bias": lambda run, a, b: discard(run.bias.detach().add_(1)),
}
OPERATIONS = STARTS | LAZY | OTHERS
MODES = {"": contextlib.nullcontext, "no_grad": torch.no_grad, "inference": torch.inference_mode}
NAMES = [*STARTS] * 3 + [*LAZY] * 3 + [*OTHERS]
MODE_NAMES = [""] * 12 + ["no_grad"] * 2 + ["inference"]


def generate(seed):
    draw = random.Random(seed)
    instructions = [
        (draw.choice(NAMES), draw.choice(MODE_NAMES), draw.choice([0, 0, 1, 2, 3]), draw.randrange(4))
        for _ in range(draw.randint(2, 8))
    ]
    cut = draw.randint(0, len(instructions))
    # Under any dispatch mode, torch tracks no view that a composite operator takes in inference mode.
    may_record = all(mode != "inference" for _, mode, _, _ in instructions[:cut])
    return instructions[:cut], instructions[cut:], draw.random() < 0.5, draw.random() < 0.3 and may_record


def observe(program, defers):
    """Return the run, and the error that ended it."""
    inside, outside, reads, is_recorded = program
    run = fxstruct.region(Run()) if defers and is_recorded else Run()
    torch.default_generator.manual_seed(0)
    try:
        with deferring(WIDE_BYTES, EagerLauncher(2)) if defers else contextlib.nullcontext():
            run(inside)
        run.run(outside)
        run.finish(reads)
    except Exception as error:
        return run, error
    return run, None


def same(first, second):
    if isinstance(first, str) or isinstance(second, str):
        return type(first) is type(second) and first == second
    return first.shape == second.shape and torch.allclose(first, second, 1e-6, 1e-8, equal_nan=True)


def check(seed):
    """Return how one program went."""
    program = generate(seed)
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if seed % 4:  # as if its tensors were too large to be copied
            stack.enter_context(mock.patch.multiple(memory, COPIED_BYTES=0, COPIED_VECTOR_BYTES=0))
        (plain, expected), (run, error) = observe(program, False), observe(program, True)
    if not run.deferred:
        return "NOTHING DEFERRED"
    if not all(map(same, plain.seen, run.seen)):
        return "DIFFERS"
    if expected is not None and len(run.seen) >= len(plain.seen):
        if isinstance(error, type(expected)) and len(run.seen) == len(plain.seen):
            return "raises as the plain program does"
        # Autograd refuses these to protect what it saved, or a view. A deferred tensor is computed anew.
        lost = (
            "modified by an inplace",
            "a second time",
            "is a view and",
            "A view was created in",
            "detach views in-place",
        )
        return (
            "goes on where autograd refuses" if any(s in str(expected) for s in lost) else "MISSES AN ERROR"
        )
    if error is not None:
        return "refused" if isinstance(error, fxstruct.Error) else "CRASHES"
    return "same"


def explore(seeds):
    """Return the count of each outcome, and the seeds that failed."""
    outcomes = {seed: check(seed) for seed in seeds}
    return Counter(outcomes.values()), {seed: how for seed, how in outcomes.items() if how.isupper()}


if __name__ == "__main__":
    count, start = map(int, (*sys.argv[1:], 0)[:2])
    counts, failed = explore(range(start, start + count))
    print(dict(counts), failed or "")
    sys.exit(bool(failed))
