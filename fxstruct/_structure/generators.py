"""One snapshot of random generators: torch's, Python's and NumPy's."""

import contextlib
import random
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
HOST_GENERATORS = {"Python": random, "NumPy": np.random}

drawing = threading.RLock()  # threads share the default generators


def default_generators() -> dict[str, object]:
    """Every generator that a program draws from without naming it."""
    found: dict[str, object] = {"torch": torch.default_generator, **HOST_GENERATORS}
    if torch.cuda.is_initialized():
        found |= {f"cuda:{index}": generator for index, generator in enumerate(torch.cuda.default_generators)}
    return found


def generators_of(devices: Iterable[torch.device]) -> list[torch.Generator] | None:
    """Torch's generators that work on `devices` may draw from, or None if their state is out of reach."""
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
        index = module.current_device() if device.index is None else device.index
        found.append(module.default_generators[index])
    return found


class GeneratorStates:
    """The states that some generators had when it was made. It takes no tensor memory."""

    __slots__ = ("_states",)

    def __init__(self, generators: Iterable[object]) -> None:
        self._states = [(generator, _state_of(generator)) for generator in generators]

    def comparable(self) -> list[object]:
        """Each state as plain Python values."""
        return [_comparable(state) for _, state in self._states]

    def moved(self) -> list[object]:
        """The generators that have been drawn from, or reseeded, since."""
        return [g for g, state in self._states if _comparable(_state_of(g)) != _comparable(state)]

    def restore(self) -> None:
        for generator, state in self._states:
            _set_state(generator, state)

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw the same numbers again, and then go on from where the generators are now."""
        with drawing:
            generators = [alias_of(generator) for generator, _ in self._states]
            now = GeneratorStates(generators)
            try:
                for generator, (_, state) in zip(generators, self._states, strict=True):
                    _set_state(generator, state)
                yield
            finally:
                now.restore()


def alias_of(generator: Any) -> Any:
    """A generator with the same state. Setting a GPU's own makes cuDNN seed its recurrent dropout again."""
    is_cuda = isinstance(generator, torch.Generator) and generator.device.type == "cuda"
    return generator.graphsafe_get_state() if is_cuda else generator


def _state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.clone_state()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.get_state())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _comparable(state: object) -> object:
    if isinstance(state, torch.Generator):
        return bytes(state.get_state().tolist())
    if isinstance(state, np.ndarray):
        return state.tobytes()
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    if isinstance(state, tuple) and not isinstance(state[0], int):  # Python's state is plain already
        return [_comparable(part) for part in state]
    return state
