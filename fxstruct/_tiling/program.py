"""Straight-line programs of ATen operators, whose sizes may be symbols."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_ops
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.terms import Arguments, flat, mapped

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True, repr=False)
class Input:
    index: int

    def __repr__(self) -> str:
        return f"in{self.index}"


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    step: int
    part: int | None = None

    def __repr__(self) -> str:
        return f"v{self.step}" if self.part is None else f"v{self.step}[{self.part}]"


Value = Input | Result


@dataclasses.dataclass(frozen=True, repr=False)
class Instruction:
    op: Any  # an ATen operator, or a loop
    arguments: Arguments

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        if torch_ops.is_operator(self.op):  # torch cannot pickle its operators
            return _instruction_by_name, (str(self.op), self.arguments)
        return Instruction, (self.op, self.arguments)


def _instruction_by_name(name: str, arguments: Arguments) -> Instruction:
    return Instruction(operator.attrgetter(name)(torch.ops), arguments)


Call = Callable[[Instruction, Arguments], Any]


def _call(step: Instruction, arguments: Arguments) -> Any:
    return step.op(**arguments)


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    steps: tuple[Instruction, ...]
    outputs: tuple[Value, ...]

    @functools.cached_property
    def _dead_after(self) -> list[list[int]]:
        """For each step, the earlier ones whose results it is the last to read."""
        reads = [*(flat(step.arguments) for step in self.steps), self.outputs]
        last = {v.step: index for index, values in enumerate(reads) for v in values if isinstance(v, Result)}
        return [[step for step, end in last.items() if end == index] for index in range(len(self.steps))]

    def run(self, inputs: Sequence[Tensor], sizes: Sizes, call: Call = _call) -> list[Tensor]:
        """Each result is dropped after its last use."""
        results: dict[int, Any] = {}

        def resolve(value: Any) -> Any:
            if isinstance(value, Result):
                return results[value.step] if value.part is None else results[value.step][value.part]
            return inputs[value.index] if isinstance(value, Input) else torch_fakes.evaluate(value, sizes)

        for index, step in enumerate(self.steps):
            results[index] = call(step, mapped(step.arguments, resolve))
            for dead in self._dead_after[index]:
                del results[dead]
        return list(map(resolve, self.outputs))

    def symbols(self) -> set[sympy.Symbol]:
        values = (value for step in self.steps for value in flat(step.arguments))
        return {symbol for value in values for symbol in getattr(value, "free_symbols", ())}

    def __repr__(self) -> str:
        lines = [f"v{index} = {step!r}" for index, step in enumerate(self.steps)]
        return "\n".join([*lines, f"return {list(self.outputs)}"])


class ProgramBuilder:
    """Collects steps. Two equal steps are one."""

    def __init__(self) -> None:
        self._steps: dict[str, tuple[int, Instruction]] = {}

    def write(self, op: Any, arguments: Arguments, part: int | None = None) -> Result:
        if op in (aten.view.default, aten._unsafe_view.default):  # an operand may arrive in another layout
            op, arguments = aten.reshape.default, {"self": arguments["self"], "shape": arguments["size"]}
        step = Instruction(op, arguments)
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        key = f"{len(self._steps)}" if is_random else repr(step)
        return Result(self._steps.setdefault(key, (len(self._steps), step))[0], part)

    def program(self, outputs: Sequence[Value]) -> Program:
        return Program(tuple(step for _, step in self._steps.values()), tuple(outputs))
