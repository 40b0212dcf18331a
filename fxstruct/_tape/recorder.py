"""The dispatch mode that records a region's operators."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_storage, torch_tensors
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._tape.memory import Memory
from fxstruct._tape.modes import QuietMode
from fxstruct._tape.operators import Facts, facts_of, written_tensors
from fxstruct._tape.randomness import run_random
from fxstruct._tape.values import Cell, Operand, Segment, Step, tensors_in


class Reading:
    """The arguments of one call, with an operand in place of each tensor."""

    __slots__ = ("args", "kwargs", "operands", "ordinary", "tensors")

    def __init__(
        self, read: Callable[[Tensor], Operand], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.tensors: list[Tensor] = []
        self.operands: list[Operand] = []
        self.ordinary = True
        self.args = self._encode(args, read)
        self.kwargs = (
            dict(zip(kwargs, self._encode(kwargs.values(), read), strict=True)) if kwargs else kwargs
        )

    def _encode(self, items: Any, read: Callable[[Tensor], Operand]) -> Any:
        encoded = []
        for item in items:
            if isinstance(item, Tensor):
                if is_ordinary(item):
                    self.tensors.append(item)
                    item = read(item)
                    self.operands.append(item)
                else:
                    self.ordinary = False
            elif type(item) in (list, tuple):
                item = self._encode(item, read)
            elif isinstance(item, torch.ScriptObject):
                self.ordinary = False
            encoded.append(item)
        return encoded if type(items) is list else tuple(encoded)


class Recorder(QuietMode):
    """Records every operator of a region, and of the regions nested in it.

    A result that it does not record is treated like a tensor from outside, which is stored. So
    whatever the recorder does not understand costs memory, and never correctness.
    """

    def __init__(self) -> None:
        self.memory = Memory()
        self.clock = itertools.count()
        self.segment: Any = None
        self.keeps: Callable[..., int] | None = None
        self.paused = False
        self.effects = 0
        self.outside_writes: list[Cell] = []

    def read(self, tensor: Tensor) -> Operand:
        segment: Segment = self.segment
        return self.memory.read(tensor, segment)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for cls in types:
            if torch_tensors.defines_dispatch(cls):
                # The subclass runs first, and the operators on its parts come back here.
                return op(*args, **kwargs) if cls is torch_fakes.FakeTensor else NotImplemented
        facts = facts_of(op)
        with torch_tensors.no_torch_function():
            if facts.has_effects:
                return self._run_once(op, args, kwargs)
            if not facts.touches_data or self.paused:
                return op(*args, **kwargs)
            return self._record(op, facts, args, kwargs)

    def _run_once(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A collective may write any argument, later and from another thread."""
        self.effects += op.namespace != "profiler"
        for tensor in tensors_in([args, *kwargs.values()]):
            if is_ordinary(tensor) and self.memory.find(tensor):
                self.memory.prepare_write(tensor).forget()
                tensor.data_ptr()
        return op(*args, **kwargs)

    def _record(self, op: Any, facts: Facts, args: Any, kwargs: dict[str, Any]) -> Any:
        memory = self.memory
        reading = Reading(self.read, args, kwargs)
        written = [t for t in written_tensors(facts, args, kwargs) if is_ordinary(t)] if facts.writes else []
        cells = [memory.prepare_write(tensor) for tensor in written]
        run = op
        if facts.random:
            result, run = run_random(op, args, kwargs, reading.tensors)
        else:
            result = op(*args, **kwargs)

        targets = []
        if written:
            by_tensor = dict(zip(map(id, reading.tensors), reading.operands, strict=True))
            targets = [by_tensor[id(tensor)] for tensor in written]
        for tensor, operand in zip(reading.tensors, reading.operands, strict=True):
            if not torch_storage.is_copy_on_write(tensor) and not any(
                operand.value is t.value for t in targets
            ):
                memory.remark(tensor, operand.value)

        step = None
        results = tensors_in(result)
        if run is not None and reading.ordinary and not (self.keeps and self.keeps(op, args, kwargs, result)):
            step = Step(next(self.clock), run, reading.args, reading.kwargs, reading.operands, targets)
            for index, tensor in enumerate(results):
                if type(tensor) is Tensor and is_ordinary(tensor):
                    memory.add_result(tensor, step, index)
        for index, (cell, tensor) in enumerate(zip(cells, written, strict=True), len(results)):
            if not cell.recomputable:
                self.outside_writes.append(cell)
            if step is not None and cell.recomputable:
                memory.rewrite(cell, tensor, step, index)
            else:
                cell.forget()
        return result
