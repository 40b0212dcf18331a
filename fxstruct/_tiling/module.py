"""The module that stands in a graph for a tiled chain."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_fakes
from fxstruct._errors import TraceError
from fxstruct._tiling.function import Launcher, run_program
from fxstruct._tiling.loop import Loop
from fxstruct._tiling.program import Program
from fxstruct._tiling.propagate import Tiled


def symbols_of(tiled: Tiled) -> list[sympy.Symbol]:
    """The dynamic sizes that the program must be told, beside its tensors."""
    found = tiled.program.symbols().union(*(loop.symbols for loop in loops_of(tiled.program)))
    found.update(s for term in tiled.inputs for size in term.shape for s in getattr(size, "free_symbols", ()))
    return sorted(found, key=str)


def loops_of(program: Program) -> list[Loop]:
    return [step.op for step in program.steps if isinstance(step.op, Loop)]


class TiledChain(nn.Module):
    """Takes the chain's tensors and then its dynamic sizes. It has no state of its own."""

    def __init__(self, tiled: Tiled, launcher: Launcher, has_grad: bool = False) -> None:
        super().__init__()
        self.program, self.launcher, self.symbols = tiled.program, launcher, symbols_of(tiled)
        self.expected = [(term.shape, term.example.dtype) for term in tiled.inputs]
        self.has_grad = has_grad  # the chain needs gradients, and ends where its graph has switched them off

    def forward(self, *args: Any) -> list[Tensor]:
        tensors: Sequence[Tensor] = args[: len(self.expected)]
        sizes = dict(zip(self.symbols, args[len(tensors) :], strict=True))
        for tensor, (symbolic, dtype) in zip(tensors, self.expected, strict=True):
            shape = [torch_fakes.evaluate(size, sizes) for size in symbolic]
            if list(tensor.shape) != shape or tensor.dtype != dtype:
                raise TraceError(
                    f"This graph was tiled for a {dtype} tensor of shape {shape}, and got {tensor.dtype} of "
                    f"shape {list(tensor.shape)}. Tile it again with an example like this input."
                )
        with torch.set_grad_enabled(self.has_grad or torch.is_grad_enabled()):
            return run_program(self.program, tensors, sizes, self.launcher)

    def extra_repr(self) -> str:
        loops = (f"{loop}, over {loop.length} rows:\n{loop.body!r}" for loop in loops_of(self.program))
        return "\n\n".join([repr(self.launcher), repr(self.program), *loops])
