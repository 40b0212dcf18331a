"""A custom autograd Function that takes, saves and returns any structure."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_dynamo, torch_modes
from fxstruct._errors import StructureError
from fxstruct._structure.walk import Kind, Node, Spec, flatten, native_base, unflatten


class Function(torch.autograd.Function):
    """A drop-in for `torch.autograd.Function` that keeps structures and tensor subclasses.

        class Scale(fxstruct.Function):
            @staticmethod
            def forward(ctx, pair, factor):
                ctx.factor = factor
                return Pair(pair.a * factor, pair.b * factor)

            @staticmethod
            def backward(ctx, grad_a, grad_b):
                return Pair(grad_a * ctx.factor, grad_b * ctx.factor), None

    `backward` receives one gradient for each element of a tuple output, named or not, or one for any
    other output, each in that element's structure. It returns a tuple with an entry for each argument,
    in that argument's structure, with None wherever there is no gradient. `ctx.saved_tensors` gives
    back structures and subclasses as they were saved, attributes included.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Dynamo ignores an override of `apply`, and would trace these as if all were plain tensors.
        if "forward" in vars(cls):
            cls.forward = staticmethod(torch.compiler.disable(cls.forward))  # type: ignore[method-assign]

    @classmethod
    @torch_dynamo.never_compiled
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if torch_modes.functorch_is_active():
            return _apply_flat(cls, super().apply, args, kwargs)
        call = _Call(cls, args, kwargs)
        outputs = _bridge(cls).apply(call, *call.inputs.tensors)
        return call.finish(outputs)


def _apply_flat(function: type, apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = apply(*args, **kwargs)
    for value in (*args, *(output if isinstance(output, tuple) else [output])):
        if not isinstance(value, Tensor) and flatten(value)[0]:
            raise StructureError(
                f"Under torch.func, {function.__name__} takes and "
                "returns only tensors and tuples of them, and "
                f"not a {type(value).__name__}. Pass its tensors one by one."
            )
    return output


class _Flat:
    """Several values as one list of tensors. Each place in a structure has its own gradient."""

    def __init__(self, values: Sequence[Any], name: str) -> None:
        flat = [flatten(value, f"{name} {index}", every_place=True) for index, value in enumerate(values)]
        self.tensors = [tensor for tensors, _ in flat for tensor in tensors]
        self.specs = [spec for _, spec in flat]

    def split(self, items: Sequence[Any]) -> list[list[Any]]:
        remaining = iter(items)
        return [[next(remaining) for _ in spec.paths] for spec in self.specs]

    def gradients(self, flat: Sequence[Tensor | None]) -> list[Any]:
        """Flat gradients in the values' structures."""
        pairs = zip(self.split(flat), self.specs, strict=True)
        return [unflatten(part, spec, bare=True) if part else None for part, spec in pairs]

    def flat_gradients(self, structured: Sequence[Any], source: str) -> list[Tensor | None]:
        """The inverse of `gradients`, which also takes None for any part."""
        if len(structured) < len(self.specs) or any(
            extra is not None for extra in structured[len(self.specs) :]
        ):
            raise StructureError(
                f"{source} returned {len(structured)} entries, and should return {len(self.specs)}."
            )
        flat: list[Tensor | None] = []
        for index, (spec, gradient) in enumerate(zip(self.specs, structured, strict=False)):
            tensors, gradient_spec = flatten(gradient)
            found: list[Tensor | None] = [None] * len(spec.paths)
            _collect(
                spec.root, gradient_spec.root, tensors, found, f"entry {index} that {source} returned", ()
            )
            flat += found
        return flat


def _collect(
    value: Node, gradient: Node, tensors: list[Tensor], found: list[Any], path: str, open_: tuple[Node, ...]
) -> None:
    if not gradient.holds_tensors or value in open_:
        return
    if (value.kind is Kind.TENSOR) != (gradient.kind is Kind.TENSOR):
        raise StructureError(
            f"{path} is a {gradient.cls.__name__}, "
            f"but belongs to a {value.cls.__name__}. Match the structure."
        )
    if value.kind is Kind.TENSOR:
        earlier, tensor = found[value.context], tensors[gradient.context]
        found[value.context] = tensor if earlier is None else earlier + tensor
        return
    parts, given = _parts(value), _parts(gradient)
    if (
        issubclass(value.cls, (tuple, list))
        and issubclass(gradient.cls, (tuple, list))
        and len(parts) == len(given)
    ):
        given = dict(zip(parts, given.values(), strict=True))  # a plain tuple may stand for a named one
    for label, part in given.items():
        if label in parts:
            _collect(parts[label], part, tensors, found, path + label, (*open_, value))
        elif part.holds_tensors:
            raise StructureError(
                f"{path} has {label}, which the {value.cls.__name__} it belongs to does not."
            )


def _parts(node: Node) -> dict[str, Node]:
    """Items and attributes, without the attributes that mirror an item, as a ModelOutput's do."""
    items = dict(node.items)
    return items | {f".{name}": part for name, part in node.attributes.items() if f"[{name!r}]" not in items}


class _Call:
    """What one call needs to remember. After forward it holds specs and no tensors."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function = function
        self.separate_context = function.setup_context is not torch.autograd.Function.setup_context
        self.args = _by_position(function.forward, self.separate_context, args, kwargs)
        self.inputs = _Flat(self.args, "argument")
        self.outputs = _Flat((), "output")
        self.is_tuple = False
        self.saved: dict[str, Spec] = {}
        self.to_save: dict[str, tuple[Any, ...]] = {}

    def forward(self, node: Any) -> tuple[Tensor, ...]:
        ctx = _Context(node, self)
        if self.separate_context:
            output = self.function.forward(*self.args)
            self.function.setup_context(ctx, self.args, output)
        else:
            output = self.function.forward(ctx, *self.args)
        for method, values in self.to_save.items():
            tensors, self.saved[method] = flatten(values, "saved")
            getattr(node, method)(*tensors)
        self.is_tuple = isinstance(output, tuple)
        self.outputs = _Flat(output if self.is_tuple else [output], "output")
        self.rewrap = functools.partial(_retuple, type(output), getattr(output, "__dict__", None))
        tensors = self.outputs.tensors
        self.args, self.to_save, self.inputs.tensors, self.outputs.tensors = (), {}, [], []
        return tuple(tensors)

    def finish(self, flat: Sequence[Tensor]) -> Any:
        values = [
            unflatten(part, spec)
            for part, spec in zip(self.outputs.split(flat), self.outputs.specs, strict=True)
        ]
        return self.rewrap(values) if self.is_tuple else values[0]


def _by_position(
    forward: Any, separate_context: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    if not kwargs and not separate_context:
        return args
    context = () if separate_context else (None,)
    bound = inspect.signature(forward).bind(*context, *args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise StructureError(
            f"forward takes {min(bound.kwargs)!r} only by keyword, and so it has no place for a gradient."
        )
    return bound.args[len(context) :]


def _retuple(cls: type, attributes: dict[str, Any] | None, values: list[Any]) -> Any:
    base: Any = native_base(cls)
    result = base.__new__(cls, values)
    if attributes:
        vars(result).update(attributes)
    return result


class _Context:
    """The `ctx` that the user's methods see. Whatever it does not define is autograd's own."""

    def __init__(self, node: Any, call: _Call, saved_by: str = "save_for_backward") -> None:
        vars(self).update(_node=node, _call=call, _saved_by=saved_by)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._node, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._node, name)

    def save_for_backward(self, *values: Any) -> None:
        self._call.to_save["save_for_backward"] = values

    def save_for_forward(self, *values: Any) -> None:
        self._call.to_save["save_for_forward"] = values

    def mark_dirty(self, *values: Any) -> None:
        self._node.mark_dirty(*flatten(values)[0])

    def mark_non_differentiable(self, *values: Any) -> None:
        self._node.mark_non_differentiable(*flatten(values)[0])

    @property
    def saved_tensors(self) -> Any:
        spec = self._call.saved.get(self._saved_by)
        return () if spec is None else unflatten(self._node.saved_tensors, spec)

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return tuple(map(any, self._call.inputs.split(self._node.needs_input_grad[1:])))


def _forward(node: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
    node.fxstruct_call = call
    return call.forward(node)


def _backward(node: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    call: _Call = node.fxstruct_call
    function = call.function
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    result = backward(_Context(node, call), *call.outputs.gradients(gradients))
    # With one argument, its gradient may come bare, as in torch.
    bare = not isinstance(result, tuple) or (len(call.inputs.specs) == 1 and type(result) is not tuple)
    return None, *call.inputs.flat_gradients([result] if bare else result, f"{function.__name__}.backward")


def _jvp(node: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    call: _Call = node.fxstruct_call
    result = call.function.jvp(_Context(node, call, "save_for_forward"), *call.inputs.gradients(tangents))
    return tuple(
        call.outputs.flat_gradients(result if call.is_tuple else [result], f"{call.function.__name__}.jvp")
    )


def _bridge(function: type) -> Any:
    """The torch Function that stands for `function` in autograd's graph, under the same name."""
    if "_fxstruct_bridge" not in vars(function):
        methods: dict[str, Any] = {"forward": _forward, "backward": _backward, "jvp": _jvp}
        body = {name: staticmethod(method) for name, method in methods.items()}
        bridge = type(function.__name__, (torch.autograd.Function,), body)
        setattr(function, "_fxstruct_bridge", bridge)  # noqa: B010
    return vars(function)["_fxstruct_bridge"]
