"""Finding out whether a custom operator repeats, by running it twice when it is first met."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fxstruct._compat import torch_ops
from fxstruct._compat.torch_ops import Operator
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._structure import tensors_in
from fxstruct._structure.generators import HOST_GENERATORS, GeneratorStates
from fxstruct._structure.reachable import Reachable
from fxstruct._tape.randomness import run_random

# By operator, and by which of its options are on: with a dropout rate of zero, it shows nothing.
_verdicts: dict[tuple[Operator, tuple[bool, ...]], bool] = {}


def run_on_trial(
    op: Operator, args: Sequence[object], kwargs: dict[str, object], tensors: list[Tensor]
) -> tuple[object, Callable[..., object] | None]:
    """Run `op`. Returns its result, and a function that repeats it if it has been shown to."""
    key = op, tuple(bool(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, (bool, float)))
    verdict = _verdicts.get(key)
    if verdict is False:
        return op(*args, **kwargs), None
    state = None if verdict else Reachable(kernels=torch_ops.python_kernels(op))
    host = GeneratorStates(HOST_GENERATORS.values())
    result, repeat = run_random(op, args, kwargs, tensors)
    if repeat is None:
        return result, None
    # A second run would move any state on, so an operator that shows some gets none.
    _verdicts[key] = not host.moved() and (
        state is None or (not _keeps_state(state) and _same(result, repeat(*args, **kwargs)))
    )
    return result, repeat if _verdicts[key] else None


def _keeps_state(state: Reachable) -> bool:
    return (
        bool(state.generators or state.tensors or state.arrays)
        or any(isinstance(obj, Iterator) for _, obj in state.objects.values())
        or any(place.changed_keys() for place in state.places)
    )


def _same(first: object, second: object) -> bool:
    return all(
        is_ordinary(one)
        and (one.shape, one.dtype) == (other.shape, other.dtype)
        and torch.equal(_bits(one), _bits(other))
        for one, other in zip(tensors_in(first), tensors_in(second), strict=True)
    )


def _bits(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
