"""Checking on the user's own model that regions change nothing."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxstruct._compat import torch_autograd, torch_engine, torch_tensors
from fxstruct._config import MOST_LISTED
from fxstruct._errors import Error
from fxstruct._regions.label import Region
from fxstruct._structure import flatten, subclass, unflatten
from fxstruct._structure.compare import first_difference, require_order
from fxstruct._structure.generators import GeneratorStates, default_generators
from fxstruct._structure.reachable import Reachable
from fxstruct._structure.state import Snapshot, stand_ins
from fxstruct._tape import calling
from fxstruct._trace.examples import example_inputs, refuse_lazy


@dataclasses.dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing differs."""

    differences: tuple[str, ...]
    region: str | None  # the first region that makes a difference
    regions: tuple[str, ...]  # every region that ran

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return (
                f"{len(self.regions)} regions ran. Outputs, gradients, "
                "buffers and random state match the plain model."
            )
        cause = f"Region {self.region!r} is the first to differ from the plain model"
        lines = [f"{cause if self.region else 'The model differs from itself between two plain runs'}:"]
        more = [f"and {len(self.differences) - MOST_LISTED} more"] if self.differences[MOST_LISTED:] else []
        return "\n  ".join([*lines, *self.differences[:MOST_LISTED], *more])


def verify(model: nn.Module, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Report:
    """Run a forward and backward with the model's regions and without, and report what differs.

        report = fxstruct.verify(model, (x,))
        assert report, str(report)

    Outputs, buffers, random state and every gradient that leaves the model are compared. Nothing inside
    the model or outside it is changed: no gradient is accumulated, and no hook on a parameter runs. The
    plain run must fit in memory, so use a small batch.

    Args:
        model: A module in which at least one region runs.
        args, kwargs: The arguments of one call.

    Returns:
        A report that is true if nothing differs. Otherwise it names the first region that does.
    """
    args, kwargs = example_inputs(model, args, kwargs, "verify")
    refuse_lazy(model, "verify")
    with torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        snapshot = Snapshot(model=model, args=args, kwargs=kwargs)

        def run(active: Collection[str]) -> _Trial:
            try:
                return _Trial(model, args, kwargs, active, snapshot)
            finally:
                snapshot.rewind()

        try:
            return _compare(run, type(model).__name__)
        finally:
            snapshot.restore()


def _compare(run: Callable[[Collection[str]], "_Trial"], model_name: str) -> Report:
    """Compare runs with and without regions, and bisect for the first region that differs."""
    plain = run(())
    regions = tuple(plain.regions)
    if not regions:
        raise Error(f"No region ran in this {model_name}. Call fxstruct.mark(model) before verify.")
    if not plain.has_gradients:
        raise Error(
            f"This {model_name} computes no gradient, so there is nothing to verify. Return a tensor that "
            "depends on a parameter or an input that requires one."
        )

    def differences(count: int) -> list[str]:
        try:
            return plain.differences(run(regions[:count]))
        except Exception as error:
            return [f"the step raises {type(error).__name__}: {error}"]

    if not (found := differences(len(regions))):
        return Report((), None, regions)
    if unrepeatable := differences(0):
        return Report(tuple(unrepeatable), None, regions)
    same, different = 0, len(regions)
    while different - same > 1:
        middle = (same + different) // 2
        same, different = (same, middle) if differences(middle) else (middle, different)
    return Report(tuple(found), regions[different - 1], regions)


class _Trial:
    """One step in which only the `active` regions recompute."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any, active: Collection[str], before: Snapshot):
        self.active = active
        self.regions: dict[str, None] = {}
        first_node = torch_autograd.next_node_number()
        given, spec = flatten((args, kwargs), "inputs")
        inputs, leaves = stand_ins(given)
        args, kwargs = unflatten(inputs, spec, in_place=True)
        known = {
            before.objects[id(t)][0].removeprefix("model."): t for t in before.tensors if _is_readable(t)
        }
        known |= dict(model.named_parameters()) | dict(zip(spec.paths, leaves, strict=True))
        with torch_tensors.no_torch_function():
            for tensor in known.values():
                _isolate(tensor)
        with calling.observed_by(self):
            outputs, self.spec = flatten(model(*args, **kwargs), "output")
            require_order(self.spec)
            outputs = [output.clone() if subclass.is_opaque(output) else output for output in outputs]
            self.values = {
                (path, index): _value(output)
                for index, (path, output) in enumerate(zip(self.spec.paths, outputs, strict=True))
            }
            # A model may also leave a loss on itself, or in its input.
            left = Reachable(model=model, args=args, kwargs=kwargs).tensors
            left = [
                t for t in left if id(t) not in before.objects and _is_readable(t) and t.grad_fn is not None
            ]
            gradients = _gradients([*outputs, *left], known, first_node)
        self.has_gradients = any(gradient is not None for gradient in gradients.values())
        self.values |= {(f"gradient of {name}", 0): _value(gradient) for name, gradient in gradients.items()}
        self.values |= {(f"buffer {name}", 0): _value(buffer) for name, buffer in model.named_buffers()}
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

    def differences(self, other: "_Trial") -> list[str]:
        if structure := first_difference(self.spec, other.spec):
            return [structure]
        found = [
            f"{key[0]} {gap}"
            for key in self.values | other.values
            if (gap := _gap(self.values.get(key), other.values.get(key)))
        ]
        return found + [
            f"the {name} random state differs"
            for name in self.random
            if self.random[name] != other.random[name]
        ]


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
            "This model calls torch.utils.checkpoint with use_reentrant=True, "
            "and reads a tensor from outside "
            "that requires a gradient, so verify could not keep backward inside it. Pass use_reentrant=False."
        )
    torch.autograd.backward(losses)
    return {name: tensor.grad for name, tensor in leaves.items()}


def _weighted_sum(result: Tensor, index: int) -> Tensor:
    """Unequal weights, so that errors cannot cancel out."""
    if result.is_nested:
        result = torch.cat([row.flatten() for row in result.unbind()])
    if subclass.is_wrapper(result):
        return (result / (index + 1)).sum()
    with torch_tensors.no_torch_function():
        dense = result.to_dense()
        real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
        ramp = torch.arange(real.numel(), device=real.device, dtype=torch.float32) + index
        return (real * ramp.cos().view(real.shape).to(real.dtype)).sum()


def _value(tensor: Tensor | None) -> list[Tensor] | None:
    if tensor is None:
        return None
    with torch_tensors.no_torch_function():
        parts = [part.detach() for part in subclass.innermost(tensor)]
        parts = [row for part in parts for row in (part.unbind() if part.is_nested else [part])]
        return [part.dequantize() if part.is_quantized else part.to_dense().clone() for part in parts]


# The relative error that a few roundings make.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-4, torch.float64: 1e-9}


def _gap(expected: list[Tensor] | None, actual: list[Tensor] | None) -> str | None:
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
        scale = float(want.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(got, want, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True):
            return f"is off by up to {float((got - want).abs().max()):.3g}"
    return None
