"""The Inductor compiler, with the patches that keep it to a plan.

Left alone, Inductor fuses a recomputed copy with a distant neighbour, reorders kernels, and on CPU
joins adjacent kernels into one call that holds all their buffers at once. Each of these undoes a plan.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxstruct._compat import torch_aot, torch_caches, torch_donation, torch_dynamo, torch_inductor
from fxstruct._compat.torch_inductor import optional
from fxstruct._compile.inductor import pins
from fxstruct._compile.inductor.allocations import LoweredGraph, read_timeline
from fxstruct._compile.inductor.layouts import lay_out_convolution_operands
from fxstruct._compile.inductor.reuse import reuse_below_the_peak
from fxstruct._config import MAX_SCHEDULED_NODES
from fxstruct._ir.timeline import Timeline

_PASSES = {
    "post_grad_custom_pre_pass": [pins.pin_products],
    "post_grad_custom_post_pass": [lay_out_convolution_operands, pins.pin_planned_buffers],
}


class InductorCompiler:
    fuses = True

    def __init__(self, mode: str | None = None) -> None:
        self.name = f"inductor {mode}"
        self.settings = torch_inductor.inductor_mode_options(mode) if mode else {}
        self.uses_cuda_graphs = bool(
            self.settings.get("triton.cudagraphs", torch_inductor.inductor_config.triton.cudagraphs)
        )
        self.replays_random = not self.uses_cuda_graphs  # a captured graph cannot set the generator's state

    def compile(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        partition: Callable[..., Any],
        run: bool,
        key: Callable[[], str] | None = None,
    ) -> tuple[Callable[..., Any], Timeline | None]:
        """Return the compiled graph, and the allocations that Inductor scheduled.

        Without `run`, no kernel is built. `key` names the plan in torch's caches, which are bypassed
        without one. There are no allocations to return after a hit.
        """
        lowered: list[LoweredGraph | None] = []  # None for one that the cache served
        settings = self.settings | {
            "custom_partitioner_fn": torch_caches.keyed(partition, key or str),
            # Otherwise 16-bit values are rounded only where they are stored, which depends on the plan.
            "emulate_precision_casts": True,
            "fx_graph_remote_cache": False,  # plans are kept only on this machine
            **({} if key else {"fx_graph_cache": False}),
        }
        inner = functools.partial(_compile_graph, lowered, run, key or str)
        compiled = torch_inductor.compile_fx(graph, inputs, inner_compile=inner, config_patches=settings)
        compiled = torch_dynamo.with_random_values_as_traced(graph, inputs, compiled)
        read = [*filter(None, lowered)]
        if 0 < len(read) < len(lowered):
            raise PartlyCached
        return compiled, read_timeline(*read) if len(read) == 2 else None


class PartlyCached(Exception):
    """The cache held only one graph, so the other was scheduled without knowing its allocations."""


class _Scheduled(BaseException):
    """Leaves Inductor once its allocations are known. Inductor would wrap an `Exception`."""


def _compile_graph(
    lowered: list[LoweredGraph | None],
    run: bool,
    key: Callable[[], str],
    module: fx.GraphModule,
    inputs: Sequence[Any],
    **kwargs: Any,
) -> Any:
    """Compile the forward or the backward graph, and append what Inductor scheduled for it to `lowered`."""
    if kwargs.get("is_inference"):
        return torch_inductor.compile_fx_inner(module, inputs, **kwargs) if run else _placeholder()
    graph = LoweredGraph(module, kwargs.get("is_backward", False))
    if not run and (not lowered if graph.backward else len(module.graph.nodes) > MAX_SCHEDULED_NODES):
        return _placeholder()
    stages: dict[str, int] = {}  # for each operation, the number of library calls up to it
    hits = torch_caches.graph_hits()

    def before_fusion(nodes: list[Any]) -> list[Any]:
        stage = 0
        with optional("limit fusion"):
            for node in nodes:
                stage += node.is_extern() or node.is_template()
                stages.update(dict.fromkeys(node.get_operation_names(), stage))
        for node in nodes:  # results depend on this one
            torch_inductor.keep_waiting_for_writes(node)
        return nodes

    def after_fusion(nodes: list[Any]) -> list[Any]:
        lowering = torch_inductor.inductor_state.graph
        if graph.lowering is None:  # later ones are the bodies of control flow
            graph.lowering = lowering
            reuse_below_the_peak(lowering, [*filter(None, lowered[:1]), graph])
            with optional("plan without building kernels"):
                if not run:
                    wrapper = lowering.wrapper_code
                    wrapper.generate = functools.partial(_stop_after, wrapper.generate)
        with optional("call CPU kernels one at a time"):
            if any(node.get_device() == torch.device("cpu") for node in nodes):
                lowering.scheduler.get_backend(torch.device("cpu")).ready_to_flush = lambda: True
        return nodes

    config, is_hooked = torch_inductor.inductor_config, False
    with contextlib.ExitStack() as patches:
        with optional("read the schedule"):
            hooks = (torch_caches.keyed(hook, key) for hook in (before_fusion, after_fusion))
            patches.enter_context(config.patch(torch_inductor.scheduler_hooks(*hooks)))
            is_hooked = True
        with optional("keep the planned order"):
            patches.enter_context(config.patch(reorder_for_peak_memory=False))
        with optional("limit fusion"):
            patches.enter_context(torch_inductor.inductor_state.set_choices_handler(_choices_class()(stages)))
        for name, passes in _PASSES.items():
            with optional("add its graph passes"):
                patches.enter_context(config.patch({name: _chained(key, getattr(config, name), *passes)}))
        if graph.backward:
            patches.enter_context(torch_donation.donating(module))
        try:
            builds = run or is_hooked
            compiled = torch_inductor.compile_fx_inner(module, inputs, **kwargs) if builds else _placeholder()
        except _Scheduled:
            compiled = _placeholder()
            torch_inductor.report_output_strides(graph.lowering)
    if is_hooked:  # otherwise the model's timeline stands
        with optional("read the schedule"):
            graph.read()
            was_cached = graph.lowering is None and torch_caches.graph_hits() > hits
            lowered.append(None if was_cached else graph)
    graph.lowering = None
    return compiled


def _chained(key: Callable[[], str], users_passes: object, *passes: Callable[[fx.Graph], None]) -> object:
    """One custom pass that runs the user's own and then ours. It has a cache key if all of theirs do."""
    users: list[Any] = [
        *filter(None, users_passes if isinstance(users_passes, (list, tuple)) else [users_passes])
    ]

    def run(graph: fx.Graph) -> None:
        for graph_pass in (*users, *passes):
            graph_pass(graph)

    def uuid() -> str | None:
        theirs = [graph_pass.uuid() if hasattr(graph_pass, "uuid") else None for graph_pass in users]
        return repr((key(), theirs)) if all(theirs) else None

    return torch_caches.keyed(run, uuid)


def _stop_after(generate: Callable[..., Any], *args: Any) -> None:
    generate(*args)
    raise _Scheduled


def _placeholder() -> Any:
    return torch_aot.boxed(lambda arguments: None)


@functools.cache
def _choices_class() -> Any:
    class StayInStage(torch_inductor.InductorChoices):  # type: ignore[misc]
        """Fuses only kernels that have no library call between them, so that none moves far."""

        def __init__(self, stages: dict[str, int]) -> None:
            super().__init__()
            self.stages = stages

        def can_fuse(self, scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
            together = self.stages.get(first.get_first_name()) == self.stages.get(second.get_first_name())
            return together and bool(super().can_fuse(scheduler, first, second, *args, **kwargs))

    return StayInStage
