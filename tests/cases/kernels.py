"""Kernels that read and write tensor memory behind the dispatcher, as Triton and C++ extensions do."""

import ctypes

import numpy as np
import torch

from tests.cases.harness import Case, case, train
from tests.cases.models import Block, Model, batch


def floats_at(tensor):
    """The memory of a contiguous CPU tensor, reached through its address."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


class SineIntoEmpty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        np.sin(floats_at(x), out=floats_at(out))
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class TripleInPlace(torch.autograd.Function):
    """Overwrites its input without mark_dirty, as fused rotary kernels do."""

    @staticmethod
    def forward(ctx, x):
        floats_at(x)[:] *= 3
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def around(kernel):
    class B(Block):
        def forward(self, x):
            return self.mlp(kernel(self.mlp(x) + x))

    return Case(Model(B()), (batch(),))


@case(untraceable=True)
def kernel_fills_empty_tensor():
    """A custom Function allocates its result and fills it through a raw pointer."""
    return around(SineIntoEmpty.apply)


@case(untraceable=True)
def kernel_overwrites_input():
    """A custom Function overwrites an intermediate through a raw pointer."""
    return around(TripleInPlace.apply)


@case(untraceable=True)
def numpy_view_written_twice():
    """An intermediate is written through one NumPy view, before and after it is read."""

    def kernel(x):
        scale = torch.ones_like(x)
        view = scale.numpy()
        view *= 2
        first = x + scale
        view *= 3
        return first + scale

    return around(kernel)


@case(untraceable=True, compile_differs=True)
def kernel_with_its_own_noise():
    """A kernel draws from NumPy, so running it again would give other numbers."""

    class Noisy(SineIntoEmpty):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            out = torch.empty_like(x)
            floats_at(out)[:] = np.sin(floats_at(x)) + np.random.rand(x.numel())
            return out

    return around(Noisy.apply)


@case(untraceable=True)
def function_with_a_side_effect():
    """A custom Function made of ordinary operators counts its calls."""
    calls = []

    class Counted(SineIntoEmpty):
        @staticmethod
        def forward(ctx, x):
            calls.append(x.shape)
            ctx.save_for_backward(x)
            return x.sin()

    built = around(Counted.apply)

    def drive(*arguments):
        calls.clear()
        return train(*arguments), len(calls)

    built.drive = drive
    return built
