"""One graph that Dynamo handed over: its inputs, their dynamic sizes, and its tracing context."""

import contextlib
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, fx

from fxstruct._call.calling import run_subgraph
from fxstruct._compat import torch_checkpoint, torch_dynamo, torch_fakes
from fxstruct._config import UNKNOWN_SIZE
from fxstruct._ir.depth import Shortened
from fxstruct._ir.nodes import outputs_of
from fxstruct._regions.label import CALLS_KEY, RegionCall
from fxstruct._sizes import expression
from fxstruct._structure import subclass
from fxstruct.passes._mark import label_regions


class DynamoGraph:
    """Built while Dynamo compiles, and able to be compiled again long after Dynamo has finished.

    Without `runs`, it is only planned, and no kernel is ever built for it. It may then lack some blocks
    of the `shortened` stacks, which its model gets back.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[object],
        runs: bool = True,
        shortened: Sequence[Shortened] = (),
    ) -> None:
        self.region_calls = label_regions(module, {})
        _prepare_for_joint_tracing(module, self.region_calls)
        self.module, self.runs, self.shortened = module, runs, shortened
        self._context = torch_dynamo.TracingContext.try_get()
        self.fake_mode = self._context.fake_mode
        self.shape_env = self.fake_mode.shape_env
        self.fakes = torch_fakes.as_fakes(self._context, inputs)
        self.inputs: Sequence[object] = inputs if runs else self.fakes
        self.in_dynamo = True
        self.sources: dict[sympy.Symbol, tuple[int, int | None]] = {}  # the input and dimension of each size
        for index, value in enumerate(self.fakes):
            sizes = enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
            for dim, size in sizes:
                if isinstance(size, torch.SymInt) and isinstance(symbol := expression(size), sympy.Symbol):
                    self.sources.setdefault(symbol, (index, dim))
        self.has_overlays = any(map(_is_overlay, inputs))
        results = [getattr(node, "meta", {}).get("example_value") for node in outputs_of(module)]
        self.returns_loss = any(isinstance(t, Tensor) and t.requires_grad and t.dim() == 0 for t in results)
        self.may_need_backward = any(isinstance(t, Tensor) and t.requires_grad for t in results)
        reason = getattr(module, "compile_subgraph_reason", None)
        self.ends_in_break = bool(getattr(reason, "graph_break", False))

    def leave_dynamo(self) -> None:
        """Let go of the user's tensors. Later compiles start from fakes."""
        self.inputs, self.in_dynamo = self.fakes, False

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """The context in which this graph, or a rewrite of it, may be traced on `inputs`."""
        return contextlib.nullcontext() if self.in_dynamo else torch_dynamo.resumed_compilation(self._context)

    def dims_of(self, args: Sequence[object]) -> dict[sympy.Symbol, int]:
        return {symbol: _size_of(args[index], dim) for symbol, (index, dim) in self.sources.items()}


def _size_of(value: object, dim: int | None) -> int:
    size = value.shape[dim] if isinstance(value, Tensor) and dim is not None else value
    if isinstance(size, torch.SymInt):
        return int(size.node.hint or UNKNOWN_SIZE)
    assert isinstance(size, int)
    return size


def _is_overlay(value: object) -> bool:
    plain = (Tensor, torch.nn.Parameter, torch_fakes.FakeTensor)
    return isinstance(value, Tensor) and type(value) not in plain and not subclass.is_wrapper(value)


def _prepare_for_joint_tracing(module: fx.GraphModule, calls: list[RegionCall]) -> None:
    """Turn each label into indices of `calls`, in the one key of metadata that reaches the joint graph."""
    for node in module.graph.nodes:
        if labels := node.meta.pop(CALLS_KEY, ()):
            node.meta["custom"] = {**node.meta.get("custom", {}), CALLS_KEY: tuple(map(calls.index, labels))}
        if node.target in (run_subgraph, torch_checkpoint.checkpoint_op):
            node.target = torch_checkpoint.checkpoint_op  # the planner needs no guard against stale inputs
            _prepare_for_joint_tracing(getattr(module, node.args[0].target), calls)
