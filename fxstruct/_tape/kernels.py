"""Custom Functions whose kernels work behind the dispatcher: Triton, C++ extensions, Inductor.

Their operators tell only part of what happened, so the whole `forward` becomes one step that is run
again. Where running it again could differ or be noticed, its results are stored instead.
"""

import contextlib
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_autograd, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._errors import ReplayError
from fxstruct._regions.policy import save_everything
from fxstruct._structure import subclass
from fxstruct._structure.walk import ATOMS
from fxstruct._tape import randomness
from fxstruct._tape.memory import is_parameter
from fxstruct._tape.recorder import Reading, Recorder
from fxstruct._tape.values import Cell, Operand, Step, Value, geometry_of, tensors_in

SAMPLE_SIZE = 64
WORTH_COMPARING_BYTES = 2**20


def node_of(function: type, output: Any) -> Any:
    """The `ctx` of the call that returned `output`, if that call is part of a backward graph."""
    nodes = (tensor.grad_fn for tensor in tensors_in(output))
    return next((node for node in nodes if torch_autograd.function_of(node) is function), None)


def _host_randomness() -> Any:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _is_plain(arg: Any) -> bool:
    if type(arg) in (list, tuple):
        return all(map(_is_plain, arg))
    if isinstance(arg, Tensor):
        return type(arg) in (Tensor, nn.Parameter) and is_ordinary(arg) and not subclass.attributes(arg)
    return isinstance(arg, ATOMS)


def _sample(tensor: Tensor) -> Tensor:
    """A few elements, spread over the tensor."""
    for dim, size in enumerate(tensor.shape):
        picks = max(2, round(SAMPLE_SIZE ** (1 / tensor.dim())))
        tensor = torch.ops.aten.slice(tensor, dim, 0, size, max(1, size // picks))
    return tensor.detach().to(torch.complex64 if tensor.is_complex() else torch.float32, copy=True)


class Rerun:
    """Calls a Function as forward did. The results are its outputs, then the tensors it saved."""

    def __init__(self, function: Any, tensors: list[Tensor], states: randomness.States, region: str) -> None:
        self.function, self.states, self.region = function, states, region
        self.needs_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self.autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", *(tensor.device.type for tensor in tensors)}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        self.sample: Tensor | None = None

    def __repr__(self) -> str:
        return str(self.function.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        needs_grad = iter(self.needs_grad)

        def attach(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(map(attach, arg))
            if not isinstance(arg, Tensor):
                return arg
            return _attach(_ANCHOR, [arg]) if next(needs_grad) else arg

        with contextlib.ExitStack() as contexts:
            contexts.enter_context(randomness.rewound(self.states))
            contexts.enter_context(torch.enable_grad())
            contexts.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
            )
            for kind, dtype in self.autocast.items():
                contexts.enter_context(torch.autocast(kind, dtype))
            output = self.function.apply(*attach(args), **{name: attach(arg) for name, arg in kwargs.items()})
        node = node_of(self.function, output)
        results = [tensor.detach() for tensor in tensors_in([output, node.saved_tensors if node else ()])]
        if self.sample is not None and not self._resembles(_sample(results[0]), self.sample):
            raise ReplayError(
                f"In region {self.region!r}, {self} gave a different result when it was run again, so it "
                "depends on more than its arguments. Pass its results to fxstruct.keep()."
            )
        return results

    @staticmethod
    def _resembles(sample: Tensor, expected: Tensor) -> bool:
        """Kernels that sum with atomics may differ by rounding."""
        if sample.shape != expected.shape:
            return False
        scale = expected.nan_to_num(0, 0, 0).abs().mean()
        return bool(((sample - expected).abs() > 0.01 * (scale + expected.abs())).sum() == 0)


_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Attach(torch.autograd.Function):
    """Makes a tensor need a gradient without making it a leaf, which could not be written to."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Tensor]) -> Tensor:
        return box[0].detach()


_attach: Any = _Attach.apply


class FunctionCall:
    """Watches one call of a custom Function, from before it runs until after."""

    def __init__(
        self, recorder: Recorder, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.recorder, self.function = recorder, function
        self.plain = _is_plain([args, *kwargs.values()])
        self.reading = Reading(self._read, *((args, kwargs) if self.plain else ((), {})))
        tensors = self.reading.tensors
        self.cells = [recorder.memory.cell(tensor) for tensor in tensors]
        self.escaped_before = any(cell.escaped for cell in self.cells)
        self.versions = [0 if tensor.is_inference() else torch_tensors.version(tensor) for tensor in tensors]
        self.start = next(recorder.clock)
        self.effects, self.writes = recorder.effects, len(recorder.outside_writes)
        self.host_randomness = _host_randomness()
        generators = randomness.default_generators(tensor.device for tensor in tensors)
        states = randomness.freeze(generators or [])
        self.rerun = Rerun(function, tensors, states, recorder.segment.name) if generators else None

    def _read(self, tensor: Tensor) -> Operand:
        if is_parameter(tensor):  # read afterwards: a snapshot taken now would cost a copy of the weight
            return Operand(Value(geometry_of(tensor)), geometry_of(tensor))
        return self.recorder.read(tensor)

    def finish(self, results: list[Tensor]) -> None:
        """Replace the recorded operators by one step, if they missed part of the work."""
        memory = self.recorder.memory
        found = [
            memory.find(tensor)
            for tensor in results
            if is_ordinary(tensor) and not subclass.is_wrapper(tensor)
        ]
        for tensor in self.reading.tensors:
            memory.find(tensor)
        if not any(cell is None or cell.escaped for cell in (*found, *self.cells)):
            return
        if obstacle := self._obstacle(results):
            self.recorder.segment.warn(
                f"{self.function.__name__} runs a kernel outside the dispatcher and {obstacle}"
            )
        elif self.recorder.keeps is not save_everything:
            self._add_step(results, found)

    def _obstacle(self, results: list[Tensor]) -> str | None:
        recorder = self.recorder
        if not self.plain or not _is_plain(results) or self.escaped_before or self.rerun is None:
            return "takes or returns more than plain tensors and numbers."
        written = set(recorder.outside_writes[self.writes :]) - set(self.cells)
        parameters = zip(self.reading.tensors, self.versions, strict=True)
        if (
            recorder.effects != self.effects
            or any(cell.born < self.start for cell in written)
            or any(
                is_parameter(tensor) and torch_tensors.version(tensor) != version
                for tensor, version in parameters
            )
        ):
            return "has side effects."
        if _host_randomness() != self.host_randomness:
            return "draws from Python's or NumPy's generator."
        return None

    def _add_step(self, results: list[Tensor], found: list[Cell | None]) -> None:
        recorder, reading, memory = self.recorder, self.reading, self.recorder.memory
        assert self.rerun is not None
        written = []
        for tensor, operand, cell in zip(reading.tensors, reading.operands, self.cells, strict=True):
            if is_parameter(tensor):
                late = recorder.read(tensor)
                operand.value, operand.geometry = late.value, late.geometry
            elif cell.value is not operand.value:
                written.append((tensor, operand, cell))
        operands = [operand for _, operand, _ in written]
        step = Step(
            next(recorder.clock), self.rerun, reading.args, reading.kwargs, reading.operands, operands
        )
        for index, (tensor, home) in enumerate(zip(results, found, strict=True)):
            if home is None:
                memory.add_result(tensor, step, index)
            elif home.born > self.start:
                memory.rewrite(home, tensor, step, index)
        for index, (tensor, operand, cell) in enumerate(written, len(results)):
            if operand.value.step is not None:
                memory.rewrite(cell, tensor, step, index)
            else:
                cell.escaped = False
                _share_if_unchanged(tensor, operand, cell)
        if results:
            self.rerun.sample = _sample(results[0])


def _share_if_unchanged(tensor: Tensor, operand: Operand, cell: Cell) -> None:
    """Free the copy that a kernel caused by taking the address of a tensor that it only read."""
    value = operand.value
    if value.data is None or tensor.nbytes < WORTH_COMPARING_BYTES or operand.geometry != value.geometry:
        return
    if (
        cell.value is None
        and tensor.nbytes == tensor.untyped_storage().nbytes()
        and torch.equal(tensor, value.data)
    ):
        value.data = torch_storage.lazy_clone(tensor)
        cell.value = value
