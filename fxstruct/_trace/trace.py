"""One traced graph, and the conditions under which it stands for the model."""

import contextlib
import inspect
import keyword
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_autograd, torch_modes, torch_modules, torch_tensors, torch_tracing
from fxstruct._errors import TraceError
from fxstruct._regions.selectors import Selectors, select
from fxstruct._structure import subclass
from fxstruct._structure.compare import first_difference
from fxstruct._structure.state import (
    ABSENT,
    Place,
    Reachable,
    Snapshot,
    comparable,
    detached,
    generator_state,
    unchanged,
)
from fxstruct._structure.walk import ATOMS, Spec, flatten, unflatten
from fxstruct._trace import ambient, nodes
from fxstruct._trace.builder import Builder, refusal
from fxstruct._trace.tracer import Tracer
from fxstruct.passes import mark_regions, outline_regions
from fxstruct.passes._outline import OwnForward
from fxstruct.passes._restore import return_through


class ModelGraph(OwnForward):
    """A GraphModule over a model's own layers, parameters and attributes."""

    _source: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__(nn.Module(), fx.Graph(), type(model).__name__)
        vars(self)["_source"] = model
        vars(self).update(
            {
                name: vars(model)[name]
                for name in (*torch_modules.MODULE_TABLES, *torch_modules.STATE_DICT_HOOKS)
            }
        )
        self.training = model.training
        torch_modules.children_table(self).update(torch_modules.children_table(model))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_source" not in vars(self):
                raise
            return getattr(vars(self)["_source"], name)

    def forward(self, *inputs: Any) -> Any:
        return self.run_graph(*inputs)


def describe(value: Any) -> Any:
    """What a graph may have assumed about a tensor."""
    with torch_tensors.no_torch_function():
        layout = value.stride() if value.layout is torch.strided and not value.is_nested else value.layout
        shape = None if value.is_nested else value.shape
        parts = subclass.inner_tensors(value)[0].values() if subclass.is_wrapper(value) else ()
        inner = [describe(part) for part in parts if isinstance(part, Tensor)]
        return type(value), shape, layout, value.dtype, value.device, value.requires_grad, inner


class Call:
    """The arguments and settings of one call, without their data."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors, self.spec = flatten((args, kwargs), "inputs")
        self.tensors = [describe(tensor) for tensor in tensors]
        self.settings = ambient.current()
        self.modes = [type(mode) for mode in torch_modes.function_modes()], torch.get_default_device()

    def matches(self, other: "Call") -> bool:
        same = (self.tensors, self.settings, self.modes) == (other.tensors, other.settings, other.modes)
        return same and first_difference(self.spec, other.spec) is None


class _Described:
    """Stands for a tensor attribute. The graph reads those by name, so any like it will do."""

    def __init__(self, tensor: Tensor) -> None:
        self.description, self.attributes = describe(tensor), subclass.attributes(tensor)

    def fits(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or describe(value) != self.description:
            return False
        return all(unchanged(old, vars(value).get(name, ABSENT)) for name, old in self.attributes.items())


class Trace:
    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], regions: Selectors | None
    ) -> None:
        self.call = Call(args, kwargs)
        selected = set() if regions is None else set(select(model, regions).values())
        snapshot = Snapshot(model=model)
        try:
            builder, spec, outputs = _trace_purely(model, args, kwargs, selected, snapshot)
        finally:
            snapshot.restore()
        self._places = snapshot.places
        for place in self._places:
            if place.module in builder.paths:
                place.contents.update(
                    {k: _Described(v) for k, v in place.contents.items() if isinstance(v, Tensor)}
                )
        self.module = ModelGraph(model)
        self.constants = builder.constants
        vars(self.module).update(builder.constants)
        builder.graph.output(tuple(outputs))
        self.module.graph = builder.graph
        if regions is not None:
            mark_regions(self.module, regions, model=model)
        return_through(self.module, spec, outputs, nodes.assemble)
        outline_regions(self.module)
        self.run: Any = self.module.run_graph

    def stands_for(self, call: Call) -> bool:
        return self.call.matches(call) and all(map(_is_as_traced, self._places))


def _is_as_traced(place: Place) -> bool:
    now = place.read()
    return len(now) == len(place.contents) and all(
        (value := now.get(key, ABSENT)) is old
        or (old.fits(value) if isinstance(old, _Described) else unchanged(old, value))
        for key, old in place.contents.items()
    )


class _NeedsBackward(Exception):
    pass


def _refuse_to_unpack(_: None) -> Any:
    raise _NeedsBackward


def _check_host_randomness(snapshot: Snapshot) -> None:
    for generator, state in snapshot.random_states:
        if not isinstance(generator, torch.Generator) and comparable(
            generator_state(generator)
        ) != comparable(state):
            raise refusal("it draws from Python's or NumPy's random generator")


def _trace_purely(
    model: nn.Module, args: Any, kwargs: Any, selected: set[nn.Module], snapshot: Snapshot
) -> tuple[Builder, Spec, list[fx.Node]]:
    """Trace, and refuse a model whose Python has effects that the graph would not have."""

    as_compiling, saving = False, False

    def trace(state: Reachable) -> tuple[Builder, Spec, list[fx.Node]]:
        nonlocal as_compiling, saving
        while True:
            try:
                with contextlib.ExitStack() as contexts:
                    if as_compiling:
                        contexts.enter_context(torch_tracing.claiming_to_compile())
                    if not saving and torch_autograd.hooks_are_allowed():
                        contexts.enter_context(
                            torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_to_unpack)
                        )
                    return _trace(model, args, kwargs, selected, state)
            except _NeedsBackward:  # the forward itself differentiates
                saving = True
            except TraceError:  # libraries often have a path for compilers that does not look at data
                if as_compiling:
                    raise
                as_compiling = True
            except RuntimeError as error:  # torch.func forbids the hooks
                if saving or "saved tensor hooks" not in str(error):
                    raise
                saving = True
            snapshot.restore()

    traced = trace(snapshot)
    _check_host_randomness(snapshot)
    if changed := list(_python_changes(snapshot)):
        # Private caches that a first call fills are harmless if a second call is then the same.
        filled = Reachable(model=model)
        public = [name for name in changed if "._" not in name]
        if public or str(trace(filled)[0].graph) != str(traced[0].graph) or any(_python_changes(filled)):
            raise refusal(f"calling it changes {(public or changed)[0]}")
    return traced


def _python_changes(state: Reachable) -> Iterator[str]:
    for place in state.places:
        for key in place.changed_keys():
            if not (place.module and isinstance(place.read().get(key), Tensor)):
                yield place.name(key)


def _trace(
    model: nn.Module, args: Any, kwargs: Any, selected: set[nn.Module], state: Reachable
) -> tuple[Builder, Spec, list[fx.Node]]:
    tensors, spec = flatten((args, kwargs))
    args, kwargs = unflatten([detached(tensor) for tensor in tensors], spec)
    builder = Builder(model, state)
    containers = {}
    for name, value in zip(_input_names(model, args, kwargs), (*args, *kwargs.values()), strict=True):
        node = builder.graph.placeholder(name)
        builder.bind(value, node)
        if not isinstance(value, (Tensor, tuple, *ATOMS)):
            containers[id(value)] = node
    inputs = Snapshot(args=args, kwargs=kwargs)
    tracer = Tracer(builder, selected)
    try:
        with tracer.tracing():
            output = model(*args, **kwargs)
        _check_host_randomness(inputs)
        for name in _python_changes(inputs):
            raise refusal(f"calling it changes {name}")
        with torch_tensors.no_torch_function():
            for place in state.places:
                for key in place.changed_keys() if place.module in builder.paths else ():
                    if isinstance(value := place.read().get(key), Tensor):
                        builder.call(setattr, place.module, key, value)
            parts, spec = flatten(output, "output", whole=lambda obj: id(obj) in containers)
            builder.check_leaves(spec.leaves)
            return builder, spec, [containers.get(id(part)) or builder.node_of(part) for part in parts]
    finally:
        inputs.restore()


def _input_names(model: nn.Module, args: Any, kwargs: Any) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    names = [*named[: len(args)], *[""] * (len(args) - len(named)), *kwargs]
    usable = (name.isidentifier() and not keyword.iskeyword(name) and name != "self" for name in names)
    return [
        name if fine else f"input_{index}"
        for index, (name, fine) in enumerate(zip(names, usable, strict=True))
    ]
