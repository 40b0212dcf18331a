"""A copy of a model on fake tensors, whose steps can be run at any size with nothing allocated."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import sympy
import torch
from torch import Tensor, nn

from fxstruct._compat import torch_fakes, torch_modules
from fxstruct._errors import OptionError, TraceError, logger
from fxstruct._planner.report.plan import Plan
from fxstruct._planner.report.timeline import interpolated
from fxstruct._runtime import installed
from fxstruct._runtime.blocks import blocks_in
from fxstruct._runtime.call import Arguments, Call
from fxstruct._runtime.dry.dry_step import dry_step
from fxstruct._runtime.dry.sizing import Trial
from fxstruct._runtime.profile import StepPlan, StepProfile
from fxstruct._sizes import Dims, Size, evaluator
from fxstruct._structure import flatten, unflatten
from fxstruct._structure.reachable import Reachable
from fxstruct._structure.state import Snapshot
from fxstruct._trace.examples import Dynamic

_LARGEST_REAL_INDEX = 64 * 2**20  # bytes of an integer tensor that keeps its values


class Twin:
    """A model on the meta device is given the GPU, if there is one."""

    def __init__(self, model: nn.Module, arguments: Arguments, blocks: Sequence[str], tiles: bool) -> None:
        self._mode = torch_fakes.static_fake_mode()
        self.inputs, self._spec = flatten(arguments)
        weights = Reachable(model=model).tensors
        devices = (tensor.device for tensor in (*weights, *self.inputs) if not tensor.is_meta)
        gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
        self.device = next(devices, gpu or torch.device("cpu"))
        self.model = copy.deepcopy(model, {id(w): self._fake(w, w.shape) for w in weights})
        for module in self.model.modules():
            torch_modules.forget_compilation(module)
            installed.remove(module)
        self._blocks, self._tiles = blocks_in(self.model, "", blocks), tiles

    def step(self, trial: Trial, shape_of: Callable[[Tensor], Sequence[int]] = Tensor.size) -> StepProfile:
        """Profile a step on inputs of these shapes."""
        inputs = [self._input(tensor, shape_of(tensor)) for tensor in self.inputs]
        arguments = unflatten(inputs, self._spec, bare=True)
        call = Call(self.model, "", arguments, self._blocks, [*self.model.parameters()], tiles=self._tiles)
        state = Snapshot(model=self.model, inputs=arguments)  # it shares closures and globals with the model
        try:
            return dry_step(call, trial, self._mode, _LARGEST_REAL_INDEX)
        except torch_fakes.data_dependent_errors() as error:
            raise TraceError(
                f"explain runs on fake tensors, and this model reads a tensor's data in Python ({error}). "
                "Run one step through fxstruct.backend() and read its plans instead."
            ) from error
        finally:
            self.model.zero_grad()
            state.restore()

    def _fake(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        is_same = tensor.shape == tuple(shape)
        if is_same and not tensor.is_meta and not torch_fakes.is_fake(tensor):
            fake: Tensor = self._mode.from_tensor(tensor.detach())
        else:
            device = self.device if tensor.is_meta else tensor.device
            strides = tensor.stride() if is_same else torch.empty(shape, device="meta").stride()
            with self._mode:
                fake = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)

    def _input(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A mask or an index keeps its values, stretched to the new sizes, since the model may read them."""
        is_index = not (tensor.is_floating_point() or tensor.is_complex())
        has_values = is_index and not (tensor.is_meta or torch_fakes.is_fake(tensor))
        if not has_values or math.prod(shape) * tensor.element_size() > _LARGEST_REAL_INDEX:
            return self._fake(tensor, shape)
        for dim, size in enumerate(shape):
            places = torch.arange(size, device=tensor.device) * tensor.shape[dim] // max(size, 1)
            tensor = tensor.index_select(dim, places)
        return tensor.clone()


class DynamicInputs:
    """The twin's inputs, some of whose sizes have names."""

    def __init__(self, twin: Twin, dynamic: Sequence[Dynamic]) -> None:
        self._twin, self._named = twin, {(id(each.tensor), each.dim): each.size for each in dynamic}
        self.example: dict[sympy.Symbol, int] = {}
        for each in dynamic:
            if (size := each.tensor.shape[each.dim]) < 2:
                raise OptionError(f"{each.size} is dynamic, so give it a size of at least 2 in the example.")
            for root in each.size.free_symbols:
                self.example.setdefault(root, int(max(sympy.solve(each.size - size, root))))

    def _shape(self, tensor: Tensor) -> list[Size]:
        return [self._named.get((id(tensor), dim), size) for dim, size in enumerate(tensor.shape)]

    @property
    def nbytes(self) -> Size:
        return sum(math.prod(self._shape(tensor)) * tensor.element_size() for tensor in self._twin.inputs)

    def step(self, dims: Dims, trial: Trial) -> StepProfile:
        return self._twin.step(trial, lambda tensor: [*map(evaluator(dims), self._shape(tensor))])

    def report(self, plan: StepPlan, trial: Trial, dims: Dims) -> Plan:
        """Return the report of a plan that was made at `dims`, with formulas if its operators stay the same.

        Larger sizes show best how memory grows, but a model may have no room for them, as in its positions.
        """
        strides = [{s: 3 * size for s, size in dims.items()}, {s: -max(1, n // 8) for s, n in dims.items()}]
        for stride in strides if dims else ():
            try:
                reports = self._grid(plan, trial, dims, stride)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                logger.info("a step does not run alike at another size: %r", error)
                continue
            timeline = interpolated({point: report.timeline for point, report in reports.items()}, [*dims])
            baseline = interpolated({point: report.baseline for point, report in reports.items()}, [*dims])
            return dataclasses.replace(plan.report, timeline=timeline, baseline=baseline, dims=dims)
        return dataclasses.replace(plan.report, dims=dims)

    def _grid(self, plan: StepPlan, trial: Trial, dims: Dims, stride: Dims) -> dict[tuple[int, ...], Plan]:
        """The plan's reports at enough sizes to settle a polynomial of the degree that its buffers have."""

        @functools.cache
        def at(*point: int) -> StepPlan:
            times = math.prod(point) / math.prod(dims.values())
            thresholds = trial.thresholds.at(times)._replace(tile=int(trial.thresholds.tile * times))
            scaled = trial._replace(
                thresholds=thresholds, budget=trial.budget * times, host_bytes=int(trial.host_bytes * times)
            )
            profile = self.step(dict(zip(dims, point, strict=True)), scaled)
            here, there = ([op[:2] for op in each.traced.model(1).ops] for each in (profile, plan.profile))
            if here != there:
                raise ValueError("its operators differ")
            return dataclasses.replace(plan, profile=profile)

        axes, example = [], tuple(dims.values())
        for symbol, size in dims.items():
            other = at(*{**dims, symbol: size + stride[symbol]}.values()).profile.trace.sizes
            pairs = zip(plan.profile.trace.sizes, other, strict=True)
            degree = max((math.log(b / a, 1 + stride[symbol] / size) for a, b in pairs if a and b), default=1)
            axes.append([size + n * stride[symbol] for n in range(max(1, round(degree)) + 1)])
        grid = itertools.product(*axes)
        return {point: (plan if point == example else at(*point)).report for point in grid}
