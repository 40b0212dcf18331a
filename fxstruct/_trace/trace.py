"""Tracing a model into a graph that returns a flat tuple, and refusing one whose Python has other effects."""

import contextlib
import keyword
import re
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import saved_tensors_hooks

from fxstruct._compat import torch_autograd, torch_callers, torch_modules, torch_tensors, torch_tracing
from fxstruct._errors import TraceError
from fxstruct._structure import Spec, flatten, unflatten
from fxstruct._structure.objects import hidden_tensors
from fxstruct._structure.reachable import Place
from fxstruct._structure.state import Snapshot, stand_ins
from fxstruct._trace.builder import Builder, refusal
from fxstruct._trace.examples import argument_names, refuse_lazy
from fxstruct._trace.guards import Assumptions, Signature
from fxstruct._trace.tracer import Tracer
from fxstruct.passes._markers import remove_regions
from fxstruct.passes._outline import OwnForward

_PRIVATE = re.compile(r"(^|\.)_")


class ModelGraph(OwnForward):
    """A GraphModule over a model's own layers, parameters and attributes."""

    _source: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__(nn.Module(), fx.Graph(), type(model).__name__)
        vars(self).update({name: vars(model)[name] for name in torch_modules.STATE_TABLES}, _source=model)
        self._fxstruct_copied: set[str] = set()  # children that stand in for the model's, with more in them
        self.training = model.training
        self.share_children()

    def share_children(self) -> None:
        own, shared = map(torch_modules.children_table, (self, self._source))
        own.update({name: child for name, child in shared.items() if name not in self._fxstruct_copied})

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        """Add `m` to the graph alone: the model's modules on the way to it are copied first."""
        *path, _ = names = target.split(".")
        if names[0] in torch_modules.children_table(self._source):
            self._fxstruct_copied.add(names[0])
        table = torch_modules.children_table(self)
        for name in path:
            if table.get(name) is None:
                break
            table[name] = torch_modules.with_own_children(table[name])
            table = torch_modules.children_table(table[name])
        return super().add_submodule(target, m)

    def delete_submodule(self, target: str) -> bool:
        """The model's modules stay, since a later call may trace them."""
        is_the_models = target.partition(".")[0] in (*torch_modules.children_table(self._source), "_source")
        return not is_the_models and super().delete_submodule(target)

    def remove_regions(self) -> None:
        """What `unmark` does to this graph."""
        remove_regions(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_source" not in vars(self):
                raise
            return getattr(vars(self)["_source"], name)

    def forward(self, *inputs: Any) -> Any:
        return self.run_graph(*inputs)


class Traced(NamedTuple):
    graph: ModelGraph  # returns one part for each place in `outputs`
    outputs: Spec
    constants: dict[str, object]
    signature: Signature
    assumptions: Assumptions

    def stands_for(self, signature: Signature) -> bool:
        return self.signature.matches(signature) and self.assumptions.hold()


def trace(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], selected: set[nn.Module]
) -> Traced:
    """Regions that are already marked label their nodes, except on the `selected` modules."""
    refuse_lazy(model, "transform")
    signature = Signature(args, kwargs)
    roots = {"model": model, **signature.freeze()}
    snapshot = Snapshot(**roots)
    try:
        builder, outputs = _trace_purely(model, args, kwargs, selected, snapshot, roots)
    finally:
        snapshot.restore()
    graph = ModelGraph(model)
    vars(graph).update(builder.constants)
    graph.graph = builder.graph
    assumptions = Assumptions(snapshot, builder.paths)
    return Traced(graph, outputs, builder.constants, signature, assumptions)


class _NeedsBackward(Exception):
    pass


def _refuse_to_unpack(_: None) -> Any:
    raise _NeedsBackward


def _check_host_effects(snapshot: Snapshot) -> None:
    if not all(isinstance(generator, torch.Generator) for generator in snapshot.random.moved()):
        raise refusal("it draws from Python's or NumPy's random generator")
    for array in snapshot.changed_arrays():
        raise refusal(f"calling it writes to the array {snapshot.objects[id(array)][0]}")


def _trace_purely(
    model: nn.Module,
    args: Any,
    kwargs: Any,
    selected: set[nn.Module],
    snapshot: Snapshot,
    roots: dict[str, Any],
) -> tuple[Builder, Spec]:
    """Trace, and refuse a model whose Python has effects that the graph would not have."""

    as_compiling, saving, leaves = False, False, set[nn.Module]()

    def attempt(state: Snapshot) -> tuple[Builder, Spec]:
        nonlocal as_compiling, saving
        while True:
            try:
                with contextlib.ExitStack() as contexts:
                    if as_compiling:
                        contexts.enter_context(torch_tracing.claiming_to_compile())
                    if not saving and torch_autograd.hooks_are_allowed():
                        contexts.enter_context(saved_tensors_hooks(lambda _: None, _refuse_to_unpack))
                    tracer = Tracer(Builder(model, state), selected, leaves)
                    return _trace_once(model, args, kwargs, tracer, state)
            except _NeedsBackward:  # the forward itself differentiates
                saving = True
            except TraceError as error:
                # Libraries often have a path for compilers that does not look at data.
                if as_compiling:
                    if (layer := _leaf_for(error)) in leaves or layer not in set(model.modules()):
                        raise
                    leaves.add(layer)
                as_compiling = True
            except RuntimeError as error:  # torch.func forbids the hooks
                if saving or "saved tensor hooks" not in str(error):
                    raise
                saving = True
            state.rewind()

    builder, outputs = attempt(snapshot)
    _check_host_effects(snapshot)
    changes = list(_python_changes(snapshot, builder))
    for place, key in changes:
        if not place.is_remote and not _PRIVATE.search(place.name(key)):
            raise refusal(f"calling it changes {place.name(key)}")
    if changes:
        # Caches that a first call fills are harmless if a second call then does the same.
        cached = [tensor for place, key in changes for tensor in hidden_tensors(place.read().get(key))]
        saves_work = bool(cached) and all(builder.is_traced(t) and builder.is_fixed(t) for t in cached)
        filled = Snapshot(**roots)
        try:
            again, _ = attempt(filled)
            differs = str(again.graph) != str(builder.graph) and not saves_work
            if differs or any(_python_changes(filled, again)):
                raise refusal(f"calling it changes {changes[0][0].name(changes[0][1])}")
        finally:
            filled.restore()
    return builder, outputs


def _leaf_for(error: TraceError) -> Any:
    """The module that can be one node instead: a layer of `torch.nn`, or the caller of compiled code."""
    layer = caller = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if torch_callers.enters_compiled_code(frame):
            return caller
        if not (module := frame.f_globals.get("__name__", "")).startswith("fxstruct."):
            own = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
            layer, caller = own if module.startswith("torch.nn.") else None, caller if own is None else own
    return layer


def _python_changes(state: Snapshot, builder: Builder) -> Iterator[tuple[Place, object]]:
    """The changes that the graph does not make."""
    for place in state.places:
        for key in place.changed_keys():
            old, new = place.contents.get(key), place.read().get(key)
            # An override comes and goes with the marks of any instance, which may be collected at any time.
            is_override = any(torch_tracing.under_overrides(value) is not value for value in (old, new))
            if not is_override and not (place.module in builder.paths and isinstance(new, Tensor)):
                yield place, key


def with_stand_ins(args: Any, kwargs: Any) -> tuple[Any, Any, list[Tensor]]:
    """The example, rebuilt around tensors that autograd does not tie to its own, and those tensors."""
    given, spec = flatten((args, kwargs), closures=True)
    tensors, _ = stand_ins(given)
    args, kwargs = unflatten(tensors, spec, in_place=True)
    return args, kwargs, tensors


def _trace_once(
    model: nn.Module, args: Any, kwargs: Any, tracer: Tracer, state: Snapshot
) -> tuple[Builder, Spec]:
    """Run the model under the tracer, on stand-ins for its inputs. Return the graph and the output's spec."""
    args, kwargs, tensors = with_stand_ins(args, kwargs)
    builder = tracer.builder
    with torch_tensors.no_torch_function():
        for name, value in zip(_input_names(model, args, kwargs), (*args, *kwargs.values()), strict=True):
            builder.add_input(name, value)
    inputs = Snapshot(args=args, kwargs=kwargs)
    try:
        with tracer.tracing():
            output = model(*args, **kwargs)
        _check_host_effects(inputs)
        for place, key in _python_changes(inputs, builder):
            is_set = place.kind == "tensor" and builder.is_traced(place.owner) and key in place.read()
            if not is_set and id(place.owner) not in state.objects and place.kind != "globals":
                raise refusal(f"calling it changes {place.name(key)}")
        with torch_tensors.no_torch_function():
            for tensor in tensors:
                builder.node_of(tensor)  # notices the attributes that were set on it
            for place in state.places:
                for key in place.changed_keys() if place.module in builder.paths else ():
                    if isinstance(value := place.read().get(key), Tensor):
                        builder.act(setattr, place.module, key, value)
            given = set(map(id, tensors))
            parts, outputs = builder.take_apart(output, "output", lambda part: id(part) in given)
        builder.graph.output(tuple(parts))
        builder.drop_unread_inputs()
        return builder, outputs
    finally:
        inputs.places = [p for p in inputs.places if id(p.owner) not in state.objects and p.kind != "globals"]
        inputs.restore()


def _input_names(model: nn.Module, args: Any, kwargs: Any) -> list[str]:
    names = [*argument_names(model, len(args)), *kwargs]
    usable = {name for name in names if name.isidentifier() and not keyword.iskeyword(name)} - {"self"}
    return [name if name in usable else f"input_{index}" for index, name in enumerate(names)]
