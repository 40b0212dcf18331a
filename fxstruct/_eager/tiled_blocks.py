"""Running whole blocks in tiles, when a few copies of their input would fill the budget.

Dynamo gives a block's graph, and `tile_block` rewrites it. The result runs under the recording like any
other code, so a loop is one more operator that a plan may store, offload or recompute.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_dynamo, torch_fakes, torch_pytree
from fxstruct._deferred.mode import not_deferring
from fxstruct._deferred.tensor import DeferredTensor
from fxstruct._errors import logger
from fxstruct._structure import tensors_in
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.module import TiledChain
from fxstruct.passes._tile_block import tile_block

_thread = threading.local()  # the launcher for the block that is running


@dataclasses.dataclass
class BlockTiling:
    """Tiles the blocks whose input has at least `hidden_bytes`. No tile takes more than that input."""

    hidden_bytes: int
    launcher: EagerLauncher
    growth: int  # times that tile
    inputs: list[int] = dataclasses.field(default_factory=list)  # the bytes of each tiled block's input

    @contextlib.contextmanager
    def installed(self, model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in (*blocks, *_norms_outside(model, blocks)):
                forward = functools.partial(self._call, module.forward, module in blocks)
                stack.enter_context(_replaced_forward(module, forward))
            yield

    def _call(self, forward: Callable[..., Any], is_block: bool, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([args, *kwargs.values()], only_sequences=True)
        hidden = max(
            (t.nbytes for t in tensors if t.layout is torch.strided and t.is_floating_point()), default=0
        )
        is_deferred = any(isinstance(tensor, DeferredTensor) for tensor in tensors)
        if hidden < self.hidden_bytes or (is_deferred and not is_block):
            return forward(*args, **kwargs)
        if is_deferred:
            args, kwargs = torch_pytree.tree_map_only(DeferredTensor, DeferredTensor.whole, (args, kwargs))
        self.inputs += [hidden] if is_block else []
        tile_bytes = min(self.launcher.tile_bytes or hidden, hidden) * self.growth
        _thread.launcher = dataclasses.replace(self.launcher, tile_bytes=tile_bytes)
        with not_deferring():
            return torch.compile(forward, backend=_backend)(*args, **kwargs)


def _backend(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    context = torch_dynamo.TracingContext.get()
    fakes = torch_fakes.as_fakes(context, inputs)
    tiled, obstacles = tile_block(graph, fakes, context.fake_mode, _thread.launcher)
    for obstacle in obstacles:
        logger.info("in a tiled block, %s stays whole: %s", obstacle.term, obstacle.cause)
    chains = [module for module in tiled.modules() if isinstance(module, TiledChain)]

    def run(*args: Any) -> Any:
        for chain in chains:
            chain.launcher = _thread.launcher
        return tiled.forward(*args)

    return run


def _norms_outside(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Modules like a final norm: written in Python, with no matrix, and of a class that blocks use too."""
    inside = {module for block in blocks for module in block.modules()}
    classes = {type(module) for module in inside if not type(module).__module__.startswith("torch.")}
    return [
        module
        for module in model.modules()
        if module not in inside and type(module) in classes
        if not any(module.children()) and all(weight.dim() < 2 for weight in module.parameters())
    ]


@contextlib.contextmanager
def _replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module)
    before, own["forward"] = own.get("forward"), forward
    try:
        yield
    finally:
        del own["forward"]
        own.update({} if before is None else {"forward": before})
