"""Compiling planned graphs with Inductor, so that the plan survives it.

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
from fxstruct._compile.inductor import pins
from fxstruct._compile.inductor.allocations import Half, read_timeline
from fxstruct._compile.inductor.layouts import lay_out_convolution_operands
from fxstruct._compile.inductor.reuse import reuse_below_the_peak
from fxstruct._ir.timeline import Timeline

# Above this many forward nodes, a rehearsal trusts the model: temporaries then matter little.
MAX_REHEARSED_NODES = 2500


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
        """Also returns the allocations that Inductor really scheduled. Without `run`, builds no kernel.

        `key` names the plan in torch's caches, which are bypassed without one. A hit hides the schedule.
        """
        halves: list[Half | None] = []  # None for one that the cache served
        settings = self.settings | {
            "custom_partitioner_fn": torch_caches.keyed(partition, key or str),
            # Otherwise 16-bit values are rounded only where they are stored, which depends on the plan.
            "emulate_precision_casts": True,
            "fx_graph_remote_cache": False,  # plans are kept only on this machine
            **({} if key else {"fx_graph_cache": False}),
        }
        inner = functools.partial(_compile_half, halves, run, key or str)
        compiled = torch_inductor.compile_fx(graph, inputs, inner_compile=inner, config_patches=settings)
        compiled = torch_dynamo.with_random_values_as_traced(graph, inputs, compiled)
        read = [half for half in halves if half is not None]
        if 0 < len(read) < len(halves):
            raise PartlyCached
        return compiled, read_timeline(*read) if len(read) == 2 else None


class PartlyCached(Exception):
    """The cache held one half. The other was scheduled without knowing its allocations, and is unfit."""


class _Scheduled(BaseException):
    """Leaves Inductor once its allocations are known. Inductor would wrap an `Exception`."""


def _compile_half(
    halves: list[Half | None],
    run: bool,
    key: Callable[[], str],
    graph: fx.GraphModule,
    inputs: Sequence[Any],
    **kwargs: Any,
) -> Any:
    if kwargs.get("is_inference"):
        return torch_inductor.compile_fx_inner(graph, inputs, **kwargs) if run else _placeholder()
    half = Half(graph, kwargs.get("is_backward", False))
    if not run and (not halves if half.backward else len(graph.graph.nodes) > MAX_REHEARSED_NODES):
        return _placeholder()
    stages: dict[str, int] = {}
    hits = torch_caches.graph_hits()

    def before_fusion(nodes: list[Any]) -> list[Any]:
        stage = 0
        for node in nodes:
            library = node.is_extern() or node.is_template()
            stage += library
            stages.update(dict.fromkeys(node.get_operation_names(), stage))
            torch_inductor.keep_waiting_for_writes(node)
        return nodes

    def after_fusion(nodes: list[Any]) -> list[Any]:
        lowering = torch_inductor.inductor_state.graph
        if half.lowering is None:  # later ones are the bodies of control flow
            half.lowering = lowering
            reuse_below_the_peak(lowering, [*filter(None, halves[:1]), half])
            if not run:
                wrapper = lowering.wrapper_code
                wrapper.generate = functools.partial(_stop_after, wrapper.generate)
        if any(node.get_device() == torch.device("cpu") for node in nodes):
            _call_kernels_singly(lowering.scheduler.get_backend(torch.device("cpu")))
        return nodes

    config = torch_inductor.inductor_config
    settings = {
        **torch_inductor.scheduler_hooks(
            *(torch_caches.keyed(hook, key) for hook in (before_fusion, after_fusion))
        ),
        "post_grad_custom_pre_pass": _chained(key, config.post_grad_custom_pre_pass, pins.pin_products),
        "post_grad_custom_post_pass": _chained(
            key, config.post_grad_custom_post_pass, lay_out_convolution_operands, pins.pin_planned_buffers
        ),
        "reorder_for_peak_memory": False,
    }
    with (
        config.patch(settings),
        torch_inductor.inductor_state.set_choices_handler(_choices_class()(stages)),
        torch_donation.donating(graph) if half.backward else contextlib.nullcontext(),
    ):
        try:
            compiled = torch_inductor.compile_fx_inner(graph, inputs, **kwargs)
        except _Scheduled:
            compiled = _placeholder()
            torch_inductor.report_output_strides(half.lowering)
    was_cached = half.lowering is None and torch_caches.graph_hits() > hits
    half.read()
    half.lowering = None
    halves.append(None if was_cached else half)
    return compiled


def _chained(key: Callable[[], str], users_passes: object, *passes: Callable[[fx.Graph], None]) -> object:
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


def _call_kernels_singly(backend: Any) -> None:
    backend.ready_to_flush = lambda: True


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
