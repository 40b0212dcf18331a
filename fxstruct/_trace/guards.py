"""What a trace took for granted, and whether it still holds."""

import copy
import operator
import os
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_modes, torch_modules, torch_tensors
from fxstruct._compat.torch_tracing import under_overrides
from fxstruct._structure import Kind, flatten, subclass
from fxstruct._structure.compare import first_difference, same_value
from fxstruct._structure.objects import CONTAINERS, SHARED
from fxstruct._structure.reachable import ABSENT, Place, unchanged
from fxstruct._structure.state import Snapshot
from fxstruct._trace import ambient


def describe(tensor: Tensor) -> tuple[object, ...]:
    """What a graph may have assumed about a tensor."""
    with torch_tensors.no_torch_function():
        dense = tensor.layout is torch.strided and not tensor.is_nested
        geometry = None if tensor.is_nested else tensor.shape, tensor.stride() if dense else tensor.layout
        is_wrapper = subclass.is_wrapper(tensor) and not subclass.is_opaque(tensor)
        inner = [describe(part) for part in subclass.innermost(tensor)] if is_wrapper else []
        return type(tensor), geometry, tensor.dtype, tensor.device, tensor.requires_grad, inner


class Signature:
    """The arguments and settings of one call, without their tensors."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        tensors, self.spec = flatten((args, kwargs), "inputs", fresh=True, closures=True)
        self.tensors = [describe(tensor) for tensor in tensors]
        self.settings = ambient.current()
        self.modes = (
            [type(mode) for mode in torch_modes.function_modes()],
            torch.get_default_device(),
            torch.is_inference_mode_enabled(),
            torch_modules.global_forward_hooks(),
        )

    def freeze(self) -> dict[str, object]:
        """Copy the opaque values, such as arrays. Returns the other opaque objects, and the classes."""
        watched: dict[str, object] = {}
        for row, node in enumerate(self.spec.nodes):
            if node.kind is Kind.OPAQUE and node.cls.__hash__ is None and not issubclass(node.cls, SHARED):
                node.context = copy.deepcopy(node.context)
            elif node.kind is Kind.OPAQUE or isinstance(node.context, type) or node.kind is Kind.REGISTERED:
                watched[self.spec.row_paths[row]] = node.context
            watched[f"{node.cls.__name__}@{id(node.cls)}"] = node.cls
        return watched

    def matches(self, other: "Signature") -> bool:
        if (self.tensors, self.settings, self.modes) != (other.tensors, other.settings, other.modes):
            return False
        rows = [[node.children for node in spec.nodes] for spec in (self.spec, other.spec)]
        return rows[0] == rows[1] and first_difference(self.spec, other.spec) is None


class _Described:
    """Stands for a tensor attribute. The graph reads those by name, so any like it will do."""

    def __init__(self, tensor: Tensor) -> None:
        self.description, self.attributes = describe(tensor), _attributes(tensor)

    def fits(self, value: object) -> bool:
        if not isinstance(value, Tensor) or describe(value) != self.description:
            return False
        then, now = self.attributes, _attributes(value)
        return now.keys() == then.keys() and all(map(unchanged, then.values(), now.values()))


def _attributes(tensor: Tensor) -> dict[str, object]:
    return subclass.attributes(tensor) if subclass.has_python_state(tensor) else {}


class Assumptions:
    """The Python state that a trace ran in. `hold` says whether it is still the same."""

    def __init__(self, state: Snapshot, modules: Collection[nn.Module]) -> None:
        by_name: set[int] = set()
        for place in state.places:
            if place.module in modules:
                tensors = {key: value for key, value in place.contents.items() if isinstance(value, Tensor)}
                by_name.update(map(id, tensors.values()))
                place.contents.update({key: _Described(tensor) for key, tensor in tensors.items()})
        places = [p for p in state.places if not (p.kind == "tensor" and id(p.owner) in by_name)]
        # Most places are a module's empty tables of hooks.
        self._empty = [p.owner for p in places if _is_empty_container(p)]
        self._places = [place for place in places if not _is_empty_container(place)]
        self._types = [(p.owner, type(p.owner)) for p in places if p.kind == "attributes"]
        self._tensors = [(tensor, describe(tensor)) for tensor in state.tensors if id(tensor) not in by_name]
        self._arrays = state.array_copies
        self._environment = None if state.own_names.isdisjoint({"environ", "getenv"}) else dict(os.environ)

    def hold(self) -> bool:
        return (
            not any(self._empty)
            and all(type(owner) is cls for owner, cls in self._types)
            and all(map(_is_as_traced, self._places))
            and all(describe(tensor) == description for tensor, description in self._tensors)
            and all(same_value(np.asarray(array), np.asarray(values)) for array, values in self._arrays)
            and (self._environment is None or self._environment == dict(os.environ))
        )


def _is_empty_container(place: Place) -> bool:
    return place.kind == "items" and not place.contents and type(place.owner) in CONTAINERS


def _is_as_traced(place: Place) -> bool:
    now = place.read()
    if list(now) == list(place.contents) and all(map(operator.is_, now.values(), place.contents.values())):
        return True
    if place.kind == "items" and list(now) != list(place.contents):  # a loop follows the order of the keys
        return False
    return len(now) == len(place.contents) and all(
        (value := now.get(key, ABSENT)) is old
        or (
            old.fits(value) if isinstance(old, _Described) else unchanged(*map(under_overrides, (old, value)))
        )
        for key, old in place.contents.items()
    )
