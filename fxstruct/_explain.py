"""Planning a step on fake tensors, before any memory is allocated."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._budget import Budget, parse_budget, parse_bytes
from fxstruct._compat import torch_fakes, torch_modules
from fxstruct._compile.candidates import Tiling
from fxstruct._compile.dry_run import DryRun, name_size, named_sizes
from fxstruct._compile.lowering import Compiler, make_compiler
from fxstruct._compile.stacks import shortening
from fxstruct._errors import OptionError, TraceError, logger, reject_unknown
from fxstruct._ir.depth import Irregular
from fxstruct._ir.optimizers import OptimizerLike
from fxstruct._ir.resident import resident_of
from fxstruct._marking import mark
from fxstruct._regions.selectors import Selectors, select
from fxstruct._report.plan import Plan
from fxstruct._report.progress import progress
from fxstruct._sizes import Size, bytes_of
from fxstruct._structure import flatten, unflatten
from fxstruct._structure.reachable import Reachable
from fxstruct._structure.state import Snapshot
from fxstruct._trace.examples import dynamic_dims, example_inputs

OPTIONS = ("regions", "budget", "dynamic_shapes", "compiler", "total", "optimizer", "tile", "defer")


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
    """
    reject_unknown(unknown, OPTIONS, "explain")
    if budget is not None and total is not None:
        raise OptionError("Give explain a budget, which is what a step adds, or a total, but not both.")
    args, kwargs = example_inputs(model, args, kwargs, "explain")
    model = torch_modules.uncompiled(model)
    tiling = Tiling(tile, defer, None if budget is None else parse_budget(budget))
    chosen_compiler = make_compiler(compiler)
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
        # The twin shares closures and globals with the model, and may run again.
        state = Snapshot(model=self.model, inputs=(self.args, self.kwargs))
        try:
            with self._mode, torch.enable_grad():
                yield
        except torch_fakes.data_dependent_errors() as error:
            raise TraceError(
                f"explain runs on fake tensors, and this model reads a tensor's data in Python ({error}). "
                "Run one step through fxstruct.backend() and read its plans instead."
            ) from error
        finally:
            state.restore()


def _default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
