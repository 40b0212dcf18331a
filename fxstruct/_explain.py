"""Planning a step on fake tensors, before any memory is allocated."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from fxstruct._budget import Budget, Parsed, parse_budget, parse_bytes, parse_offload
from fxstruct._compat import torch_fakes, torch_modules
from fxstruct._compile.candidates import Tiling
from fxstruct._compile.dry_run import DryRun, name_size, named_sizes
from fxstruct._compile.lowering import Compiler, make_compiler
from fxstruct._compile.stacks import shortening
from fxstruct._config import LARGEST_REAL_INDEX
from fxstruct._eager import installed
from fxstruct._eager.blocks import Callee
from fxstruct._eager.dry_plan import DryLimit
from fxstruct._eager.dry_step import dry_step
from fxstruct._eager.operator_trace import OperatorTrace
from fxstruct._eager.thresholds import Thresholds
from fxstruct._errors import OptionError, TraceError, logger, near_matches, reject_unknown
from fxstruct._ir.depth import Irregular
from fxstruct._ir.optimizers import OptimizerLike
from fxstruct._ir.resident import resident_of
from fxstruct._marking import mark
from fxstruct._regions.selectors import Selectors, block_names, select
from fxstruct._report.plan import Plan
from fxstruct._report.progress import progress
from fxstruct._runtime.monitor import Measurement
from fxstruct._sizes import Size, bytes_of
from fxstruct._structure import flatten, unflatten
from fxstruct._structure.reachable import Reachable
from fxstruct._structure.state import Snapshot
from fxstruct._tape.offload import link_to, usable_host_bytes
from fxstruct._trace.examples import dynamic_dims, example_inputs

OPTIONS = (
    "regions",
    "budget",
    "dynamic_shapes",
    "compiler",
    "total",
    "optimizer",
    "tile",
    "defer",
    "offload",
)


def explain(
    model: nn.Module,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    regions: Selectors | None = None,
    budget: Budget | None = None,
    dynamic_shapes: Any = None,
    compiler: str = "inductor",
    total: int | str | None = None,
    optimizer: OptimizerLike | None = None,
    tile: bool = True,
    defer: bool | None = None,
    offload: bool | int | str = False,
    **unknown: object,
) -> Plan:
    """The plan that the backend would make for one training step, worked out on fake tensors.

        plan = fxstruct.explain(model, (), batch, budget="6GiB")
        print(plan)

    Nothing is allocated and the model is left unchanged, so it may be on the meta device. It is then
    planned for the GPU if there is one. `dynamic_shapes` is as for `torch.export`, and its `Dim`
    names become the symbols of `plan.peak_formula`.

    `total` bounds every tensor on the device, in place of `budget`. `optimizer` is an optimizer, a function
    from parameters to one, such as its class, or the size of its state. `tile` and `defer` are the backend's.

    With `offload`, which is as for `limit`, the plan is the one that `limit` would make with eager kernels.
    """
    reject_unknown(unknown, OPTIONS, "explain")
    if budget is not None and total is not None:
        raise OptionError("Give explain a budget, which is what a step adds, or a total, but not both.")
    args, kwargs = example_inputs(model, args, kwargs, "explain")
    model = torch_modules.uncompiled(model)
    tiling = Tiling(tile, defer, None if budget is None else parse_budget(budget))
    chosen_compiler = make_compiler(compiler)
    if host := parse_offload(offload):
        if not tile or defer is False:
            raise OptionError("explain(offload=) plans with tiles. Leave out tile=False and defer=False.")
        limited = _LimitedTwin(model, args, kwargs, regions, dynamic_shapes, optimizer)
        return limited.limit_plan(tiling.budget or "min", total, host)
    with progress("tracing the model"):
        twin = _Twin(model, args, kwargs, regions)
        for dynamic in dynamic_dims(twin.model, twin.args, twin.kwargs, dynamic_shapes):
            if dynamic.tensor.shape[dynamic.dim] < 2:
                raise OptionError(
                    f"{dynamic.size} is dynamic, so give it a size of at least 2 in the example."
                )
            name_size(dynamic.tensor, dynamic.dim, dynamic.size)
        resident = resident_of(model, optimizer, twin.device)
        if total is not None:
            room = resident.left_of(parse_bytes(total), sum(map(bytes_of, twin.batch)))
            tiling = dataclasses.replace(tiling, budget=room)
        try:
            plan = twin.plan(tiling, chosen_compiler, total is not None, shorten=True)
        except Irregular:
            logger.info("tracing every block, because their operators do not repeat exactly")
            plan = twin.plan(tiling, chosen_compiler, total is not None, shorten=False)
    return dataclasses.replace(plan, resident=resident, input_bytes=sum(map(_named_bytes, twin.batch)))


def _named_bytes(tensor: Tensor) -> Size:
    names = named_sizes(tensor)
    return math.prod(names.get(dim, size) for dim, size in enumerate(tensor.shape)) * tensor.element_size()


class _Twin:
    """A copy of a model and its inputs, on fake tensors."""

    def __init__(
        self, model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], regions: Selectors | None
    ) -> None:
        self._mode = torch_fakes.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=torch_fakes.ShapeEnv(), static_shapes=True
        )
        inputs, spec = flatten((args, kwargs))
        tensors = [*Reachable(model=model).tensors, *inputs]
        self.device = (
            next((tensor.device for tensor in tensors if not tensor.is_meta), None) or _default_device()
        )
        memo = {id(tensor): self._fake(tensor) for tensor in tensors}
        self.batch = [memo[id(tensor)] for tensor in inputs]
        chosen = [] if regions is None else list(select(model, regions).values())
        self.model, chosen = copy.deepcopy((model, chosen), memo)
        for module in self.model.modules():
            torch_modules.forget_compilation(module)
        if chosen:
            mark(self.model, chosen)
        self.args, self.kwargs = unflatten(self.batch, spec, bare=True)

    def _fake(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta and not torch_fakes.is_fake(tensor):
            fake: Tensor = self._mode.from_tensor(
                tensor if tensor.is_leaf else tensor.detach().requires_grad_()
            )
            return fake
        with self._mode:
            device = self.device if tensor.is_meta else tensor.device
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(fake, tensor.requires_grad)
        return fake.requires_grad_(tensor.requires_grad)

    def plan(self, tiling: Tiling, compiler: Compiler, with_lowest: bool, shorten: bool) -> Plan:
        model, args, kwargs = self.model, self.args, self.kwargs

        def step() -> object:
            return model(*args, **kwargs)

        with contextlib.ExitStack() as context:
            stacks = context.enter_context(shortening(model, step, self._running)) if shorten else []
            rehearsal = DryRun(tiling, compiler, stacks)
            with self._running():
                rehearsal.run(step)
        plan = rehearsal.plan()
        return dataclasses.replace(plan, lowest=rehearsal.lowest(plan)) if with_lowest and plan.dims else plan

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._restored(), self._mode, torch.enable_grad():
            yield

    @contextlib.contextmanager
    def _restored(self) -> Iterator[None]:
        # The twin shares closures and globals with the model, and may run again.
        state = Snapshot(model=self.model, inputs=(self.args, self.kwargs))
        try:
            yield
        except torch_fakes.data_dependent_errors() as error:
            raise TraceError(
                f"explain runs on fake tensors, and this model reads a tensor's data in Python ({error}). "
                "Run one step through fxstruct.backend() and read its plans instead."
            ) from error
        finally:
            state.restore()


class _LimitedTwin(_Twin):
    """The same, to be run as `limit` runs a model."""

    def __init__(
        self,
        model: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        regions: Selectors | None,
        dynamic_shapes: Any,
        optimizer: OptimizerLike | None,
    ) -> None:
        super().__init__(model, args, kwargs, None)
        for module in self.model.modules():
            installed.remove(module)
        self._blocks = Callee(self.model, "").blocks(block_names(model, regions or "auto"))
        self._resident = resident_of(model, optimizer, self.device)
        self._inputs, self._spec = flatten((args, kwargs))
        self._dynamic = dynamic_dims(model, args, kwargs, dynamic_shapes)
        self._sizes = {
            root.name: int(max(sympy.solve(dynamic.size - dynamic.tensor.shape[dynamic.dim], root)))
            for dynamic in self._dynamic
            for root in dynamic.size.free_symbols
        }

    def limit_plan(self, budget: Parsed, total: int | str | None, host: bool | int) -> Plan:
        host_bytes = usable_host_bytes(host) if link_to(self.device) else 0
        dry, batch = DryLimit(self._step, self._sizes, self.device, host_bytes), self._batch_bytes({})

        def search(name: str, limit: int, is_total: bool) -> int:
            if name not in self._sizes:
                naming = "Name it in dynamic_shapes= with torch.export.Dim."
                hint = near_matches(str(name), self._sizes) if self._sizes else naming
                raise OptionError(f"The peak does not depend on a dimension {name!r}. {hint}")
            room = self._resident.left_of(limit) if is_total else limit
            return dry.largest(name, lambda size: room - (self._batch_bytes({name: size}) if is_total else 0))

        plan = dry.plan(budget if total is None else self._resident.left_of(parse_bytes(total), batch))
        return dataclasses.replace(plan, resident=self._resident, input_bytes=batch, search=search)

    def _shape(self, tensor: Tensor, sizes: Mapping[str, int]) -> list[int]:
        known = {**self._sizes, **sizes}
        named = {
            dynamic.dim: int(
                dynamic.size.subs({root: known[root.name] for root in dynamic.size.free_symbols})
            )
            for dynamic in self._dynamic
            if dynamic.tensor is tensor
        }
        return [named.get(dim, size) for dim, size in enumerate(tensor.shape)]

    def _batch_bytes(self, sizes: Mapping[str, int]) -> int:
        return sum(math.prod(self._shape(tensor, sizes)) * tensor.element_size() for tensor in self._inputs)

    def _input(self, tensor: Tensor, sizes: Mapping[str, int]) -> Tensor:
        """A mask or an index keeps its values, stretched to the new sizes, since the model may read them."""
        shape = self._shape(tensor, sizes)
        has_values = not (tensor.is_floating_point() or tensor.is_meta or torch_fakes.is_fake(tensor))
        if has_values and math.prod(shape) * tensor.element_size() <= LARGEST_REAL_INDEX:
            for dim, size in enumerate(shape):
                places = torch.arange(size, device=tensor.device) * tensor.shape[dim] // max(size, 1)
                tensor = tensor.index_select(dim, places)
            return tensor
        with self._mode:
            device = self.device if tensor.is_meta else tensor.device
            return torch.empty(shape, dtype=tensor.dtype, device=device, requires_grad=tensor.requires_grad)

    def _step(self, sizes: Mapping[str, int], thresholds: Thresholds) -> tuple[OperatorTrace, Measurement]:
        args, kwargs = unflatten([self._input(t, sizes) for t in self._inputs], self._spec, bare=True)
        call = functools.partial(self.model, *args, **kwargs)
        with progress("running a step on fake tensors"), self._restored():
            return dry_step(call, self.model, self._blocks, thresholds, self.device, self._mode)


def _default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
