"""A custom autograd Function that takes, saves and returns any structure."""

from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_dynamo, torch_modes
from fxstruct._context import context
from fxstruct._errors import StructureError
from fxstruct._structure import flatten
from fxstruct._structure.function import compiled, eager


class _Inlined(torch.autograd.function.FunctionMeta):
    """Dynamo ignores the `apply` of a class whose metaclass is exactly torch's, and traces any other's."""


class Function(torch.autograd.Function, metaclass=_Inlined):
    """A drop-in for `torch.autograd.Function` that keeps structures and tensor subclasses.

        class Scale(fxstruct.Function):
            @staticmethod
            def forward(ctx, pair, factor):
                ctx.factor = factor
                return Pair(pair.a * factor, pair.b * factor)

            @staticmethod
            def backward(ctx, grad_a, grad_b):
                return Pair(grad_a * ctx.factor, grad_b * ctx.factor), None

        scaled = Scale.apply(Pair(a, b), 2.0)

    Args:
        *args: What `apply` passes on to `forward`, in any structure.

    Returns:
        From `apply`, what `forward` returned, with its types and attributes.

    `backward` receives one gradient for each element of a tuple output, named or not, or one for any
    other output, each in that element's structure. It returns a tuple with an entry for each argument,
    in that argument's structure, with None wherever there is no gradient. `ctx.saved_tensors` gives
    back structures and subclasses as they were saved, attributes included.

    Where an object is in several places, the gradients in those places add up to its gradient.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Where Dynamo cannot trace a call, all of the call runs as it does in eager mode.
        torch_dynamo.hide_from_dynamo(vars(Function)["apply"].__func__)

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled.apply(cls, args, kwargs)
        if torch_modes.functorch_is_active():
            output = super().apply(*args, **kwargs)  # type: ignore[no-untyped-call]
            return _checked_flat(cls, args, output)
        if (tracer := context.tracer) and not tracer.busy:
            return tracer.call_function(cls, cls.apply, args, kwargs)
        return eager.apply(cls, args, kwargs)


def _checked_flat(function: type, args: tuple[object, ...], output: object) -> object:
    for value in (*args, *(output if isinstance(output, tuple) else [output])):
        if not isinstance(value, Tensor) and flatten(value)[0]:
            raise StructureError(
                f"Under torch.func, {function.__name__} takes and returns only tensors and tuples of them, "
                f"and not a {type(value).__name__}. Pass its tensors one by one."
            )
    return output
