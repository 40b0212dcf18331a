"""Recomputing the values that backward needs, freeing each intermediate after its last use."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_autograd, torch_modes, torch_ops, torch_storage
from fxstruct._errors import ReplayError
from fxstruct._tape import modes
from fxstruct._tape.values import Operand, Segment, Step, Value, geometry_of, tensors_in

_default_dtype = threading.RLock()


def restore(segment: Segment) -> None:
    """Give every dropped tensor of `segment` its data back."""
    again = torch_autograd.backward_keeps_graph()
    waiting = [saved for ref in segment.saved if (saved := ref()) is not None and saved.needs_replay(again)]
    exports = [value for ref in segment.exports if (value := ref()) is not None and value.data is None]
    results = _compute(segment, {*(saved.cell.value for saved in waiting), *exports})
    for saved in waiting:
        saved.receive(results[saved.cell.value], again)
    for value in exports:
        value.data = results[value]
        if not again:
            value.step = None


def _compute(segment: Segment, wanted: set[Value]) -> dict[Value, Tensor]:
    products = _steps_for(segment, wanted)
    uses = Counter(operand.value for step in products for operand in step.operands)
    ready = {value: value.data for value in wanted if value.data is not None}
    observers = torch_modes.dispatch_modes()
    with modes.stacked([]), torch.no_grad(), torch_modes.no_autocast(), torch_modes.no_functorch():
        for step in sorted(products, key=lambda step: step.order):
            results = _run(step, ready, wanted, segment.name, observers)
            for value in products[step]:
                ready[value] = _conform(results[value.index], value, step, segment.name)
            del results
            for operand in step.operands:
                uses[operand.value] -= 1
                if not uses[operand.value] and operand.value not in wanted:
                    ready.pop(operand.value, None)
    return ready


def _steps_for(segment: Segment, wanted: Iterable[Value]) -> dict[Step, list[Value]]:
    """The steps that lead to `wanted`, each with those of its results that are needed."""
    products: dict[Step, list[Value]] = {}
    pending = list(wanted)
    seen = set(pending)
    while pending:
        value = pending.pop()
        step = value.step
        if value.data is None and step is not None and step.order < segment.start:
            restore(segment.owner_of(step))
        if value.data is not None or step is None:
            continue
        products.setdefault(step, []).append(value)
        for operand in step.operands:
            if operand.value not in seen:
                seen.add(operand.value)
                pending.append(operand.value)
    return products


def _run(
    step: Step, ready: dict[Value, Tensor], wanted: set[Value], region: str, observers: list[Any]
) -> list[Tensor]:
    sources = {}
    for operand in step.operands:
        value = operand.value
        if value.version is not None:
            value.check_unchanged(region)
        sources[value] = ready[value] if value.data is None else value.data
    for value in {operand.value for operand in step.written}:
        if value.data is not None or value in wanted:
            sources[value] = torch_storage.lazy_clone(sources[value])
    tensors = {
        operand: operand.value.view(sources[operand.value], operand.geometry) for operand in step.operands
    }
    args = _fill(step.args, tensors)
    kwargs = {name: _fill((arg,), tensors)[0] for name, arg in step.kwargs.items()}
    if step.default_dtype is not torch.get_default_dtype():
        result = _run_with_default_dtype(step, args, kwargs)
    elif observers and not step.written and isinstance(step.run, torch_ops.OpOverload):
        result = modes.run_observed(observers, step.run, args, kwargs)
    else:
        result = step.run(*args, **kwargs)
    return tensors_in(result) + [tensors[operand] for operand in step.written]


def _fill(template: Any, tensors: dict[Operand, Tensor]) -> Any:
    filled = [
        tensors[item]
        if type(item) is Operand
        else _fill(item, tensors)
        if type(item) in (list, tuple)
        else item
        for item in template
    ]
    return filled if type(template) is list else tuple(filled)


def _run_with_default_dtype(step: Step, args: Any, kwargs: dict[str, Any]) -> Any:
    with _default_dtype:
        current = torch.get_default_dtype()
        try:
            torch.set_default_dtype(step.default_dtype)
            return step.run(*args, **kwargs)
        finally:
            torch.set_default_dtype(current)


def _conform(result: Tensor, value: Value, step: Step, region: str) -> Tensor:
    """`result` laid out as it was in forward, since views of it were recorded by their strides."""
    if geometry_of(result) == value.geometry:
        return result
    size, stride, offset, dtype = value.geometry
    if (
        (result.shape, result.dtype, result.storage_offset()) != (size, dtype, offset)
        or offset
        or step.written
    ):
        raise ReplayError(
            f"In region {region!r}, {step.run} gave {dtype}{list(size)} in forward and "
            f"{result.dtype}{list(result.shape)} when recomputed. Pass its result to fxstruct.keep()."
        )
    return torch.empty_strided(size, stride, dtype=dtype, device=result.device).copy_(result)
