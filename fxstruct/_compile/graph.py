"""Dynamo's graph as a model with blocks, which a limiter can run as it runs any other."""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_callers, torch_fakes
from fxstruct._compile.pieces import Body, Compiler, copy_of, kind_of, mark_subclass_gradients
from fxstruct._regions.label import Region
from fxstruct._runtime.call import Call, shapes_of
from fxstruct._runtime.dry.dry_step import dry_step
from fxstruct._runtime.dry.sizing import Trial
from fxstruct._runtime.profile import StepProfile
from fxstruct._structure import tensors_in
from fxstruct._tape import calling
from fxstruct._tiling.compiled import CompilingLauncher
from fxstruct._tiling.deferred.calls import CallModes
from fxstruct._tiling.function import EagerLauncher
from fxstruct.passes._mark import mark_blocks, mark_narrow_blocks
from fxstruct.passes._outline import RegionModule, inline_regions, into_submodules

_numbers = itertools.count()


class Part(nn.Module):
    """A graph, or a block or a region of one. Like parts share their body."""

    def __init__(self, body: Body, region: Region | None) -> None:
        super().__init__()
        self.body, self.region = body, region

    def forward(self, *args: Any) -> Any:
        return self.body(*args) if self.region is None else calling.call(self.region, self.body, args, {})


class Graph:
    """One graph that Dynamo handed over. It `is_cut` at narrow places too if it may be given a budget."""

    def __init__(self, module: fx.GraphModule, compiler: Compiler | None, is_cut: bool) -> None:
        inputs = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
        self._weights = [i for i, value in enumerate(inputs) if isinstance(value, nn.Parameter)]
        self._dynamic = [i for i, v in enumerate(inputs) if isinstance(v, Tensor) and _has_symbols(v.shape)]
        self._sizes = [] if self._dynamic else [i for i, value in enumerate(inputs) if _has_symbols([value])]
        results = module.graph.output_node().all_input_nodes
        outputs = tensors_in([node.meta.get("example_value") for node in results])
        self.has_backward = any(output.requires_grad for output in outputs)
        breaks = getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False)
        self.ends_step = not breaks and any(output.requires_grad and not output.dim() for output in outputs)

        self._path, self._compiler = f"graph {next(_numbers)}", compiler
        self._blocks, self._bodies = dict[str, nn.Module](), dict[Hashable, Body]()
        module = mark_blocks(_with_floats_read_first(inline_regions(copy_of(module, module.graph))))
        mark_subclass_gradients(module.graph)
        self.module = self._part(into_submodules(mark_narrow_blocks(module) if is_cut else module), None)

    def _part(self, module: Any, region: Region | None) -> Part:
        """Turn an outlined graph, and each of its blocks and regions, into a `Part`."""
        for name, child in list(module.named_children()):
            if isinstance(child, RegionModule):
                part = self._part(child, None if child.region.is_block else child.region)
                setattr(module, name, part)
                if child.region.is_block:
                    name = child.region.name
                    self._blocks[f"{name}.{len(self._blocks)}" if name in self._blocks else name] = part
        if (kind := kind_of(module)) not in self._bodies:
            self._bodies[kind] = Body(module, self._compiler)
        return Part(self._bodies[kind], region)

    def call_of(self, args: tuple[Any, ...], tiles: bool) -> Call:
        weights = [args[index] for index in self._weights]
        shapes = shapes_of([args[index] for index in self._dynamic]) + tuple((args[i],) for i in self._sizes)
        compiler = self._compiler
        launcher = functools.partial(CompilingLauncher, mode=compiler.mode) if compiler else EagerLauncher
        resident = functools.partial(_resident, weights)
        call = Call(self.module, self._path, (args, {}), self._blocks, weights, shapes, resident, tiles)
        return dataclasses.replace(call, launcher=launcher)


def dry_run(call: Call, trial: Trial) -> StepProfile:
    """Run a graph's call on fakes. It has a thread of its own, whose state a failure may leave half way."""
    args = call.arguments[0]
    modes = CallModes.current([call.device])

    def run() -> StepProfile:
        modes.enter()
        fake_mode = torch_fakes.static_fake_mode()
        fakes = tuple(_fake(fake_mode, arg) if isinstance(arg, Tensor) else arg for arg in args)
        return dry_step(dataclasses.replace(call, arguments=(fakes, {})), trial, fake_mode)

    torch_fakes.prepare_for_threads()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _fake(fake_mode: Any, tensor: Tensor) -> Tensor:
    if not tensor.dim() and tensor.dtype is torch.float64 and not tensor.requires_grad:
        return tensor.clone()  # Dynamo passes a float so, and the graph reads it
    if isinstance(tensor, nn.Parameter) or not tensor.requires_grad:
        return fake_mode.from_tensor(tensor)  # type: ignore[no-any-return]
    fake = fake_mode.from_tensor(tensor.detach()).requires_grad_()
    return fake if tensor.is_leaf else fake.clone()  # type: ignore[no-any-return]


def _has_symbols(sizes: Sequence[object]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in sizes)


def _with_floats_read_first(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo reads a float that may vary from a tensor. Within a block, that would end a piece."""
    inputs = module.graph.find_nodes(op="placeholder")
    for node in module.graph.find_nodes(op="call_method", target="item"):
        if (source := node.all_input_nodes[0]) in inputs and len(source.users) == 1:
            inputs[-1].append(node)
            node.meta = {"example_value": node.meta["example_value"]}
    return module


def _resident(weights: Sequence[Tensor]) -> list[Tensor]:
    model = torch_callers.outermost_caller()
    return [*weights, *model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else [*weights]
