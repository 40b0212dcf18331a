"""Example inputs, and the dimensions of them that the user calls dynamic."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sympy
from torch import Tensor, nn

from fxstruct._errors import OptionError, TraceError, near_matches
from fxstruct._structure import flatten


class Dynamic(NamedTuple):
    tensor: Tensor
    path: str
    dim: int
    size: sympy.Expr  # in the user's own names
    bounds: tuple[Any, Any]


def example_inputs(model: Any, args: Any, kwargs: Any, caller: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not isinstance(model, nn.Module):
        raise OptionError(f"{caller} takes an nn.Module, not a {type(model).__name__}.")
    if type(args) not in (tuple, list) or not isinstance(kwargs or {}, Mapping):
        raise OptionError(
            f"{caller} takes the example's positional arguments as a tuple and its keyword arguments as a "
            f"dict, as in {caller}(model, (x,)) or {caller}(model, (), batch). It got a "
            f"{type(args).__name__}."
        )
    return tuple(args), dict(kwargs or {})


def refuse_lazy(model: nn.Module, caller: str) -> None:
    """A lazy layer's first call changes its class and its parameters, which cannot be undone."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise OptionError(f"{name} is lazy and has no shape yet. Call the model once before {caller}.")


def argument_names(model: nn.Module, count: int) -> list[str]:
    """The names of the first `count` positional arguments of `forward`."""
    parameters = inspect.signature(model.forward).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*named[:count], *(f"args[{index}]" for index in range(len(named), count))]


def dynamic_dims(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any
) -> list[Dynamic]:
    """Read `dynamic_shapes` as `torch.export` does: by argument name or by position."""
    if shapes is None:
        return []
    inputs = dict(zip(argument_names(model, len(args)), args, strict=True)) | kwargs
    if isinstance(shapes, (tuple, list)):
        shapes = dict(zip(inputs, shapes, strict=False)) | dict.fromkeys(range(len(inputs), len(shapes)))
    return list(_walk(inputs, shapes, ""))


def check_bounds(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> None:
    if shapes is None or len(shapes) > len(args) + len(kwargs):
        return  # a later call may pass fewer arguments than the example
    for dynamic in dynamic_dims(model, args, kwargs, shapes):
        size, (low, high) = dynamic.tensor.shape[dynamic.dim], dynamic.bounds
        if (low is not None and size < low) or (high is not None and size > high):
            raise TraceError(
                f"Dimension {dynamic.dim} of the input {dynamic.path} is {size}, but dynamic_shapes bounds "
                f"{dynamic.size} to [{low}, {high}]. Widen the Dim."
            )


def _walk(value: Any, shapes: Any, path: str) -> Iterator[Dynamic]:
    if shapes is None:
        return
    if not isinstance(shapes, (Mapping, tuple, list)):
        raise OptionError(f"dynamic_shapes{path} is {shapes!r}. Give a dict such as {{0: Dim('batch')}}.")
    entries = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes)
    if isinstance(value, Tensor):
        for dim, declared in entries:
            if not isinstance(dim, int) or not -value.dim() <= dim < value.dim():
                raise OptionError(
                    f"dynamic_shapes{path} names dimension {dim!r} of a tensor with {value.dim()}."
                )
            if (size := _size(declared, f"{path.strip('[]').strip(chr(39))}_{dim}")) is not None:
                bounds = getattr(declared, "min", None), getattr(declared, "max", None)
                yield Dynamic(value, path, dim % value.dim(), size, bounds)
        return
    if isinstance(value, Mapping):
        children = dict(value.items())
    else:
        children = dict(enumerate(value if isinstance(value, (tuple, list)) else flatten(value)[0]))
    for key, inner in entries:
        if key not in children:
            raise OptionError(
                f"dynamic_shapes{path} names {key!r}, which is not an input. "
                f"{near_matches(str(key), map(str, children))}"
            )
        yield from _walk(children[key], inner, f"{path}[{key!r}]")


def _size(declared: Any, default_name: str) -> sympy.Expr | None:
    is_static = getattr(getattr(declared, "type", None), "name", "") == "STATIC"
    if declared is None or isinstance(declared, int) or is_static:
        return None
    if hasattr(declared, "root"):  # such as 2 * batch
        return sympy.sympify(declared.fn(sympy.Symbol(declared.root.__name__)))
    name = declared if isinstance(declared, str) else getattr(declared, "__name__", default_name)
    return sympy.Symbol(name)
