"""Functions that traced graphs call, beside torch's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxstruct._compat import torch_dynamo
from fxstruct._errors import TraceError
from fxstruct._structure import Spec, flatten, subclass, unflatten


@torch_dynamo.never_compiled
def tensors_of(structure: Any) -> list[Tensor]:
    return flatten(structure)[0]


@torch_dynamo.never_compiled
def assemble(spec: Spec, parts: Sequence[Any]) -> Any:
    """The graph has run the subclasses' own code, so its tensors already have the right types."""
    return unflatten(parts, spec, bare=True)


def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def invoke(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def rewrap(cls: type[Tensor], parts: dict[str, Any], context: Any, layout: tuple[Any, ...]) -> Tensor:
    return subclass.rewrap(cls, parts, context, layout)


def expect_size(tensor: Tensor, size: tuple[int, ...], place: str) -> None:
    if tensor.shape != size:
        raise TraceError(
            f"At {place}, Python reads a size that depends on data. It was {list(size)} when traced and is "
            f"{list(tensor.shape)} now. Use fxstruct.mark or the backend for this model."
        )


def expect_value(value: Any, traced: Any, place: str) -> None:
    if value != traced:
        raise TraceError(
            f"At {place}, Python reads a tensor's data. It was {traced!r} when traced and is {value!r} now. "
            "Use fxstruct.mark or the backend for this model."
        )
