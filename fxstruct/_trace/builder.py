"""Building the graph: which node stands for each tensor that the model touches."""

import itertools
import operator
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._errors import TraceError, users_line
from fxstruct._structure import Kind, Spec, flatten, subclass
from fxstruct._structure.build import fresh_copy
from fxstruct._structure.generators import default_generators
from fxstruct._structure.objects import attributes_of, captured, hidden_tensors, is_atom
from fxstruct._structure.reachable import ABSENT, Reachable, unchanged
from fxstruct._structure.walk import walk
from fxstruct._trace import nodes
from fxstruct._trace.effects import note_effect

_LITERALS = (
    type(None), bool, int, float, complex, str, type(Ellipsis), torch.dtype, torch.device, torch.layout,
    torch.memory_format,
)  # fmt: skip
_SPELLED_OUT = (tuple, list, dict, slice, torch.Size)
_DEEPEST_LITERAL = 8
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_RESERVED = {*dir(fx.GraphModule), "meta", "run_graph", "plan", "restore_outputs"}


def user_frame() -> tuple[str, int]:
    """The file and line of the model's code that is running."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def refusal(cause: str) -> TraceError:
    return TraceError(
        f"transform cannot trace this model, because {cause}. One static graph cannot express that. "
        'Use fxstruct.mark(model) or torch.compile(model, backend="fxstruct"), which run the Python.'
    )


class Builder:
    def __init__(self, model: nn.Module, state: Reachable) -> None:
        self.graph = fx.Graph()
        self.constants: dict[str, Any] = {}
        self.meta: dict[str, Any] = {}  # given to each new node
        named = list(model.named_modules(remove_duplicate=False))
        self.paths = {module: path for path, module in reversed(named)}
        self.attributes = {
            id(value): self.attribute_path(place.module, key)
            for place in reversed(state.places)
            if place.module in self.paths
            for key, value in place.contents.items()
            if isinstance(value, (Tensor, torch.Generator))
        }
        self._state = state.objects
        self._inputs: dict[int, tuple[object, fx.Node]] = {}  # the objects in them that are not tensors
        self._fixed: set[fx.Node] = set()
        # Weak, so that tracing holds no more memory than a forward without gradients.
        self._known: dict[int, tuple[weakref.ref[Tensor], fx.Node, dict[str, Any]]] = {}
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def attribute_path(self, module: Any, name: str = "") -> str:
        path = ".".join(filter(None, (self.paths[module], name)))
        return f"_source.{path}".rstrip(".") if not path or path.partition(".")[0] in _RESERVED else path

    def add(
        self, op: str, target: Any, args: Any = (), kwargs: Any = None, name: str | None = None
    ) -> fx.Node:
        node = self.graph.create_node(op, target, args, kwargs, name)
        node.meta.update(self.meta)
        drawn = re.search("rand|normal|uniform|bernoulli|dropout|empty", str(target))
        if op.startswith("call_") and not drawn and self._fixed.issuperset(node.all_input_nodes):
            self._fixed.add(node)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.add("call_function", target, *self.arguments(args, kwargs))

    def act(self, target: Any, *args: Any) -> None:
        """Add a call that is made for its effect alone."""
        note_effect(self.call(target, *args))

    def arguments(
        self, args: Sequence[object], kwargs: dict[str, object]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return tuple(map(self.argument, args)), {name: self.argument(value) for name, value in kwargs.items()}

    def constant(self, value: Any) -> fx.Node:
        name = f"_{getattr(value, '__name__', type(value).__name__).strip('<>_')}_{len(self.constants)}"
        name = name if name.isidentifier() else f"_constant_{len(self.constants)}"
        self.constants[name] = value
        return self.add("get_attr", name)

    def is_traced(self, tensor: Tensor) -> bool:
        entry = self._known.get(id(tensor))
        return entry is not None and entry[0]() is tensor and entry[1].op != "get_attr"

    def is_fixed(self, tensor: Tensor) -> bool:
        """Whether `tensor` was computed from no input and no state, as positions and causal masks are."""
        return self.node_of(tensor) in self._fixed

    def add_input(self, name: str, value: object) -> fx.Node:
        """A placeholder, and a node for each object in it. `drop_unread_inputs` removes those never used."""
        node = self.graph.placeholder(name)
        found, spec = walk(value, fresh=True, closures=True)
        rows = [row for row, part in enumerate(spec.nodes) if row and part.kind is not Kind.ATOM]
        parts = self.add("call_function", nodes.parts_of, (node, rows)) if rows else node
        items = [self.add("call_function", operator.getitem, (parts, index)) for index in range(len(rows))]
        for row, source in zip([0, *rows], [node, *items], strict=True):
            if isinstance(found[row], Tensor):
                self._bind_tensor(found[row], source)
            elif spec.nodes[row].kind is not Kind.ATOM:
                self._inputs[id(found[row])] = found[row], source
        return node

    def drop_unread_inputs(self) -> None:
        for parts in self.graph.find_nodes(op="call_function", target=nodes.parts_of):
            for item in [item for item in parts.users if not item.users]:
                self.graph.erase_node(item)
            rows: Any = parts.args[1]
            parts.update_arg(1, [rows[item.args[1]] for item in parts.users])
            for index, item in enumerate(list(parts.users)):
                item.update_arg(1, index)
            if not parts.users:
                self.graph.erase_node(parts)
        placeholders = self.graph.find_nodes(op="placeholder")
        for earlier, later in itertools.pairwise(placeholders):
            earlier.append(later)

    def bind(self, result: object, node: fx.Node, *, check: bool = False) -> None:
        """Note that `node` computes `result`. With `check`, its Python values may depend on data."""
        tensors, spec = flatten(result, "result", fresh=True)
        parts = spec.nodes[1:] if isinstance(result, (tuple, list)) else spec.nodes
        check = check and any(part.kind is not Kind.TENSOR and part.cls is not type(None) for part in parts)
        if isinstance(result, Tensor) and len(tensors) == 1 and not check:
            return self._bind_tensor(result, node)
        top = enumerate(result) if isinstance(result, (tuple, list)) else ()
        items = {index: item for index, item in top if isinstance(item, Tensor)}
        if check or len(set(map(id, items.values()))) < len(tensors):
            node = self.add("call_function", nodes.tensors_of, (node, self.constant(spec), users_line()))
            node = note_effect(node) if check else node
            items = dict(enumerate(tensors))
        for index, tensor in items.items():
            self._bind_tensor(tensor, self.add("call_function", operator.getitem, (node, index)))

    def _bind_tensor(self, tensor: Tensor, node: fx.Node) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), node, subclass.attributes(tensor)
        if node.op == "get_attr":
            return
        if subclass.is_wrapper(tensor):
            for name, part in vars(tensor).items():
                if isinstance(part, Tensor) and not self.is_traced(part):
                    self._bind_tensor(part, self.add("call_function", getattr, (node, name)))
        self.note_made(tensor)

    def note_made(self, tensor: Tensor) -> None:
        """Memory that this run made must never be taken for a constant."""
        if subclass.has_storage(tensor):
            self._storages.add(tensor.untyped_storage())

    def argument(self, value: Any) -> Any:
        """`value` as an argument of a node."""
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, fx.Node) or type(value) in _LITERALS:
            return value
        if _can_spell(value, set(), _DEEPEST_LITERAL):
            if type(value) is dict:
                return {key: self.argument(item) for key, item in value.items()}
            if type(value) is slice:
                return slice(*self.argument((value.start, value.stop, value.step)))
            return (list if type(value) is list else tuple)(map(self.argument, value))
        if self._outlives_the_call(value):
            return self._reference(value)
        if is_atom(value) or (callable(value) and not any(map(self.is_traced, hidden_tensors(value)))):
            return self.constant(value)
        parts, spec = self.take_apart(value, "an argument", lambda part: isinstance(part, Tensor))
        return self.call(nodes.assemble, self.constant(spec), parts)

    def take_apart(
        self, value: object, name: str, whole: Callable[[object], bool]
    ) -> tuple[list[fx.Node], Spec]:
        """A spec that makes `value` anew for each call, around its tensors and what outlives the call."""
        parts, spec = flatten(
            value, name, lambda part: whole(part) or self._outlives_the_call(part), fresh=True
        )
        for row, leaf in spec.opaque().items():
            if any(map(self.is_traced, hidden_tensors(leaf))):
                raise refusal(
                    f"{spec.row_paths[row]} is a {type(leaf).__name__} that captures "
                    f"a tensor of this one call ({users_line()})"
                )
            if isinstance(leaf, types.FunctionType) and not all(map(self._is_constant, captured(leaf))):
                raise refusal(f"{spec.row_paths[row]} is a function that captures an object of this one call")
            spec.nodes[row].context = fresh_copy(leaf, spec, row)  # it may be a view of an input's array
        return [self.node_of(p) if isinstance(p, Tensor) else self._reference(p) for p in parts], spec

    def _outlives_the_call(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return id(value) in self._state
        if is_atom(value):
            return False
        return id(value) in self._inputs or id(value) in self._state or _is_singleton(value)

    def _is_constant(self, value: object) -> bool:
        if type(value) is tuple:
            return all(map(self._is_constant, value))
        return is_atom(value) or callable(value) or id(value) in self._state

    def _reference(self, value: object) -> fx.Node:
        if id(value) in self.attributes:
            return self.add("get_attr", self.attributes[id(value)])
        if isinstance(value, nn.Module) and value in self.paths:
            return self.add("get_attr", self.attribute_path(value))
        return self._inputs[id(value)][1] if id(value) in self._inputs else self.constant(value)

    def node_of(self, tensor: Tensor) -> fx.Node:
        """Return the node that computes `tensor`, after recording any attribute that was set on it."""
        entry = self._known.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            self._bind_tensor(tensor, self._source_of(tensor))
        _, node, known = self._known[id(tensor)]
        if node.op != "get_attr":  # setting an attribute is not a torch call, so it is noticed on use
            for name, value in subclass.attributes(tensor).items():
                if not unchanged(known.get(name, ABSENT), value):
                    known[name] = value
                    self.act(setattr, node, name, value)
        return node

    def _source_of(self, tensor: Tensor) -> fx.Node:
        """Return a node for a tensor that no traced call made: an attribute, a constant or a new wrapper."""
        if id(tensor) in self.attributes:
            return self.add("get_attr", self.attributes[id(tensor)])
        if id(tensor) in self._state:
            return self.constant(tensor)
        made = subclass.has_storage(tensor) and tensor.untyped_storage() in self._storages
        if subclass.is_wrapper(tensor):
            parts, context = subclass.inner_tensors(tensor)
            if any(isinstance(part, Tensor) and self.is_traced(part) for part in parts.values()):
                node = self.call(subclass.rewrap, type(tensor), parts, context, subclass.layout_of(tensor))
                for name, value in subclass.attributes(tensor).items():
                    self.act(setattr, node, name, value)
                return self.add("call_method", "requires_grad_", (node,)) if tensor.requires_grad else node
        elif subclass.has_storage(tensor) and not tensor.untyped_storage().resizable() and not made:
            # The memory is an array's or a buffer's, which the guards compare by value.
            return self.add("call_method", "clone", (self.constant(tensor.clone()),))  # each call has its own
        elif made:
            raise refusal(
                f"a {type(tensor).__name__} from this one call arrives by a way that is not a torch call "
                f"({users_line()})"
            )
        return self.constant(tensor)


def _can_spell(value: Any, met: set[int], depth: int) -> bool:
    """Whether generated code can write `value` out: a shallow tree of built-in containers."""
    if type(value) not in _SPELLED_OUT or not depth or id(value) in met:
        return False
    if type(value) is dict and not all(type(key) is str for key in value):
        return False
    if type(value) in (list, dict):
        met.add(id(value))
    items = () if type(value) is slice else value.values() if type(value) is dict else value
    return all(_can_spell(item, met, depth - 1) for item in items if type(item) in _SPELLED_OUT)


def _is_singleton(value: object) -> bool:
    """A sentinel, which callers compare by identity. Libraries keep theirs in the module of its class."""
    if type(value) is object or any(value is generator for generator in default_generators().values()):
        return True
    if isinstance(value, _SPELLED_OUT) or attributes_of(value):
        return False
    return any(other is value for other in vars(sys.modules.get(type(value).__module__, sys)).values())
