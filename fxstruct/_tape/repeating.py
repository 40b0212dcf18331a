"""Running an operator so that it can be repeated: from the same seed, or after a trial."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_ops
from fxstruct._compat.torch_ops import Operator
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._structure import tensors_in
from fxstruct._structure.generators import HOST_GENERATORS, GeneratorStates, alias_of, drawing, generators_of
from fxstruct._structure.reachable import Reachable

# By operator, and by which of its options are on: with a dropout rate of zero, it shows nothing.
_verdicts: dict[tuple[Operator, tuple[bool, ...]], bool] = {}


def run_random(
    op: Operator, args: Sequence[object], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[object, Callable[..., object] | None]:
    """Run `op`. Returns its result and a function that repeats it, or None if nothing can."""
    target = kwargs.get("device")
    defaults = generators_of([torch.device(target)] if target else [tensor.device for tensor in tensors])
    if defaults is None:
        return op(*args, **kwargs), None
    explicit = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)]
    seeded = _overload_with_generator(op) if op.namespace == "aten" else None
    with drawing:
        if seeded is None:
            states = GeneratorStates(defaults + explicit)
            try:
                return op(*args, **kwargs), _repeater(op, states)
            except torch.OutOfMemoryError:
                states.restore()  # it may be run again
                raise
        # With a generator of its own, the draw cannot be disturbed by another thread's.
        shared = explicit[0] if explicit else defaults[-1]
        frozen = shared.clone_state()
        private = frozen.clone_state()
        result = seeded(*args, **kwargs | {"generator": private})
        alias_of(shared).set_state(private.get_state())
    return result, lambda *args, **kwargs: seeded(*args, **kwargs | {"generator": frozen.clone_state()})


@functools.cache
def _overload_with_generator(op: Operator) -> Operator | None:
    """The overload of a random operator that takes the same arguments and `generator=`, if any."""
    for overload in (op, *torch_ops.overloads_like(op, op.overloadpacket, but="generator")):
        if any(a.name == "generator" and a.kwarg_only for a in torch_ops.schema(overload).arguments):
            return overload
    return None


def _repeater(op: Operator, states: GeneratorStates) -> Callable[..., object]:
    def repeat(*args: object, **kwargs: object) -> object:
        with states.rewound():
            return op(*args, **kwargs)

    return repeat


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
