"""Running planned graphs operator by operator, with no toolchain."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from fxstruct._compat import torch_aot
from fxstruct._ir.timeline import Timeline


class EagerCompiler:
    name = "eager"
    fuses = False
    replays_random = True
    uses_cuda_graphs = False

    def compile(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        partition: Callable[..., Any],
        run: bool,
        key: Callable[[], str] | None = None,
    ) -> tuple[Callable[..., Any], Timeline | None]:
        """Compile `graph`. There is no timeline, because the graphs run exactly as modelled."""
        compile_graph = torch_aot.aot_autograd(
            fw_compiler=_runner,
            bw_compiler=_runner,
            partition_fn=partition,
            keep_inference_input_mutations=True,
        )
        return compile_graph(graph, inputs), None


def _runner(graph: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Takes its arguments out of a list, so that each saved tensor is freed after its last use."""
    graph = fx.GraphModule(graph, torch_aot.boxed_copy(graph.graph))

    def run(arguments: list[Any]) -> Any:
        return graph.forward(arguments)

    return torch_aot.boxed(run)
