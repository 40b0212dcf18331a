"""Functions that traced graphs call, beside torch's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxstruct._compat import torch_dynamo
from fxstruct._errors import TraceError
from fxstruct._structure import Spec, flatten, unflatten
from fxstruct._structure.compare import first_difference
from fxstruct._structure.walk import walk


@torch_dynamo.never_compiled
def parts_of(structure: object, rows: Sequence[int]) -> list[object]:
    """Some of the objects in an input, which the guards have already found to be like the example."""
    found, _ = walk(structure, fresh=True, closures=True)
    return [found[row] for row in rows]


@torch_dynamo.never_compiled
def tensors_of(result: object, traced: Spec, place: str) -> list[Tensor]:
    """The tensors in the result of a call. The rest of it has been baked into the graph."""
    tensors, spec = flatten(result, traced.name, fresh=True)
    if difference := first_difference(traced, spec):
        raise TraceError(
            f"At {place}, a call returns other Python values than when it was traced: {difference}. "
            "Use fxstruct.mark or the backend for this model."
        )
    return tensors


@torch_dynamo.never_compiled
def assemble(spec: Spec, parts: Sequence[object]) -> object:
    """A structure that is an argument of a call."""
    return unflatten(parts, spec, bare=True)


def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def invoke(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def expect_size(tensor: Tensor, size: tuple[int, ...], place: str) -> None:
    if tensor.shape != size:
        raise TraceError(
            f"At {place}, Python reads a size that depends on data. It was {list(size)} when traced and is "
            f"{list(tensor.shape)} now. Use fxstruct.mark or the backend for this model."
        )


def expect_value(value: Any, traced: Any, place: str) -> None:
    if value is not None if traced is None else value != traced:
        raise TraceError(
            f"At {place}, Python reads a tensor's data. It was {traced!r} when traced and is {value!r} now. "
            "Use fxstruct.mark or the backend for this model."
        )
