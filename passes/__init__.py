"""FX passes for checkpointing a `torch.fx.GraphModule`. Each changes the module in place and returns it.

graph = torch.fx.symbolic_trace(model)
mark_regions(graph, ["layers.*"])
outline_regions(graph)
restore_outputs(graph, like=model(x))
"""

from fxstruct.passes._mark import mark_regions
from fxstruct.passes._markers import outline_regions
from fxstruct.passes._restore import restore_outputs
from fxstruct.passes._tile import tile

__all__ = ["mark_regions", "outline_regions", "restore_outputs", "tile"]
