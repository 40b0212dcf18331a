"""Tensor subclasses and Python attributes on tensors."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cases.harness import Case, case
from tests.cases.models import DIM, Block, Model, batch


class Tagged(torch.Tensor):
    """A __torch_function__ subclass whose instances carry a `gain`."""


def tag(tensor, gain):
    tagged = tensor.as_subclass(Tagged)
    tagged.gain = gain
    return tagged


class Sharp(torch.Tensor):
    """A __torch_function__ subclass that changes what GELU computes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.gelu:
            args = (args[0] * 3,)
        return super().__torch_function__(func, types, args, kwargs or {})


class Boxed(torch.Tensor):
    """A traceable __torch_dispatch__ wrapper that hands its `unit` on to results."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, unit):
        return cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )

    def __init__(self, inner, unit):
        self.inner = inner
        self.unit = unit

    def __repr__(self):
        return f"Boxed({self.inner!r}, {self.unit!r})"

    def __tensor_flatten__(self):
        return ["inner"], self.unit

    @staticmethod
    def __tensor_unflatten__(inner, unit, size, stride):
        return Boxed(inner["inner"], unit)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        unit = next(t.unit for t in tree_leaves((args, kwargs)) if isinstance(t, cls))
        inner_args, inner_kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs))
        out = func(*inner_args, **inner_kwargs)
        if func._schema.is_mutable:
            return args[0]
        out = tree_map_only(torch.Tensor, lambda t: cls(t, unit), out)
        return return_and_correct_aliasing(func, args, kwargs, out)


class GainedProduct(torch.autograd.Function):
    """a * b, with gradients scaled by the `gain` found on the saved `a`, if any."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        grad = grad * getattr(a, "gain", 1.0)
        return grad * b, grad * a


@case
def saved_subclass_keeps_its_attributes():
    """A custom Function saves a subclass made in the region and reads its attribute in backward."""

    class B(Block):
        def forward(self, x):
            return GainedProduct.apply(tag(self.mlp(x), 3.0), x)

    return Case(Model(B()), (batch(),))


@case
def subclass_input_attribute():
    """The block's arithmetic depends on an attribute of a subclass input."""

    class B(Block):
        def forward(self, x):
            return self.mlp(x * x.gain)

    class M(Model):
        def call_block(self, h):
            return self.block(tag(h, 3.0))

    return Case(M(B()), (batch(),))


@case
def subclass_output_attribute():
    """The output is a subclass with an attribute that the caller reads."""

    class B(Block):
        def forward(self, x):
            return tag(self.mlp(x), 3.0)

    return Case(Model(B(), lambda out: out * out.gain), (batch(),))


@case(compile_differs=True)
def subclass_overrides_op():
    """A subclass overrides an op in the region, and the loss is of that subclass too."""
    return Case(Model(Block()), (batch(requires_grad=False).as_subclass(Sharp),))


@case
def wrapper_subclass_in_out():
    """A __torch_dispatch__ wrapper flows through the whole model."""
    return Case(Model(Block()), (Boxed(batch(requires_grad=False), "metre"),))


@case
def wrapper_subclass_weight():
    """A frozen weight in the region is a __torch_dispatch__ wrapper."""

    class B(Block):
        def forward(self, x):
            return self.mlp(F.linear(x, self.frozen))

    block = B()
    block.register_buffer("frozen", Boxed(batch(DIM, DIM, requires_grad=False), "volt"))
    return Case(Model(block), (batch(),))


@case(compile_differs=True)
def saved_parameter_is_itself():
    """Backward finds the very Parameter that forward saved, as fused gradient accumulation expects."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            weight.grad = (grad * x).sum(0)
            return grad * weight, None

    class B(Block):
        def forward(self, x):
            return Fused.apply(self.mlp(x), self.scale)

    return Case(Model(B(scale=torch.nn.Parameter(torch.rand(DIM)))), (batch(),))


@case
def frozen_subclass_saved_for_backward():
    """The saved subclass needs no gradient."""

    class B(Block):
        def forward(self, x):
            return GainedProduct.apply(tag(x.detach().cos(), 3.0), self.mlp(x))

    return Case(Model(B()), (batch(),))
