"""A forward graph whose fused kernels are called as operators, in a form that torch's cache can hold."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_inductor, torch_ops

Kernel = Callable[[list[Any]], Sequence[Tensor]]  # empties its list of arguments

_kernels: weakref.WeakValueDictionary[int, Kernel] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_library = torch.library.Library("fxstruct", "FRAGMENT")


def _launch(kernel: int, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Sequence[Tensor]:
    return _kernels[kernel]([*sizes, *tensors])


# An overload's name tells a recording how the kernel repeats, and what discrete choice it makes.
for _name in map("_".join, itertools.product(("exact", "inexact"), ("smooth", "rounds", "selects"))):
    _library.define(f"fused.{_name}(int kernel, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
    _library.impl(f"fused.{_name}", _launch, "CompositeExplicitAutograd")
FUSED = torch.ops.fxstruct.fused


class _NodeName(str):
    """Stands for a node among another's arguments."""


class _PlainNode(NamedTuple):
    """A node that pickles. A graph's own pickle is traced again, which would run random operators once."""

    op: str
    name: str
    target: Any  # an operator is given by its name
    arguments: Any


def fused_forward(module: fx.GraphModule, kernels: Sequence[Kernel]) -> Any:
    """What Inductor would return for `module`, whose calls of `FUSED` give positions in `kernels`."""
    nodes = [
        _PlainNode(
            node.op,
            node.name,
            str(node.target) if isinstance(node.target, torch_ops.OpOverload) else node.target,
            fx.map_arg((node.args, node.kwargs), lambda source: _NodeName(source.name)),
        )
        for node in module.graph.nodes
    ]
    names = (node.target for node in nodes if node.op == "get_attr")
    forward = _restored(nodes, {name: operator.attrgetter(name)(module) for name in names}, kernels)
    forward.build()
    return forward


def _restored(nodes: Sequence[_PlainNode], constants: dict[str, Any], kernels: Sequence[Any]) -> Any:
    return _forward_class()(nodes, constants, kernels)


@functools.cache
def _forward_class() -> Any:
    class FusedForward(torch_inductor.OutputCode):  # type: ignore[misc]
        def __init__(
            self, nodes: Sequence[_PlainNode], constants: dict[str, Any], kernels: Sequence[Any]
        ) -> None:
            self.nodes, self.constants, self.kernels = nodes, constants, kernels
            torch_inductor.boxed(self)

        def __call__(self, arguments: list[Any]) -> Any:
            return self.module.forward(arguments)

        def __reduce__(self) -> tuple[Any, ...]:
            return _restored, (self.nodes, self.constants, self.kernels)

        def build(self) -> None:
            numbers = [next(_numbers) for _ in self.kernels]
            _kernels.update(zip(numbers, self.kernels, strict=True))
            graph = torch_inductor.boxed_copy(_graph_of(self.nodes, numbers))
            self.module = fx.GraphModule(self.constants, graph)

        def prepare_for_serialization(self) -> None:
            self.kernels = [torch_inductor.BundledCode(kernel) for kernel in self.kernels]
            for kernel in self.kernels:
                kernel.pre_save()

        def post_compile(self, *_: object) -> None:
            options = {"cudagraphs": torch_inductor.BoxedBool(False), "is_backward": False}
            self.kernels = [kernel.post_compile(kernel.load(()), options) for kernel in self.kernels]
            self.build()

    return FusedForward


def _graph_of(nodes: Sequence[_PlainNode], numbers: Sequence[int]) -> fx.Graph:
    graph, made = fx.Graph(), dict[str, fx.Node]()
    for op, name, target, arguments in nodes:
        args, kwargs = fx.node.map_aggregate(arguments, lambda a: made[a] if isinstance(a, _NodeName) else a)
        if op == "call_function" and isinstance(target, str):
            target = operator.attrgetter(target)(torch.ops)
        if getattr(target, "overloadpacket", None) is FUSED:
            args = numbers[args[0]], *args[1:]
        made[name] = graph.create_node(op, target, args, kwargs, name)
    return graph
