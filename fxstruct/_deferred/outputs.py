"""Deferred tensors as the outputs of a compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fxstruct._compat import torch_fakes, torch_modes
from fxstruct._deferred.grad_fns import Bypass
from fxstruct._deferred.policy import Policy
from fxstruct._deferred.sources import watch_optimizers
from fxstruct._deferred.tensor import DeferredTensor, defer
from fxstruct._deferred.whole import state_of
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.rewriting import DeferredOutput
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.terms import gradient_path


def with_deferred_outputs(
    run: Callable[..., Any], outputs: Sequence[DeferredOutput], launcher: EagerLauncher
) -> Callable[..., Any]:
    """Wrap `run`, which returns the operands of `outputs`, to return them as deferred tensors."""

    makers = [_deferring(output, launcher) for output in outputs]

    def call(*args: object) -> list[object]:
        results = list(run(*args))
        for output, make in zip(outputs, makers, strict=True):
            tensor = make([results[index] for index in output.operands])
            if output.is_read and type(tensor) is DeferredTensor:
                _note_bypass(tensor, results[: outputs[0].operands.start])
            for position in output.positions:
                results[position] = tensor
        return results[: outputs[0].operands.start]

    return call if outputs else run


def _note_bypass(tensor: Tensor, results: Sequence[object]) -> None:
    bypass = Bypass(gradient_path([state_of(tensor).expr.term]))
    for node in {result.grad_fn for result in results if type(result) is Tensor} - {None}:
        node.register_prehook(bypass)  # type: ignore[union-attr]


def _deferring(output: DeferredOutput, launcher: EagerLauncher) -> Callable[[Sequence[Any]], Tensor]:
    count = len(output.operands) - len(output.symbols)
    watch_optimizers()

    def sizes_in(operands: Sequence[Any]) -> Sizes:
        return dict(zip(output.symbols, operands[count:], strict=True))

    def compute(*operands: Any) -> Tensor:
        with torch_modes.no_autocast():
            return output.program.run(operands[:count], sizes_in(operands))[0]

    def make(operands: Sequence[Any]) -> Tensor:
        policy = Policy(torch_fakes.evaluate(output.wide_bytes, sizes_in(operands)), launcher)
        tensor = NotImplemented if torch_modes.is_tracing() else defer(compute, (operands, {}), policy)
        return compute(*operands) if tensor is NotImplemented else tensor

    return make
