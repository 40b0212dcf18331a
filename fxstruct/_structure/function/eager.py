"""Running a Function through a torch Function of the same name, its bridge.

Arguments, outputs and saved values keep their own positions in the bridge. The tensors inside structures
follow them. So where there is no structure, autograd sees exactly what it would without fxstruct.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fxstruct._errors import StructureError
from fxstruct._structure import ATOMS, Spec, flatten, subclass, unflatten
from fxstruct._structure.function import gradients
from fxstruct._structure.function.gradients import Gradients, is_tensor

_Torch = torch.autograd.Function
_ONCE = once_differentiable(lambda ctx: None).__code__
_PLAIN = frozenset({*ATOMS, Tensor, torch.nn.Parameter})


class _Layout(NamedTuple):
    """Which of several values are structures, and what those are like."""

    size: int
    spec: Spec | None = None  # of all the values, with None for each one that is a tensor
    structures: frozenset[int] = frozenset()  # their positions

    def merge(self, direct: Sequence[object], rebuilt: Any) -> list[object]:
        return [rebuilt[i] if i in self.structures else direct[i] for i in range(self.size)]

    def gradients(self, flat: Gradients, *, shared_out: bool = True) -> list[object]:
        if self.spec is None:
            return list(flat[: self.size])
        inner = flat[self.size : self.size + len(self.spec.tensor_rows)]
        rebuild = gradients.structured if shared_out else functools.partial(unflatten, bare=True)
        return self.merge(flat, rebuild(inner, self.spec))

    def flat_gradients(self, given: Sequence[object], source: str, *, add: bool = True) -> list[object]:
        assert self.spec is not None
        if len(given) < self.size or any(extra is not None for extra in given[self.size :]):
            raise StructureError(f"{source} returned {len(given)} entries, and should return {self.size}.")
        inner = [given[i] if i in self.structures else None for i in range(self.size)]
        direct = [None if i in self.structures else given[i] for i in range(self.size)]
        direct = [entry if is_tensor(entry) or flatten(entry)[0] else None for entry in direct]
        return [*direct, *gradients.flat(inner, self.spec, source, add=add)]


def _lay_out(
    values: Sequence[object], name: str, whole: Callable[[object], bool] = is_tensor
) -> tuple[_Layout, list[Tensor]]:
    """The layout of `values`, and the tensors inside those that are structures."""
    if whole is is_tensor and _PLAIN.issuperset(map(type, values)):
        return _Layout(len(values)), []
    tensors, spec = flatten([None if whole(value) else value for value in values], name, whole)
    if not tensors:
        return _Layout(len(values)), []
    holders = spec.holders()
    positions = frozenset(i for i, row in enumerate(spec.nodes[0].children) if row in holders)
    return _Layout(len(values), spec, positions), tensors


class _Returned(NamedTuple):
    """The bridge's last output, where autograd alone cannot hand back what `forward` returned."""

    output: object
    flat: list[object]


def apply(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    args = by_position(function, args, kwargs)
    layout, inner = _lay_out(args, "arguments")
    result = _bridge(function).apply(*args, *inner, *([layout] if inner else []))
    if type(result) is not tuple or not result or not isinstance(returned := result[-1], _Returned):
        return result
    # Autograd records history on the very tensors that forward made, and replaces only the others.
    replaced = {
        id(old): subclass.with_python_state(new, type(old), subclass.attributes(old))
        for old, new in zip(returned.flat, result, strict=False)
        if isinstance(old, Tensor) and new is not old
    }
    if not replaced:
        return returned.output
    tensors, spec = flatten(returned.output, "output", is_tensor)
    return unflatten([replaced.get(id(tensor), tensor) for tensor in tensors], spec)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_separate_context(function: Any) -> bool:
    return function.setup_context is not _Torch.setup_context


def by_position(function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[object, ...]:
    if not kwargs and not has_separate_context(function):
        return args
    context = () if has_separate_context(function) else (None,)
    bound = inspect.signature(function.forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise StructureError(
            f"forward takes {min(bound.kwargs)!r} only by keyword, and so it has no place for a gradient."
        )
    return bound.args[len(context) :]


class _Saved:
    """How to turn the tensors that autograd saved back into what `forward` asked it to save."""

    def __init__(self, save: Callable[..., None], values: Sequence[object], outputs: set[int], strict: bool):
        def whole(value: object) -> bool:  # held by reference, an output's attributes could make a cycle
            return is_tensor(value) and not (id(value) in outputs and flatten(value)[0][1:])

        self.layout, inner = _lay_out(values, "saved", whole)
        direct = [value if whole(value) else None for value in values]
        plain = (i for i in range(len(values)) if i not in self.layout.structures)
        self.others = {i: values[i] for i in plain if direct[i] is None}
        flat = [*(values if strict and not inner else direct), *inner]  # torch refuses what is not a tensor
        self.python_state = {
            i: (type(tensor), subclass.attributes(tensor))
            for i, tensor in enumerate(flat)
            if isinstance(tensor, Tensor) and subclass.has_python_state(tensor) and whole(tensor)
        }
        save(*flat)

    def restore(self, saved: Sequence[Any]) -> tuple[object, ...]:
        flat = [self.others.get(i, tensor) for i, tensor in enumerate(saved)]
        for i, (cls, attributes) in self.python_state.items():
            if not subclass.attributes(saved[i]):  # autograd made a new object for it
                flat[i] = subclass.with_python_state(saved[i], cls, attributes)
        if self.layout.spec is None:
            return tuple(flat)
        return tuple(self.layout.merge(flat, unflatten(flat[self.layout.size :], self.layout.spec)))


class _Call:
    """What one call needs to remember. After forward it holds none of the call's outputs."""

    def __init__(self, function: Any, inputs: _Layout) -> None:
        self.function, self.inputs = function, inputs
        self.outputs = _Layout(0)
        self.is_tuple = self.is_marked = False
        self.to_save: dict[str, tuple[object, ...]] = {}
        self.saved: dict[str, _Saved] = {}


class _Context:
    """The `ctx` that the user's methods see. Whatever it does not define is autograd's own."""

    __slots__ = ("_call", "_node", "_saved_by")

    def __init__(self, node: Any, saved_by: str = "save_for_backward") -> None:
        for name, value in {"_node": node, "_call": node._fxstruct_call, "_saved_by": saved_by}.items():
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._node, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._node, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def save_for_backward(self, *values: object) -> None:
        self._call.to_save["save_for_backward"] = values

    def save_for_forward(self, *values: object) -> None:
        self._call.to_save["save_for_forward"] = values

    def mark_dirty(self, *values: object) -> None:
        self._node.mark_dirty(*_tensors_of(values))

    def mark_non_differentiable(self, *values: object) -> None:
        self._node.mark_non_differentiable(*_tensors_of(values))

    @property
    def saved_tensors(self) -> tuple[object, ...]:
        saved, tensors = self._call.saved.get(self._saved_by), self._node.saved_tensors
        restored: tuple[object, ...] = tensors if saved is None else saved.restore(tensors)
        return restored

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        (size, spec, _), needs = self._call.inputs, self._node.needs_input_grad
        if spec is None:
            return tuple(needs)
        needy = spec.holders(row for row, need in zip(spec.tensor_rows, needs[size:], strict=False) if need)
        return tuple(needs[i] or row in needy for i, row in enumerate(spec.nodes[0].children))


def _tensors_of(values: Sequence[object]) -> list[object]:
    """A value that holds no tensor is left for torch to refuse, unless it is beside a structure."""
    layout, inner = _lay_out(values, "marked")
    return [value for value in values if layout.spec is None or is_tensor(value)] + list[object](inner)


def _forward(function: Any, node: Any, flat: tuple[Any, ...]) -> object:
    """Run the user's forward, and return its results flat, so that autograd sees every tensor."""
    inputs = flat[-1] if flat and isinstance(flat[-1], _Layout) else _Layout(len(flat))
    call = node._fxstruct_call = _Call(function, inputs)
    args = flat[: inputs.size]
    if has_separate_context(function):
        output = function.forward(*args)
        function.setup_context(_Context(node), args, output)
    else:
        output = function.forward(_Context(node), *args)
    call.is_tuple = isinstance(output, tuple)
    values = list(output) if call.is_tuple else [output]
    call.outputs, inner = _lay_out(values, "outputs")
    results = [*(None if i in call.outputs.structures else value for i, value in enumerate(values)), *inner]
    made = set(map(id, results))
    for method, saved in call.to_save.items():
        call.saved[method] = _Saved(getattr(node, method), saved, made, not inner and inputs.spec is None)
    call.to_save = {}
    is_named = call.is_tuple and type(output) is not tuple
    if is_named and any(node.needs_input_grad):
        _refuse_tensors_beside(output, made, function)
    has_state = any(is_tensor(value) and subclass.has_python_state(value) for value in values)
    call.is_marked = is_named or bool(inner) or has_state
    return (*results, _Returned(output, results)) if call.is_marked else output


def _refuse_tensors_beside(output: object, made: set[int], function: type) -> None:
    tensors, spec = flatten(output, "output", is_tensor)
    for index, tensor in enumerate(tensors):
        if id(tensor) not in made and (tensor.is_floating_point() or tensor.is_complex()):
            raise StructureError(
                f"{function.__name__}.backward receives one gradient for each element of a tuple, and so "
                f"none for {spec.paths[index]}. Make it an element, or return a dataclass."
            )


def _backward(method: str, node: Any, *flat: Tensor | None) -> object:
    call: _Call = node._fxstruct_call
    backward, given = getattr(call.function, method), call.outputs.gradients(flat)
    boxed = getattr(call.function, "boxed_grads_call", False)
    result = backward(_Context(node), *([given] if boxed else given))
    if call.inputs.spec is None:
        return result
    # With one argument, its gradient may come bare, as in torch.
    bare = not isinstance(result, tuple) or (call.inputs.size == 1 and type(result) is not tuple)
    source = f"{call.function.__name__}.{method}"
    return *call.inputs.flat_gradients([result] if bare else result, source), None


def _jvp(node: Any, *tangents: Tensor | None) -> object:
    call: _Call = node._fxstruct_call
    given = call.inputs.gradients(tangents, shared_out=False)
    result = call.function.jvp(_Context(node, "save_for_forward"), *given)
    if not call.is_marked:
        return result
    values = list(result) if call.is_tuple else [result]
    if call.outputs.spec is not None:
        values = call.outputs.flat_gradients(values, f"{call.function.__name__}.jvp", add=False)
    return *values, None


def _bridge(function: Any) -> Any:
    """Return the torch Function that runs `function`. It is made once for each class."""
    if "_fxstruct_bridge" not in vars(function):
        methods: dict[str, Any] = {"forward": lambda node, *flat: _forward(function, node, flat), "jvp": _jvp}
        for name in ("backward", "vjp"):
            if (method := getattr(function, name)) is not getattr(_Torch, name):
                run = functools.partial(_backward, name)
                # The decorator sees no tensor inside a structure, so it is put on the flat gradients too.
                methods[name] = once_differentiable(run) if _is_once_differentiable(method) else run
        body: dict[str, object] = {name: staticmethod(method) for name, method in methods.items()}
        body["clear_saved_tensors_on_access"] = getattr(function, "clear_saved_tensors_on_access", False)
        function._fxstruct_bridge = type(function.__name__, (_Torch,), body)
    return function._fxstruct_bridge


def _is_once_differentiable(method: Callable[..., object]) -> bool:
    def is_the_wrapper(layer: object) -> bool:
        return getattr(layer, "__code__", None) is _ONCE

    return is_the_wrapper(inspect.unwrap(method, stop=is_the_wrapper))
