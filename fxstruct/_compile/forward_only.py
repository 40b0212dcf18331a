"""A graph that has no backward: an evaluation, or a frozen part. It has nothing to recompute.

It runs compiled if its widest result fits. Otherwise it runs as it was written, with that result deferred.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_modes
from fxstruct._compile.executor import budget_now, run_without_backward
from fxstruct._compile.graph import DynamoGraph
from fxstruct._compile.lowering import Run
from fxstruct._config import FORWARD_COPIES, SMALL_CALL_SHARE
from fxstruct._deferred import deferring
from fxstruct._deferred.starts import ELEMENTS
from fxstruct._eager.forward_only import whole_copies
from fxstruct._eager.thresholds import Thresholds
from fxstruct._ir.cost import ample_tile
from fxstruct._runtime.step import Runtime, limited_step
from fxstruct._sizes import evaluator, expression
from fxstruct._tiling.function import EagerLauncher

RuntimeOf = Callable[[Sequence[object]], Runtime]
_OPERATORS: dict[object, object] = {
    getattr(operator, name): getattr(torch, name) for name in ("add", "sub", "mul", "matmul")
}


class ForwardGraph:
    def __init__(
        self, graph: DynamoGraph, run: Run, runtime_of: RuntimeOf, defers: bool, fuses: bool
    ) -> None:
        self._graph, self._run, self._runtime_of = graph, run, runtime_of
        results = _wide_results(graph.module) if defers else []
        # A fusing compiler stores no cast.
        self._whole = {
            (expression(t.numel() * t.element_size()), FORWARD_COPIES if fuses else whole_copies(t.dtype))
            for t in results
        }
        self._device = results[0].device if results else torch.device("cpu")
        self._whole_bytes = functools.lru_cache(self._whole_bytes_at)
        self._latest_budget = 0

    def _whole_bytes_at(self, dims: tuple[Any, ...]) -> int:
        evaluate = evaluator(dict(dims))
        return max((evaluate(size) * copies for size, copies in self._whole), default=0)

    def __call__(self, *args: object) -> object:
        run, whole = self._run, self._whole_bytes(tuple(self._graph.dims_of(args).items()))
        if whole > SMALL_CALL_SHARE * self._latest_budget or limited_step():
            budget = budget_now(self._runtime_of(args), args)
            self._latest_budget = budget if isinstance(budget, int) else 0
            if whole > (self._latest_budget or math.inf):
                run = functools.partial(self._tiled, self._latest_budget)
        return (
            run_without_backward(self._runtime_of(args), run, args) if torch.is_grad_enabled() else run(*args)
        )

    def _tiled(self, budget: int, *args: object) -> object:
        wide, tile, *_ = Thresholds.first(budget)
        launcher = EagerLauncher(2, tile, ample_tile(self._device))
        with torch_modes.only_function_modes([]), deferring(wide, launcher):  # the user's are in the graph
            return self._graph.module(*args)


def _wide_results(module: fx.GraphModule) -> list[Tensor]:
    """The fakes of the calls that can start a chain."""
    methods = (
        getattr(Tensor, n.target, None) if n.op == "call_method" else n.target for n in module.graph.nodes
    )
    calls = (
        node for node, f in zip(module.graph.nodes, methods, strict=True) if _OPERATORS.get(f, f) in ELEMENTS
    )
    values = (node.meta.get("example_value") for node in calls)
    return [value for value in values if isinstance(value, Tensor) and not value.is_nested]
