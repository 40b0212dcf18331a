"""One call within a step: of a limited model, of a part of one, or of a graph."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxstruct._budget import Parsed
from fxstruct._compat import torch_tensors
from fxstruct._structure import tensors_in
from fxstruct._tiling.function import EagerLauncher

Shapes = tuple[tuple[int, ...], ...]
if TYPE_CHECKING:
    from fxstruct._runtime.dry.sizing import Sizing

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
DynamoBackend = Callable[..., Callable[..., Any]]


def shapes_of(value: object) -> Shapes:
    with torch_tensors.no_torch_function():
        return tuple((t.numel(),) if t.is_nested else tuple(t.shape) for t in tensors_in(value))


def growth(shapes: Shapes, reference: Shapes, is_quadratic: bool = False) -> float:
    """A bound on how many times larger the activations for `shapes` are than those for `reference`."""
    if shapes == reference:
        return 1.0
    if [*map(len, shapes)] != [*map(len, reference)]:
        return math.inf
    ratios = []
    for shape, other in zip(shapes, reference, strict=True):
        if shape and all(other):
            ratio = math.prod(shape) / math.prod(other)
            length = ratio if shape[1:] == other[1:] else math.prod(shape[1:]) / math.prod(other[1:])
            ratios.append(ratio * max(1, length) if is_quadratic else ratio)
        elif shape != other:
            return math.inf
    return max(ratios, default=1.0)


@dataclasses.dataclass(eq=False)
class Call:
    module: nn.Module
    path: str  # its name in the model, which tells its steps from those of other parts
    arguments: Arguments
    blocks: Mapping[str, nn.Module]
    weights: Sequence[Tensor] = ()  # the parameters that it may read
    shapes: Shapes = ()  # of the inputs whose size may vary
    resident: Callable[[], Iterable[Tensor]] = tuple  # the whole model's weights and buffers
    tiles: bool = True  # whether wide results may be deferred, and blocks tiled
    backend: DynamoBackend | None = None  # compiles each block
    launcher: Callable[..., EagerLauncher] = EagerLauncher  # makes what runs its tiles
    is_traced: bool = False  # Dynamo runs it, so its graphs are followed in its place
    # Sizes a first step on fakes, for a budget and the host's bytes. Only a graph has no side effects.
    size: "Callable[[Parsed, int], Sizing | None] | None" = None

    @functools.cached_property
    def device(self) -> torch.device:
        devices = (tensor.device for tensor in (*self.weights, *tensors_in(self.arguments)))
        return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations."""
        if torch.is_autocast_enabled(self.device.type):
            return torch.get_autocast_dtype(self.device.type)
        return next((weight.dtype for weight in self.weights if weight.is_floating_point()), torch.float32)
