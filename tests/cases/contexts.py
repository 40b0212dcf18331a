"""Randomness, and ambient contexts that have ended by backward."""

import contextlib
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases.harness import Case, case, train
from tests.cases.models import BATCH, DIM, Block, Model, batch


class SharpGelu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.gelu:
            args = (args[0] * 3,)
        return func(*args, **(kwargs or {}))


def within(context, block):
    """A model that calls `block` inside `context()`, which has ended by backward."""

    class M(Model):
        def call_block(self, h):
            with context():
                return self.block(h)

    return M(block, lambda out: out.float())


# Randomness


@case
def dropout():
    """Backward uses the dropout mask of the forward pass."""
    return Case(Model(Block(nn.Dropout(0.5))), (batch(),))


@case(dynamo_breaks=True)
def explicit_generator():
    """Noise comes from a torch.Generator owned by the block."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x * torch.rand(x.shape, generator=self.generator))

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs), model.block.generator.get_state()

    return Case(Model(B(generator=torch.Generator().manual_seed(1))), (batch(),), drive=drive)


@case(untraceable=True)
def python_random():
    """A scale is drawn from Python's `random`."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x * random.uniform(0.5, 2.0))

    return Case(Model(B()), (batch(),))


# Ambient contexts


@case
def autocast():
    """Forward runs under autocast and backward does not."""
    return Case(within(lambda: torch.autocast("cpu", torch.bfloat16), Block()), (batch(),))


@case
def autocast_cache_primed_by_no_grad():
    """The block's weights enter the autocast cache in an earlier no_grad call."""

    class M(Model):
        def call_block(self, h):
            with torch.autocast("cpu", torch.bfloat16):
                with torch.no_grad():
                    target = self.block(h.flip(0))
                return (self.block(h) - target).float()

    return Case(M(Block()), (batch(),))


@case
def function_mode():
    """A TorchFunctionMode changes an op during forward only."""
    return Case(within(SharpGelu, Block()), (batch(),))


@case(dynamo_breaks=True)
def default_device():
    """The block sees the default device that was set around forward."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x * (2 if torch.empty(0).is_meta else 1))

    return Case(within(lambda: torch.device("meta"), B()), (batch(),))


@case
def attention_backend():
    """An attention kernel is selected around forward only."""

    class B(Block):
        def forward(self, x):
            h = self.mlp(x)
            return F.scaled_dot_product_attention(h, h, x)

    return Case(within(lambda: sdpa_kernel(SDPBackend.MATH), B()), (batch(1, 2, BATCH, DIM),))


@case(untraceable=True, compile_differs=True)
def numpy_noise():
    """Noise comes from NumPy, through a buffer that is refilled before backward."""
    noise = np.zeros((BATCH, DIM), np.float32)

    class B(Block):
        def forward(self, x):
            noise[:] = np.random.rand(BATCH, DIM)
            return self.mlp(x + torch.from_numpy(noise))

    def drive(run, model, args, kwargs):
        return train(run, model, args, kwargs, before_backward=lambda: noise.fill(7))

    return Case(Model(B()), (batch(),), drive=drive)


@case(untraceable=True)
def reseeded_in_region():
    """The block draws under a seed of its own, and puts the generator back."""

    class B(Block):
        def forward(self, x):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(5)
                x = x + torch.randn_like(x)
            return self.mlp(x)

    return Case(Model(B(nn.Dropout(0.5))), (batch(),))


@case(compile_differs=True)
def randomized_activation():
    """RReLU writes its noise into an argument."""
    return Case(Model(Block(nn.RReLU())), (batch(),))


@case(untraceable=True, compile_differs=True)
def default_dtype():
    """The default dtype, which settles what dividing integers gives, differs between forward and backward."""

    @contextlib.contextmanager
    def doubles():
        torch.set_default_dtype(torch.float64)
        try:
            yield
        finally:
            torch.set_default_dtype(torch.float32)

    class B(Block):
        def forward(self, x):
            return self.mlp((x * (torch.arange(DIM) / 3)).float())

    return Case(within(doubles, B()), (batch(),))


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        return result * 1.5 if op is torch.ops.aten.addmm.default else result


@case(compile_differs=True)
def dispatch_mode_over_the_step():
    """A dispatch mode changes an operator, in forward and in backward."""

    def drive(run, model, args, kwargs):
        with Rounding():
            return train(run, model, args, kwargs)

    return Case(Model(Block()), (batch(),), drive=drive)


@case(compile_differs=True)
def lossy_saved_tensor_hooks():
    """Hooks around the step compress everything that is saved."""

    def drive(run, model, args, kwargs):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.float()):
            return train(run, model, args, kwargs)

    return Case(Model(Block()), (batch(),), drive=drive)
