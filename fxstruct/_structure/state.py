"""Everything that running a model can change, captured so that it can be compared or put back."""

import contextlib
import dataclasses
import inspect
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_modules, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._structure import subclass
from fxstruct._structure.compare import same_value
from fxstruct._structure.walk import ATOMS, SHARED, attributes_of, set_attribute

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
_LIBRARIES = ("torch.", "fxstruct.")


@dataclasses.dataclass(eq=False)
class Place:
    """A mutable object's items, attributes, closure cell or global variables, as they were."""

    path: str
    owner: Any
    kind: str
    contents: dict[Any, Any]
    module: nn.Module | None = None  # set where the keys are that module's attribute names

    def read(self) -> dict[Any, Any]:
        if self.kind == "globals":
            return {name: self.owner.get(name, ABSENT) for name in self.contents}
        return _read(self.owner, self.kind)

    def name(self, key: Any) -> str:
        if self.kind in ("cell", "globals"):
            return self.path or str(key)
        return f"{self.path}.{key}" if self.kind == "attributes" or self.module else f"{self.path}[{key!r}]"

    def changed_keys(self) -> list[Any]:
        now = self.read()
        keys = dict.fromkeys([*self.contents, *now])
        return [key for key in keys if not unchanged(self.contents.get(key, ABSENT), now.get(key, ABSENT))]

    def restore(self) -> None:
        if not (keys := self.changed_keys()):
            return
        if self.kind == "items":
            self.owner.clear()
            refill = self.owner.update if isinstance(self.owner, (dict, set)) else self.owner.extend
            refill(self.contents if isinstance(self.owner, dict) else self.contents.values())
        elif self.kind == "cell":
            self.owner.cell_contents = self.contents[0]
        elif self.kind == "globals":
            self.owner.update({key: self.contents[key] for key in keys})
        else:
            for key in keys:
                if key in self.contents:
                    set_attribute(self.owner, key, self.contents[key])
                else:
                    object.__delattr__(self.owner, key)


def unchanged(before: Any, now: Any) -> bool:
    return before is now or (isinstance(before, ATOMS) and same_value(before, now))


def _read(owner: Any, kind: str) -> dict[Any, Any]:
    if kind == "attributes":
        return attributes_of(owner)
    if kind == "cell":
        return {0: owner.cell_contents}
    if isinstance(owner, dict):
        return dict(dict.items(owner))
    return {id(item): item for item in owner} if isinstance(owner, set) else dict(enumerate(owner))


class Reachable:
    """The mutable places, tensors and generators that some objects lead to.

    The walk enters each module's `forward` and forward hooks, for their closures and global variables.
    """

    def __init__(self, **roots: Any) -> None:
        self.places: list[Place] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.arrays: list[np.ndarray] = []
        seen: dict[int, Any] = {}
        pending: deque[tuple[str, Any, nn.Module | None]] = deque(
            (name, root, None) for name, root in roots.items()
        )
        while pending:
            path, obj, module = pending.popleft()
            if not isinstance(obj, ATOMS) and id(obj) not in seen:
                seen[id(obj)] = obj
                pending += self._visit(path, obj, module)

    def _add(
        self, path: str, owner: Any, kind: str, contents: dict[Any, Any], module: Any = None
    ) -> Iterator[Any]:
        place = Place(path, owner, kind, contents, module)
        self.places.append(place)
        for key, value in contents.items():
            if kind == "attributes" and module is not None and key in torch_modules.TENSOR_AND_MODULE_TABLES:
                yield path, value, module
            elif not (module is not None and torch_modules.is_bookkeeping(key)):
                yield place.name(key), value, None

    def _visit(self, path: str, obj: Any, module: nn.Module | None) -> Iterator[Any]:
        if isinstance(obj, Tensor):
            self.tensors.append(obj)
        elif isinstance(obj, (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)):
            self.generators.append(obj)
        elif isinstance(obj, np.ndarray):
            self.arrays.append(obj)
        elif isinstance(obj, nn.Module):
            yield from self._add(path, obj, "attributes", attributes_of(obj), obj)
            yield path, inspect.unwrap(type(obj).forward), None
        elif isinstance(obj, types.MethodType):
            yield from ((path, obj.__self__, None), (path, obj.__func__, None))
        elif isinstance(obj, types.FunctionType):
            yield from self._visit_function(obj)
        elif isinstance(obj, (tuple, frozenset)):
            yield from ((f"{path}[{index}]", item, None) for index, item in enumerate(obj))
        elif isinstance(obj, (dict, list, set, deque)):
            yield from self._add(path, obj, "items", _read(obj, "items"), module)
        if not isinstance(obj, (Tensor, *SHARED)) and (attributes := attributes_of(obj)):
            yield from self._add(path, obj, "attributes", attributes)

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        if (function.__module__ or "").startswith(_LIBRARIES):
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                yield from self._add(name, cell, "cell", _read(cell, "cell"))
        names = function.__globals__.keys() & set(function.__code__.co_names)
        data = (*ATOMS, dict, list, set, deque, Tensor, torch.Generator)
        used = {
            name: value for name in sorted(names) if isinstance(value := function.__globals__[name], data)
        }
        if used:
            yield from self._add("", function.__globals__, "globals", used)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def comparable(state: Any) -> Any:
    """A generator's state as plain Python values."""
    if isinstance(state, (tuple, dict)):
        return [comparable(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tolist() if hasattr(state, "tolist") else state


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def default_generators() -> dict[str, Any]:
    found = {"torch": torch.default_generator, "Python": random, "NumPy": np.random}
    if torch.cuda.is_initialized():
        found |= {f"cuda:{index}": generator for index, generator in enumerate(torch.cuda.default_generators)}
    return found


class Snapshot(Reachable):
    """Also holds the tensors' data and gradients, and the state of every generator."""

    def __init__(self, **roots: Any) -> None:
        super().__init__(**roots)
        self.random_states = [
            (g, generator_state(g)) for g in (*default_generators().values(), *self.generators)
        ]
        self._arrays = [(array, array.copy()) for array in self.arrays if array.flags.writeable]
        with torch_tensors.no_torch_function(), torch.no_grad():
            self._gradients = [(t, t.grad) for t in self.tensors if t.is_leaf and t.requires_grad]
            held = [*self.tensors, *(grad for _, grad in self._gradients if grad is not None)]
            self._data = [
                (t, _copy(t), torch_tensors.version(t)) for tensor in held for t in _with_data(tensor)
            ]

    def restore(self) -> None:
        for place in self.places:
            place.restore()
        for generator, state in self.random_states:
            _set_generator_state(generator, state)
        for array, values in self._arrays:
            array[...] = values
        with torch_tensors.no_torch_function(), torch.no_grad():
            for tensor, gradient in self._gradients:
                tensor.grad = gradient
            for tensor, copy, version in self._data:
                untouched = torch_storage.is_copy_on_write(tensor) and torch_tensors.data_address(
                    tensor
                ) == torch_tensors.data_address(copy)
                if not untouched and not torch.equal(tensor, copy):
                    if tensor.shape == copy.shape:
                        tensor.copy_(copy)
                    else:
                        tensor.data = copy.clone()
                torch_tensors.set_version((tensor,), (version,))


def _with_data(tensor: Tensor) -> list[Tensor]:
    if subclass.is_wrapper(tensor):
        parts = subclass.inner_tensors(tensor)[0].values()
        return [inner for part in parts if isinstance(part, Tensor) for inner in _with_data(part)]
    plain = (
        is_ordinary(tensor) and not tensor.is_inference() and not torch_tensors.is_functorch_wrapper(tensor)
    )
    return [tensor] if plain else []


def _copy(tensor: Tensor) -> Tensor:
    # Buffers are usually written to, and a lazy copy would then move them to another address.
    copy = torch_storage.lazy_copy(tensor) if isinstance(tensor, nn.Parameter) else None
    return tensor.clone() if copy is None else copy


def detached(tensor: Tensor) -> Tensor:
    """A stand-in for an input, with the same type and need for a gradient, that can be written to."""
    with torch_tensors.no_torch_function():
        copy = tensor.detach().clone()
        if tensor.requires_grad:
            with torch.enable_grad():
                copy = copy.requires_grad_() if tensor.is_leaf else copy.requires_grad_().clone()
    return copy
