"""One step of a model as `verify` runs it, and how its results differ from those of another."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxstruct._compat import torch_autograd, torch_engine, torch_tensors
from fxstruct._context import context
from fxstruct._errors import Error
from fxstruct._regions.label import Region
from fxstruct._structure import flatten, subclass, unflatten
from fxstruct._structure.compare import first_difference, require_order
from fxstruct._structure.generators import GeneratorStates, default_generators
from fxstruct._structure.reachable import Reachable
from fxstruct._structure.state import Snapshot, stand_ins
from fxstruct._tape import calling

_GRADIENT = "gradient of "


class Outcome:
    """One step in which only the `active` regions recompute. With None, limits and backends run as usual."""

    def __init__(
        self, model: nn.Module, args: Any, kwargs: Any, active: Collection[str] | None, before: Snapshot
    ) -> None:
        self.active = active or ()
        self.regions: dict[str, None] = {}
        first_node = torch_autograd.next_node_number()
        given, spec = flatten((args, kwargs), "inputs")
        inputs, leaves = stand_ins(given)
        args, kwargs = unflatten(inputs, spec, in_place=True)
        readable = filter(_is_readable, before.tensors)
        known = {before.objects[id(tensor)][0].removeprefix("model."): tensor for tensor in readable}
        known |= dict(model.named_parameters()) | dict(zip(spec.paths, leaves, strict=True))
        with torch_tensors.no_torch_function():
            for tensor in known.values():
                _isolate(tensor)
        with contextlib.ExitStack() as stack:
            if active is not None:
                stack.enter_context(context.setting(observer=self))
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            outputs, self.spec = flatten(model(*args, **kwargs), "output")
            require_order(self.spec)
            # A model may also leave a loss on itself, or in its input.
            left = Reachable(model=model, args=args, kwargs=kwargs).tensors
            left = [t for t in left if id(t) not in before.objects and _is_readable(t) and t.grad_fn]
            gradients = _gradients([*outputs, *left], known, first_node)
        self.has_gradients = any(gradient is not None for gradient in gradients.values())
        # Read only now, so that a deferred output is not whole during the step.
        self.values = {
            (path, index): _value(output.clone() if subclass.is_opaque(output) else output)
            for index, (path, output) in enumerate(zip(self.spec.paths, outputs, strict=True))
        }
        # Last first: a wrong gradient spreads to the layers before it.
        names = [*(name for name in reversed(known) if name in gradients), *gradients]
        self.values |= {(f"{_GRADIENT}{name}", 0): _value(gradients[name]) for name in dict.fromkeys(names)}
        self.values |= {(f"buffer {name}", 0): _value(buffer) for name, buffer in model.named_buffers()}
        devices = {tensor.device.type for tensor in known.values()} - {"meta"}
        self.autocast = [torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)]
        generators = default_generators()
        self.random = dict(zip(generators, GeneratorStates(generators.values()).comparable(), strict=True))

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not region.stored:
            self.regions[region.name] = None
        if region.stored or region.name in self.active:
            return calling.call_recording(region, function, args, kwargs)
        return function(*args, **kwargs)

    def keep(self, tensor: Tensor) -> None:
        calling.keep_recorded(tensor)

    def differences(self, other: "Outcome", rounds_alike: bool = True) -> list[str]:
        """Tiles and fused kernels do not round alike, so their errors are those of the coarsest dtype."""
        if structure := first_difference(self.spec, other.spec):
            return [structure]
        parts = [(key, part) for key, value in self.values.items() for part in value or ()]
        dtypes = {*self.autocast, *(part.dtype for _, part in parts)}
        noise = 0 if rounds_alike else _ROUNDINGS * max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
        # A gradient that should be zero is made of the others' rounding errors.
        floor = max((_scale(part) for key, part in parts if key[0].startswith(_GRADIENT)), default=0) / 100
        found = []
        for key in self.values | other.values:
            least = floor if key[0].startswith(_GRADIENT) else 0
            if gap := _gap(self.values.get(key), other.values.get(key), noise, least):
                found.append(f"{key[0]} {gap}")
        moved = (name for name, state in self.random.items() if state != other.random[name])
        return found + [f"the {name} random state differs" for name in moved]


def _is_readable(tensor: Tensor) -> bool:
    return not subclass.is_opaque(tensor) and not nn.parameter.is_lazy(tensor)


def _isolate(tensor: Tensor) -> None:
    """Take off the gradient, and the hooks, which may step an optimizer. The snapshot puts them back."""
    if tensor.is_leaf:
        tensor.grad = None
    for table in torch_tensors.hook_tables(tensor):
        if table:
            table.clear()


def _gradients(
    results: Sequence[Tensor], known: dict[str, Tensor], first_node: int
) -> dict[str, Tensor | None]:
    """Backpropagate from `results` to the edge of this step's graph, and name the gradients that arrive."""
    distinct = {id(result): result for result in results if result.requires_grad}
    losses = [_weighted_sum(result, index) for index, result in enumerate(distinct.values())]
    if not losses:
        return {}
    with torch_tensors.no_torch_function():
        needy = {name: tensor for name, tensor in known.items() if tensor.requires_grad}
        names = {get_gradient_edge(tensor)[:2]: name for name, tensor in needy.items()}
        older = {tensor.grad_fn for tensor in needy.values()}
        edges, is_reentrant = torch_engine.frontier(losses, first_node, older)
        crosses = any(torch_engine.leaf_of(edge.node) is None for edge in edges)
        leaves = {name: tensor for name, tensor in needy.items() if tensor.is_leaf}
        if is_reentrant:
            return _accumulated(losses, edges, leaves, crosses)
    # One edge may lead on to another, through a graph that is not ours to free.
    found = torch.autograd.grad(losses, edges, allow_unused=True, retain_graph=crosses)
    gradients: dict[str, Tensor | None] = {
        names.get(edge[:2], f"outer tensor {index}"): gradient
        for index, (edge, gradient) in enumerate(zip(edges, found, strict=True))
    }
    # A Function may write a gradient itself, as fused accumulation does.
    return gradients | {f"{name}, as written": t.grad for name, t in leaves.items() if t.grad is not None}


def _accumulated(
    losses: list[Tensor], edges: list[GradientEdge], leaves: dict[str, Tensor], crosses: bool
) -> dict[str, Tensor | None]:
    """The reentrant checkpoint allows only a whole `backward()`."""
    ours = set(map(id, leaves.values()))
    if crosses or any(id(torch_engine.leaf_of(edge.node)) not in ours for edge in edges):
        raise Error(
            "This model calls torch.utils.checkpoint with use_reentrant=True, and reads a tensor from "
            "outside that requires a gradient, so verify could not keep backward inside it. Pass "
            "use_reentrant=False."
        )
    torch.autograd.backward(losses)
    return {name: tensor.grad for name, tensor in leaves.items()}


def _weighted_sum(result: Tensor, index: int) -> Tensor:
    """Unequal weights, so that errors cannot cancel out, and small ones, so that no result hides a loss."""
    if result.is_nested:
        result = torch.cat([row.flatten() for row in result.unbind()])
    if result.dim() > 1 and result.layout is torch.strided and not subclass.has_python_state(result):
        # A row at a time, as a loss reads it, so that a deferred tensor stays in tiles.
        result = (result * _weights(result.shape[-1:], index, result)).sum(-1)
    if subclass.is_wrapper(result):
        return (result / (index + 1)).sum()
    with torch_tensors.no_torch_function():
        dense = result.to_dense()
        real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        return (real * _weights(real.shape, index, real)).sum()


def _weights(shape: torch.Size, index: int, like: Tensor) -> Tensor:
    ramp = torch.arange(math.prod(shape), device=like.device, dtype=torch.float32) + index
    return (ramp.cos() / math.sqrt(len(ramp) or 1)).view(shape).to(like.dtype)


def _value(tensor: Tensor | None) -> list[Tensor] | None:
    if tensor is None:
        return None
    with torch_tensors.no_torch_function():
        parts = [part.detach() for part in subclass.innermost(tensor)]
        parts = [row for part in parts for row in (part.unbind() if part.is_nested else [part])]
        parts = [part.dequantize() if part.is_quantized else part.to_dense() for part in parts]
        return [part.to("cpu", copy=True) for part in parts]  # where they take nothing of a total


# The relative error that a few roundings make.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-9}
_ROUNDINGS = 4  # how much that grows on the way through a model's layers


def _scale(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0


def _gap(
    expected: list[Tensor] | None, actual: list[Tensor] | None, noise: float, least: float
) -> str | None:
    """Errors up to `noise` times a tensor's largest element, or times `least`, are taken for rounding."""
    if expected is None or actual is None:
        return None if expected is actual else "exists in only one of the runs"
    if len(expected) != len(actual):
        return f"has {len(actual)} parts and should have {len(expected)}"
    for want, got in zip(expected, actual, strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"is {got.dtype}{list(got.shape)} and should be {want.dtype}{list(want.shape)}"
        if not want.numel() or torch.equal(want, got):
            continue
        if not (want.is_floating_point() or want.is_complex()):
            return f"differs in {int((want != got).sum())} elements"
        tolerance = TOLERANCES.get(want.dtype, TOLERANCES[torch.float32])
        allowed = max(tolerance * _scale(want) / 10, noise * max(_scale(want), least))
        if not torch.allclose(got, want, rtol=tolerance, atol=allowed, equal_nan=True):
            return f"is off by up to {float((got - want).abs().max()):.3g}"
    return None
