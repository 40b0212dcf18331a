"""A Function under Dynamo: the same steps as in eager mode, in Python that Dynamo can trace."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fxstruct._structure import ATOMS, traceable
from fxstruct._structure.function.eager import has_separate_context
from fxstruct._structure.traceable import Shape, give_up, position_of

_Torch = torch.autograd.Function
_REQUIRED = "fxstruct: no default"


def apply(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if not _is_traceable(function):
        give_up()
    if kwargs or has_separate_context(function):
        args = _by_position(function, args, kwargs)
    places: list[Tensor] = []
    shapes = tuple([traceable.split(arg, places, [], may_share=True) for arg in args])
    tensors, positions = _distinct(places)
    result = _Bridge.apply(function, args, shapes, positions, *tensors)  # type: ignore[no-untyped-call]
    output, made = result[-1]
    if all(new is old for new, old in zip(result[:-1], made, strict=True)):
        return output
    # An input that forward returns has been replaced by a view of it.
    places = []
    shape = traceable.split(output, places, [], may_share=False)
    return traceable.join(shape, [result[position] for position in _distinct(places)[1]])


def _distinct(places: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Dynamo takes each tensor once. Also returns which of them is in each place."""
    tensors: list[Tensor] = []
    positions = []
    for tensor in places:
        position = position_of(tensor, tensors)
        positions.append(len(tensors) if position is None else position)
        if position is None:
            tensors.append(tensor)
    return tensors, tuple(positions)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_traceable(function: Any) -> bool:
    """Dynamo traces none of these for torch's own Functions either."""
    boxed = getattr(function, "boxed_grads_call", False)
    return function.vjp is _Torch.vjp and function.jvp is _Torch.jvp and not boxed


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameters(function: Any) -> tuple[tuple[str, object], ...]:
    """The name of each positional parameter of `forward`, and its default if that is a constant."""
    every = list(inspect.signature(function.forward).parameters.values())
    return tuple(
        (p.name, p.default if isinstance(p.default, ATOMS) and p.default is not p.empty else _REQUIRED)
        for p in every[not has_separate_context(function) :]
        if p.kind <= p.POSITIONAL_OR_KEYWORD
    )


def _by_position(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    rest = _parameters(function)[len(args) :]
    values = [kwargs.get(name, default) for name, default in rest]
    missing = [value for value in values if isinstance(value, str) and value == _REQUIRED]
    if missing or len([name for name, _ in rest if name in kwargs]) != len(kwargs):
        give_up()
    return (*args, *values)


class _TracedContext:
    """The `ctx` that the user's methods see. Their own attributes are set on it."""

    def __init__(self, node: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._node = node
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[object, ...] = ()

    def save_for_backward(self, *values: object) -> None:
        self.saved_tensors = values

    def mark_non_differentiable(self, *values: object) -> None:
        self._node.mark_non_differentiable(*traceable.distinct_tensors(values))

    def mark_dirty(self, *values: object) -> None:
        self._node.mark_dirty(*traceable.distinct_tensors(values))

    def set_materialize_grads(self, value: bool) -> None:
        self._node.set_materialize_grads(value)

    def save_for_forward(self, *values: object) -> None:
        give_up()


class _Bridge(_Torch):
    @staticmethod
    def forward(node: Any, *arguments: Any) -> tuple[object, ...]:
        # With no gradient to find, Dynamo leaves `node` out if there is one parameter for each argument.
        function, args, shapes, positions, *inputs = arguments
        needs = [any(tensor.requires_grad for tensor in traceable.distinct_tensors(arg)) for arg in args]
        ctx = _TracedContext(node, tuple(needs))
        if has_separate_context(function):
            output = function.forward(*args)
            function.setup_context(ctx, args, output)
        else:
            output = function.forward(ctx, *args)
        node.save_for_backward(*traceable.distinct_tensors(ctx.saved_tensors))
        places: list[Tensor] = []
        values = output if isinstance(output, tuple) else (output,)
        output_shapes = tuple([traceable.split(value, places, [], may_share=True) for value in values])
        tensors, output_positions = _distinct(places)
        node.fxstruct_call = function, ctx, shapes, positions, len(inputs), output_shapes, output_positions
        return (*tensors, (output, tuple(tensors)))

    @staticmethod
    def backward(node: Any, *flat: Tensor) -> tuple[Tensor | None, ...]:
        function, ctx, shapes, positions, count, output_shapes, output_positions = node.fxstruct_call
        places = [  # a tensor that is in several places has its gradient in the first
            torch.zeros_like(flat[position]) if position in output_positions[:place] else flat[position]
            for place, position in enumerate(output_positions)
        ]
        given = [None if _is_constant(shape) else traceable.join(shape, places) for shape in output_shapes]
        result = function.backward(ctx, *given)
        if not isinstance(result, tuple) or (len(shapes) == 1 and type(result) is not tuple):
            result = (result,)
        if len(result) < len(shapes) or any(extra is not None for extra in result[len(shapes) :]):
            give_up()
        found: list[Tensor | None] = []
        for shape, gradient in zip(shapes, result[: len(shapes)], strict=True):
            _collect(shape, gradient, found)
        totals: list[Tensor | None] = [None] * count
        for position, gradient in zip(positions, found, strict=True):
            if gradient is not None:
                earlier = totals[position]
                totals[position] = gradient if earlier is None else earlier + gradient
        return (None, None, None, None, *totals)


def _is_constant(shape: Shape) -> bool:
    return shape is not None and len(shape) == 1


def _collect(shape: Shape, gradient: object, found: list[Tensor | None]) -> None:
    """Append the gradient for each place of `shape`. Eager mode is left to name any mismatch."""
    if shape is None:
        if gradient is not None and not isinstance(gradient, Tensor):
            give_up()
        found.append(gradient)
    elif _is_constant(shape):
        if traceable.distinct_tensors(gradient):
            give_up()
    else:
        how, _, _, keys, shapes = shape
        parts: dict[object, object] = {}
        if gradient is not None:
            if isinstance(gradient, (Tensor, *ATOMS)):
                give_up()
            _, _, given_keys, children = traceable.parts_of(gradient)
            if how in ("ours", "torch's") and not isinstance(gradient, dict) and len(children) != len(keys):
                give_up()  # its flatten has left out a None, and the positions have moved
            parts = dict(zip(given_keys, children, strict=True))
        for key, child in zip(keys, shapes, strict=True):
            _collect(child, parts.pop(key, None), found)
        if traceable.distinct_tensors(list(parts.values())):
            give_up()
