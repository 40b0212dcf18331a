"""Deferred tensors as the outputs of a compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fxstruct._compat import torch_fakes, torch_modes
from fxstruct._deferred.expression import Policy
from fxstruct._deferred.tensor import defer
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.rewriting import DeferredOutput


def with_deferred_outputs(
    run: Callable[..., Any], outputs: Sequence[DeferredOutput], launcher: EagerLauncher
) -> Callable[..., Any]:
    """Wrap `run`, which returns the operands of `outputs`, to return them as deferred tensors."""

    def call(*args: object) -> list[object]:
        results = list(run(*args))
        for output in outputs:
            tensor = _deferred(output, [results[index] for index in output.operands], launcher)
            for position in output.positions:
                results[position] = tensor
        return results[: outputs[0].operands.start]

    return call if outputs else run


def _deferred(output: DeferredOutput, operands: Sequence[Any], launcher: EagerLauncher) -> Tensor:
    count = len(operands) - len(output.symbols)
    sizes = dict(zip(output.symbols, operands[count:], strict=True))

    def compute(*tensors: Tensor) -> Tensor:
        with torch_modes.no_autocast():
            return output.program.run(tensors, sizes)[0]

    policy = Policy(torch_fakes.evaluate(output.wide_bytes, sizes), launcher)
    tensor = NotImplemented if torch_modes.is_tracing() else defer(compute, (operands[:count], {}), policy)
    return compute(*operands[:count]) if tensor is NotImplemented else tensor
