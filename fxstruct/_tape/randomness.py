"""Running a random operator so that it can be run again with the same draws."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxstruct._tape.operators import overload_with_generator

States = list[tuple[torch.Generator, torch.Generator]]  # a generator, and a frozen copy of it

_drawing = threading.RLock()  # threads share the default generators


def default_generators(devices: Iterable[torch.device]) -> list[torch.Generator] | None:
    """The generators that work on `devices` may draw from, or None if their state is out of reach."""
    found = [torch.default_generator]
    for device in dict.fromkeys(devices):
        if device.type in ("cpu", "meta"):
            continue
        module = torch.get_device_module(device)
        if not hasattr(module, "default_generators"):
            return None
        module.init()
        if device.type == "cuda" and module.is_current_stream_capturing():
            return None
        found.append(
            module.default_generators[module.current_device() if device.index is None else device.index]
        )
    return found


def freeze(generators: Iterable[torch.Generator]) -> States:
    return [(generator, generator.clone_state()) for generator in generators]


@contextlib.contextmanager
def rewound(states: States) -> Iterator[None]:
    with _drawing:
        current = [generator.get_state() for generator, _ in states]
        try:
            for generator, frozen in states:
                generator.set_state(frozen.get_state())
            yield
        finally:
            for (generator, _), state in zip(states, current, strict=True):
                generator.set_state(state)


def run_random(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> tuple[Any, Callable[..., Any] | None]:
    """Run `op`. Returns its result and a function that repeats it, or None if nothing can."""
    target = kwargs.get("device")
    defaults = default_generators([torch.device(target)] if target else [tensor.device for tensor in tensors])
    if defaults is None:
        return op(*args, **kwargs), None
    explicit = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Generator)]
    seeded = overload_with_generator(op) if op.namespace == "aten" else None
    with _drawing:
        if seeded is None:
            states = freeze(defaults + explicit)
            return op(*args, **kwargs), _repeater(op, states)
        # With a generator of its own, the draw cannot be disturbed by another thread's.
        shared = explicit[0] if explicit else defaults[-1]
        frozen = shared.clone_state()
        private = frozen.clone_state()
        result = seeded(*args, **kwargs | {"generator": private})
        shared.set_state(private.get_state())
    return result, lambda *args, **kwargs: seeded(*args, **kwargs | {"generator": frozen.clone_state()})


def _repeater(op: Any, states: States) -> Callable[..., Any]:
    def repeat(*args: Any, **kwargs: Any) -> Any:
        with rewound(states):
            return op(*args, **kwargs)

    return repeat
