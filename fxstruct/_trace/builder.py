"""Building the graph: which node stands for each tensor that the model touches."""

import operator
import os
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._errors import TraceError
from fxstruct._structure import subclass
from fxstruct._structure.state import ABSENT, Reachable, unchanged
from fxstruct._structure.walk import flatten, hidden_tensors
from fxstruct._trace import nodes

_LITERALS = (
    type(None), bool, int, float, complex, str, type(Ellipsis), torch.dtype, torch.device, torch.layout,
    torch.memory_format,
)  # fmt: skip
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
_RESERVED = {*dir(fx.GraphModule), "meta", "run_graph", "plan"}


def user_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(tuple(path + os.sep for path in _LIBRARIES)):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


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
        self.paths = {
            module: path for path, module in reversed(list(model.named_modules(remove_duplicate=False)))
        }
        self.attributes = {
            id(value): self.attribute_path(place.module, key)
            for place in reversed(state.places)
            if place.module in self.paths
            for key, value in place.contents.items()
            if isinstance(value, (Tensor, torch.Generator))
        }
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
        drawn = any(
            word in str(target) for word in ("rand", "normal", "uniform", "bernoulli", "dropout", "empty")
        )
        if op.startswith("call_") and not drawn and self._fixed.issuperset(node.all_input_nodes):
            self._fixed.add(node)
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self.add("call_function", target, self.argument(args), self.argument(kwargs))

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

    def bind(self, value: Any, node: fx.Node) -> None:
        """Note that `node` computes `value`."""
        if isinstance(value, Tensor):
            self._known[id(value)] = weakref.ref(value), node, subclass.attributes(value)
            for name, part in vars(value).items():  # such as a wrapper's inner tensors
                if isinstance(part, Tensor) and not self.is_traced(part) and node.op != "get_attr":
                    self.bind(part, self.add("call_function", getattr, (node, name)))
            if node.op != "get_attr":
                self.note_made(value)
        elif isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                if flatten(item)[0]:
                    self.bind(item, self.add("call_function", operator.getitem, (node, index)))
        elif tensors := flatten(value)[0]:
            self.bind(tensors, self.add("call_function", nodes.tensors_of, (node,)))

    def note_made(self, tensor: Tensor) -> None:
        """Memory that this run made must never be taken for a constant."""
        if self._has_storage(tensor):
            self._storages.add(tensor.untyped_storage())

    @staticmethod
    def _has_storage(tensor: Tensor) -> bool:
        return (
            is_ordinary(tensor)
            and not subclass.is_wrapper(tensor)
            and not torch_tensors.is_functorch_wrapper(tensor)
        )

    def argument(self, value: Any) -> Any:
        """`value` as an argument of a node."""
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, fx.Node) or type(value) in _LITERALS:
            return value
        if type(value) in (tuple, list, torch.Size):
            return (list if type(value) is list else tuple)(map(self.argument, value))
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self.argument(item) for key, item in value.items()}
        if type(value) is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if id(value) in self.attributes:
            return self.add("get_attr", self.attributes[id(value)])
        if isinstance(value, nn.Module) and value in self.paths:
            return self.add("get_attr", self.attribute_path(value))
        tensors, spec = flatten(value, "an argument")
        self.check_leaves(spec.leaves)
        return self.call(nodes.assemble, self.constant(spec), tensors) if tensors else self.constant(value)

    def check_leaves(self, leaves: list[tuple[str, Any]]) -> None:
        for path, leaf in leaves:
            if any(map(self.is_traced, hidden_tensors(leaf))):
                raise refusal(
                    f"{path} is a {type(leaf).__name__} that captures "
                    f"a tensor of this one call ({user_line()})"
                )

    def node_of(self, tensor: Tensor) -> fx.Node:
        entry = self._known.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            self.bind(tensor, self._source_of(tensor))
        _, node, known = self._known[id(tensor)]
        if node.op != "get_attr":  # setting an attribute is not a torch call, so it is noticed on use
            for name, value in subclass.attributes(tensor).items():
                if not unchanged(known.get(name, ABSENT), value):
                    known[name] = value
                    self.call(setattr, node, name, value)
        return node

    def _source_of(self, tensor: Tensor) -> fx.Node:
        if id(tensor) in self.attributes:
            return self.add("get_attr", self.attributes[id(tensor)])
        if subclass.is_wrapper(tensor):
            parts, context = subclass.inner_tensors(tensor)
            if any(isinstance(part, Tensor) and self.is_traced(part) for part in parts.values()):
                node = self.call(nodes.rewrap, type(tensor), parts, context, subclass.layout_of(tensor))
                for name, value in subclass.attributes(tensor).items():
                    self.call(setattr, node, name, value)
                return self.add("call_method", "requires_grad_", (node,)) if tensor.requires_grad else node
        elif self._has_storage(tensor) and tensor.untyped_storage() in self._storages:
            raise refusal(
                f"a {type(tensor).__name__} from this one call arrives "
                f"by a way that is not a torch call ({user_line()})"
            )
        return self.constant(tensor)
