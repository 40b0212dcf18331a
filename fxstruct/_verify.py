"""Checking on the user's own model that regions change nothing."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._call import calling
from fxstruct._compat import torch_tensors
from fxstruct._errors import Error
from fxstruct._regions.label import Region
from fxstruct._structure import Spec, flatten, subclass, unflatten
from fxstruct._structure.compare import first_difference
from fxstruct._structure.state import Snapshot, comparable, default_generators, detached, generator_state
from fxstruct._trace.examples import example_inputs

SHOWN = 8
_TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-9}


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
        more = [f"and {len(self.differences) - SHOWN} more"] if self.differences[SHOWN:] else []
        return "\n  ".join([*lines, *self.differences[:SHOWN], *more])


def verify(model: nn.Module, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None) -> Report:
    """Run a forward and backward with the model's regions and without, and report what differs.

        report = fxstruct.verify(model, (x,))
        assert report, str(report)

    Outputs, gradients, buffers and random state are compared. The model, the inputs and the generators
    are left as they were. The plain run must fit in memory, so use a small batch.
    """
    args, kwargs = example_inputs(model, args, kwargs, "verify")
    snapshot = Snapshot(model=model, args=args, kwargs=kwargs)

    def run(active: Collection[str] | None) -> _Run:
        try:
            return _Run(model, args, kwargs, active)
        finally:
            snapshot.restore()

    plain = run(())
    regions = tuple(plain.regions)
    if not regions:
        raise Error(f"No region ran in this {type(model).__name__}. Call fxstruct.mark(model) before verify.")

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


class _Run:
    """One step in which only the `active` regions recompute."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any, active: Collection[str] | None) -> None:
        self.active = active
        self.regions: dict[str, None] = {}
        inputs, spec = flatten((args, kwargs), "inputs")
        inputs = [detached(tensor) for tensor in inputs]
        args, kwargs = unflatten(inputs, spec)
        leaves = dict(model.named_parameters()) | {
            p: t for p, t in zip(spec.paths, inputs, strict=True) if t.is_leaf
        }
        for leaf in leaves.values():
            leaf.grad = None
        with calling.observed_by(self), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            outputs, output_spec = flatten(model(*args, **kwargs), "output")
            self.spec: Spec = output_spec
            roots = [output for output in outputs if output.requires_grad]
            self.values = {
                path: _value(output) for path, output in zip(self.spec.paths, outputs, strict=True)
            }
            # Unequal weights, so that errors cannot cancel out.
            weighted = [(root.real * _weights(root, index)).sum() for index, root in enumerate(roots)]
            torch.autograd.backward(weighted)
        self.values |= {f"gradient of {name}": _value(leaf.grad) for name, leaf in leaves.items()}
        self.values |= {f"buffer {name}": _value(buffer) for name, buffer in model.named_buffers()}
        self.random = {name: comparable(generator_state(g)) for name, g in default_generators().items()}

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not region.stored:
            self.regions[region.name] = None
        if region.stored or self.active is None or region.name in self.active:
            return calling.call_recording(region, function, args, kwargs)
        return function(*args, **kwargs)

    def keep(self, tensor: Tensor) -> None:
        calling.keep_recorded(tensor)

    def differences(self, other: "_Run") -> list[str]:
        if structure := first_difference(self.spec, other.spec, "output"):
            return [structure]
        found = [
            f"{name} {gap}"
            for name, value in self.values.items()
            if (gap := _gap(value, other.values.get(name)))
        ]
        return found + [
            f"the {name} random state differs"
            for name in self.random
            if self.random[name] != other.random[name]
        ]


def _weights(root: Tensor, index: int) -> Any:
    if subclass.is_wrapper(root) or root.layout is not torch.strided:
        return 1 / (index + 1)
    ramp = torch.arange(root.numel(), device=root.device, dtype=torch.float32) + index
    return ramp.cos().view(root.shape).to(root.real.dtype)


def _value(tensor: Tensor | None) -> list[Tensor] | None:
    if tensor is None:
        return None
    with torch_tensors.no_torch_function():
        if subclass.is_wrapper(tensor):
            parts = subclass.inner_tensors(tensor)[0].values()
            return [value for part in parts if isinstance(part, Tensor) for value in _value(part) or ()]
        return [tensor.detach().to_dense().clone()]


def _gap(expected: list[Tensor] | None, actual: list[Tensor] | None) -> str | None:
    if expected is None or actual is None:
        return None if expected is actual else "exists in only one of the runs"
    for want, got in zip(expected, actual, strict=True):
        if (want.shape, want.dtype) != (got.shape, got.dtype):
            return f"is {got.dtype}{list(got.shape)} and should be {want.dtype}{list(want.shape)}"
        if not want.numel() or torch.equal(want, got):
            continue
        if not (want.is_floating_point() or want.is_complex()):
            return f"differs in {int((want != got).sum())} elements"
        tolerance = _TOLERANCES.get(want.dtype, 1e-4)
        scale = float(want.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(got, want, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True):
            return f"is off by up to {float((got - want).abs().max()):.3g}"
    return None
