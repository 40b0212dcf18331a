"""Running a random operator so that it can be run again with the same draws."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_ops
from fxstruct._compat.torch_ops import Operator
from fxstruct._structure.generators import GeneratorStates, alias_of, drawing, generators_of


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
