"""Every mutable place that a model, its inputs and its code lead to."""

import array
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import operator
import sys
import sysconfig
import threading
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fxstruct._compat import torch_modules, torch_tensors
from fxstruct._structure import codecs, objects, subclass
from fxstruct._structure.compare import same_value
from fxstruct._structure.generators import GENERATOR_TYPES
from fxstruct._structure.objects import ATOMS, SHARED, attributes_of, is_atom, namespace_of, set_attribute
from fxstruct._structure.spec import shortened

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
_LIBRARIES = frozenset({"torch", "numpy", "fxstruct", *sys.stdlib_module_names})
_STATEFUL = (threading.local, contextvars.ContextVar, bytearray, array.array, Iterator)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


@dataclasses.dataclass(eq=False)
class Place:
    """An object's items or attributes, a closure cell, or some global variables, as they were."""

    path: str
    owner: Any
    kind: str  # "items", "attributes", "tensor", "class", "cell", "globals" or "state"
    contents: dict[Any, Any]
    module: nn.Module | None = None  # set where the keys are that module's attribute names
    is_remote: bool = False  # reached only through a function that the model's own code names

    def read(self) -> dict[Any, Any]:
        if self.kind == "globals":
            return {name: self.owner.get(name, ABSENT) for name in self.contents}
        return _read(self.owner, self.kind)

    def name(self, key: object) -> str:
        if self.kind in ("cell", "state") or not self.path:
            return self.path or str(key)
        is_item = self.kind == "items" and self.module is None
        return shortened(self.path + (f"[{key!r}]" if is_item else f".{key}"))

    def changed_keys(self) -> list[Any]:
        now = self.read()
        keys = dict.fromkeys([*self.contents, *now])
        return [key for key in keys if not unchanged(self.contents.get(key, ABSENT), now.get(key, ABSENT))]

    def restore(self) -> None:
        if self.kind == "state" or not (keys := self.changed_keys()):
            return
        if self.kind == "items":
            _refill(self.owner, self.contents)
        elif self.kind == "cell":
            self.owner.cell_contents = self.contents[0]
        elif self.kind == "globals":
            self.owner.update({key: self.contents[key] for key in keys})
        else:
            base: Any = type if self.kind == "class" else object
            for key in keys:
                if key not in self.contents:
                    base.__delattr__(self.owner, key)
                else:
                    (type.__setattr__ if base is type else set_attribute)(self.owner, key, self.contents[key])


def unchanged(before: object, now: object) -> bool:
    return before is now or (isinstance(before, ATOMS) and same_value(before, now))


def _read(owner: Any, kind: str) -> dict[Any, Any]:
    if kind == "attributes":
        return attributes_of(owner)
    if kind == "tensor":
        return subclass.attributes(owner)
    if kind == "cell":
        return {0: owner.cell_contents}
    if kind == "state":
        return _state_of(owner)
    if kind == "class":  # Python keeps caches of its own under special names
        members = vars(owner).items()
        return {k: v for k, v in members if not k.startswith("_fxstruct") and (k[:2] != "__" or callable(v))}
    if isinstance(owner, dict):  # an OrderedDict keeps an order of its own
        return dict(objects.native_base(type(owner)).items(owner))
    return {id(item): item for item in owner} if isinstance(owner, set) else dict(enumerate(owner))


def _state_of(obj: Any) -> dict[Any, object]:
    """What can be seen of the state of an extension object. It can be compared, but not put back."""
    if isinstance(obj, threading.local):
        return {**vars(obj)}
    if isinstance(obj, contextvars.ContextVar):
        try:
            return {0: obj.get()}
        except LookupError:
            return {}
    if isinstance(obj, types.GeneratorType):
        return {"at": obj.gi_frame.f_lasti, **obj.gi_frame.f_locals} if obj.gi_frame else {}
    if isinstance(obj, Iterator):
        return {"shown": repr(obj), "left": operator.length_hint(obj)}
    return {0: bytes(obj)}


def _refill(owner: Any, contents: dict[Any, Any]) -> None:
    state = objects.items_of(owner)[2]
    objects.native_base(type(owner)).clear(owner)
    objects.fill(owner, list(contents), list(contents.values()), state)


class _Visit(NamedTuple):
    path: str
    obj: Any
    module: nn.Module | None = None  # set for a module's table of parameters, buffers or children
    is_remote: bool = False
    is_named: bool = False  # reached because some code names it, and not because something holds it


class Reachable:
    """The mutable places, tensors and generators that some objects lead to.

    The walk goes on through code: from an object to its class, from a function to its closure and to the
    globals that it names, and from a class or a Python module to the members that any such function names.
    In an installed package it follows names only within the files that define a `forward`.
    """

    def __init__(self, **roots: object) -> None:
        self.places: list[Place] = []
        self.tensors: list[Tensor] = []
        self.generators: list[object] = []
        self.arrays: list[np.ndarray] = []
        self.objects: dict[int, tuple[str, object]] = {}  # by id, with their paths
        self.own_names: set[str] = set()  # those in code that is not installed
        self._names: set[str] = {"forward"}
        self._members: defaultdict[str, list[tuple[Place, _Visit]]] = defaultdict(list)  # not yet named
        self._model_files: set[str] = set()
        pending = deque(_Visit(name, root) for name, root in roots.items())
        with torch_tensors.no_torch_function():
            while pending:
                visit = pending.popleft()
                obj = visit.obj
                if id(obj) not in self.objects and (isinstance(obj, type) or not is_atom(obj)):
                    if visit.is_named and isinstance(obj, types.FunctionType) and not self._follows(obj):
                        continue
                    self.objects[id(obj)] = visit.path, obj
                    pending += self._visit(visit)

    def _follows(self, function: types.FunctionType) -> bool:
        file = function.__code__.co_filename
        return file in self._model_files or not _is_installed(file)

    def _visit(self, visit: _Visit) -> Iterator[_Visit]:
        path, obj, _, is_remote, _ = visit
        inside = functools.partial(_Visit, is_remote=is_remote)
        if isinstance(obj, type):
            yield from self._visit_class(visit)
        elif isinstance(obj, types.ModuleType):
            if not _is_library(obj.__name__) and not _is_installed(vars(obj).get("__file__") or ""):
                place = Place(path, vars(obj), "globals", {}, None, is_remote)
                yield from self._add_members(place, vars(obj))
        elif isinstance(obj, types.FunctionType):
            yield from self._visit_function(visit)
        elif isinstance(obj, (staticmethod, classmethod, property)):
            yield visit._replace(obj=obj.fget if isinstance(obj, property) else obj.__func__)
        elif isinstance(obj, Tensor):
            self.tensors.append(obj)
            if not subclass.is_opaque(obj) and not subclass.is_wrapper(obj):
                yield from self._add(visit, "tensor")
            yield inside(type(obj).__name__, type(obj))
        elif isinstance(obj, GENERATOR_TYPES):
            self.generators.append(obj)
        elif isinstance(obj, np.ndarray):
            self.arrays.append(obj)
        elif isinstance(obj, nn.Module):
            forward = inspect.unwrap(type(obj).forward)
            self._model_files.add(getattr(getattr(forward, "__code__", None), "co_filename", ""))
            yield from self._add(visit._replace(module=obj), "attributes")
            yield from (inside(path, forward), inside(type(obj).__name__, type(obj)))
        elif not isinstance(obj, SHARED):
            yield from self._visit_instance(visit)

    def _visit_instance(self, visit: _Visit) -> Iterator[_Visit]:
        obj = visit.obj
        items: Iterable[object] = ()
        if isinstance(obj, (dict, list, set, deque)):
            yield from self._add(visit, "items")
        elif isinstance(obj, (tuple, frozenset)):
            items = obj
        elif isinstance(obj, types.MethodType):
            yield from (visit._replace(obj=obj.__self__), visit._replace(obj=obj.__func__))
        elif isinstance(obj, (functools.partial, types.MappingProxyType)):
            items = codecs.children_of(obj)
        elif isinstance(obj, _STATEFUL) and not objects.has_known_layout(type(obj)):
            yield from self._add(visit, "state")
        for index, item in enumerate(items):
            yield _Visit(shortened(f"{visit.path}[{index}]"), item, None, visit.is_remote)
        if namespace_of(obj) is not None or attributes_of(obj):
            yield from self._add(visit._replace(module=None), "attributes")
        if id(type(obj)) not in self.objects:
            yield _Visit(type(obj).__name__, type(obj), None, visit.is_remote)

    def _add(self, visit: _Visit, kind: str) -> Iterator[_Visit]:
        path, owner, module, is_remote, _ = visit
        place = Place(path, owner, kind, _read(owner, kind), module, is_remote)
        self.places.append(place)
        for key, value in place.contents.items():
            if kind == "attributes" and module is not None and key in torch_modules.TENSOR_AND_MODULE_TABLES:
                yield _Visit(path, value, module, is_remote)
            elif type(value) in ATOMS and not isinstance(value, type):
                continue
            elif module is None or not torch_modules.is_bookkeeping(key):
                yield _Visit(place.name(key), value, None, is_remote)

    def _visit_class(self, visit: _Visit) -> Iterator[_Visit]:
        cls = visit.obj
        yield from (visit._replace(path=base.__name__, obj=base) for base in cls.__bases__)
        if not _is_library(cls.__module__):
            place = Place(cls.__name__, cls, "class", _read(cls, "class"), None, visit.is_remote)
            yield from self._add_members(place, place.contents)
        elif cls.__module__.startswith("torch.nn.modules.") and cls is not nn.Module:  # it may be patched
            self.places.append(Place(cls.__name__, cls, "class", _read(cls, "class")))

    def _add_members(self, place: Place, members: dict[str, object]) -> Iterator[_Visit]:
        """Visit the members that code has named, and keep the others for when it does."""
        self.places.append(place)
        for name, value in list(members.items()):
            visit = _Visit(place.name(name), value, None, place.is_remote, True)
            is_special = place.kind == "class" and name.startswith("__")
            if name in self._names or is_special:
                place.contents[name] = value
                yield visit._replace(is_remote=True) if is_special else visit
            else:
                self._members[name].append((place, visit))

    def _visit_function(self, visit: _Visit) -> Iterator[_Visit]:
        function = visit.obj
        if _is_library(function.__module__):
            return
        is_remote = visit.is_remote or visit.is_named
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                yield from self._add(_Visit(name, cell, None, is_remote), "cell")
        for defaults in (function.__defaults__, function.__kwdefaults__):
            yield _Visit(f"the defaults of {function.__name__}", defaults, None, is_remote)
        if vars(function).keys() - {"__wrapped__"}:
            yield from self._add(_Visit(function.__name__, function, None, is_remote), "attributes")
        names = _names_in(function.__code__)
        if not _is_installed(function.__code__.co_filename):
            self.own_names |= names
            imported = sorted(names & sys.modules.keys() - function.__globals__.keys())
            yield from (_Visit(name, sys.modules[name], None, is_remote) for name in imported)
        for name in sorted(names - self._names):
            for place, member in self._members.pop(name, ()):
                place.contents[name] = member.obj
                yield member
        self._names |= names
        used = {name: function.__globals__[name] for name in sorted(names) if name in function.__globals__}
        if used:
            self.places.append(Place("", function.__globals__, "globals", used, None, is_remote))
            yield from (_Visit(name, value, None, is_remote, True) for name, value in used.items())


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that `code` may read, by name or through `getattr` with a literal."""
    names = {*code.co_names, *(c for c in code.co_consts if isinstance(c, str) and c.isidentifier())}
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(names.union(*inner))


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES and module != "__main__"


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "-packages" in file
