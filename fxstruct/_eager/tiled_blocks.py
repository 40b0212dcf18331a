"""Running whole blocks in tiles, when a few copies of their input would fill the budget.

Dynamo gives a block's graph, and `tile_block` rewrites it. The result runs under the recording like any
other code, so a loop is one more operator that a plan may store, offload or recompute.

An *encoder* is a module around one stack of blocks. If its batch is large and its items are independent,
all of it is one loop along the batch, and not even the boundaries between its blocks are ever whole.
"""

import contextlib
import dataclasses
import functools
import statistics
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_dynamo, torch_fakes, torch_pytree
from fxstruct._config import ENCODER_ITEMS_PER_BLOCK, ENOUGH_ROWS
from fxstruct._deferred.mode import not_deferring
from fxstruct._deferred.tensor import DeferredTensor
from fxstruct._eager.blocks import Callee
from fxstruct._eager.compiled_blocks import Around, compiled, replaced
from fxstruct._eager.operator_trace import TiledBlocks
from fxstruct._structure import tensors_in
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.module import TiledChain
from fxstruct._tiling.stretches import Stretches
from fxstruct.passes._tile_block import tile_block

Forward = Callable[..., Any]

_thread = threading.local()  # `call` is the `_TiledCall` that is running
_refused: weakref.WeakKeyDictionary[nn.Module, dict[bool, str]] = weakref.WeakKeyDictionary()  # by its mode


@dataclasses.dataclass
class _TiledCall:
    launcher: EagerLauncher
    most_whole: int | None  # for an encoder: the bytes that may stay whole, if tiling it is to pay
    obstacle: str | None = None


class _StaysWhole(Exception):
    """An encoder's graph has not run, because it is not one loop."""


class BlockTiling:
    """Tiles the blocks whose input has at least `hidden_bytes`, in one call of the model."""

    def __init__(self, hidden_bytes: int, launcher: EagerLauncher, growth: int, done: TiledBlocks) -> None:
        self._hidden_bytes, self._launcher, self._growth, self._done = hidden_bytes, launcher, growth, done
        self._thread, self._stack = threading.get_ident(), contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(
        self,
        callee: Callee,
        blocks: Mapping[str, nn.Module],
        following: Callable[[Around], contextlib.AbstractContextManager[Any]],
    ) -> Iterator[None]:
        """`following` puts hooks on the blocks, and passes their forwards through its argument.

        It is left while an encoder is traced, as Dynamo must see the blocks as they are.
        """
        inside = {module for block in blocks.values() for module in block.modules()}
        modules = {
            n: m
            for n, m in callee.module.named_modules(prefix=callee.path)
            if m not in inside and m is not callee.module
        }

        def install() -> None:
            self._stack.enter_context(following(self._around))
            calls = dict[nn.Module, Forward].fromkeys(_norms(modules.values(), inside), self._norm)
            for name, stack in _encoders(modules, blocks).items():
                calls[modules[name]] = functools.partial(self._encoder, name, modules[name], stack, install)
            for module, call in calls.items():
                self._stack.enter_context(
                    replaced(vars(module), "forward", functools.partial(call, module.forward))
                )

        with self._stack:
            install()
            yield

    def _around(self, block: nn.Module, whole: Forward) -> Forward:
        """A block's forward: `whole`, unless its input is large. No tile takes more than that input."""
        forward = block.forward

        def call(*args: Any, **kwargs: Any) -> Any:
            if (hidden := _largest_float(args, kwargs)) < self._hidden_bytes:
                self._done.declined = max(self._done.declined, hidden)
                return whole(*args, **kwargs)
            self._done.inputs.append(hidden)
            return self._run(compiled(forward, type(block), _backend), self._call(min, hidden), args, kwargs)

        return call

    def _norm(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        hidden = _largest_float(args, kwargs)
        if hidden < self._hidden_bytes or any(isinstance(arg, DeferredTensor) for arg in args):
            return forward(*args, **kwargs)
        return self._run(compiled(forward, nn.Module, _backend), self._call(min, hidden), args, kwargs)

    def _encoder(
        self,
        name: str,
        encoder: nn.Module,
        blocks: Sequence[nn.Module],
        install: Callable[[], None],
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        items, hidden = _batch_of(blocks[0], tensors_in([args, *kwargs.values()], only_sequences=True))
        fewest = max(ENOUGH_ROWS, ENCODER_ITEMS_PER_BLOCK * len(blocks))
        if hidden < self._hidden_bytes or items < fewest or threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        refused = _refused.setdefault(encoder, {})
        if encoder.training not in refused:
            self._stack.close()
            try:
                function = compiled(forward, type(encoder), _backend, fullgraph=True)
                output = self._run(function, self._call(max, hidden, len(blocks) * hidden), args, kwargs)
                self._done.inputs += [hidden] * len(blocks)
                return output
            except (_StaysWhole, torch_dynamo.DynamoError, torch_dynamo.RecompileLimitError) as error:
                # Nothing has run yet, so the encoder can still run block by block.
                refused[encoder.training] = str(error).partition("\n")[0]
            finally:
                install()
        self._done.obstacles[f"{name} is not tiled along its batch: {refused[encoder.training]}"] = None
        return forward(*args, **kwargs)

    def _call(
        self, choose: Callable[[int, int], int], hidden: int, most_whole: int | None = None
    ) -> _TiledCall:
        tile_bytes = choose(self._launcher.tile_bytes or hidden, hidden) * self._growth
        return _TiledCall(dataclasses.replace(self._launcher, tile_bytes=tile_bytes), most_whole)

    def _run(self, function: Forward, call: _TiledCall, args: Any, kwargs: Any) -> Any:
        args, kwargs = torch_pytree.tree_map_only(DeferredTensor, DeferredTensor.whole, (args, kwargs))
        _thread.call = call
        with not_deferring(), torch_dynamo.many_recompiles():
            output = function(*args, **kwargs)
        if call.obstacle:
            self._done.obstacles[f"a tiled block has whole values: {call.obstacle}"] = None
        return output


def _backend(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    context, call = torch_dynamo.TracingContext.get(), _thread.call
    by_batch, found = call.most_whole is not None, Stretches([], 0, None)
    try:
        fakes = torch_fakes.as_fakes(context, inputs)
        graph, found = tile_block(graph, fakes, context.fake_mode, call.launcher, by_batch)
        obstacle = found.obstacle and found.obstacle.cause
    except Exception as error:  # the graph can always run as it is
        obstacle = f"it does not run on fake tensors ({error!r})"
    is_refused = by_batch and (not found.chains or found.whole_bytes >= call.most_whole)
    chains = [module for module in graph.modules() if isinstance(module, TiledChain)]

    def run(*args: Any) -> Any:
        if is_refused:
            raise _StaysWhole(obstacle or "it returns the results of its blocks")
        _thread.call.obstacle = None if by_batch else obstacle or _thread.call.obstacle
        for chain in chains:
            chain.launcher = _thread.call.launcher
        return graph.forward(*args)

    return run


def _largest_float(args: Sequence[object], kwargs: Mapping[str, object]) -> int:
    tensors = tensors_in([args, *kwargs.values()], only_sequences=True)
    return max((t.nbytes for t in tensors if _is_dense(t) and t.is_floating_point()), default=0)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _batch_of(block: nn.Module, tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The items of an encoder's input, and a guess at its hidden state's bytes. An integer is a token."""
    source = max((t for t in tensors if _is_dense(t) and t.dim() > 1), key=Tensor.numel, default=None)
    if source is None or source.is_floating_point():
        return (0, 0) if source is None else (len(source), source.nbytes)
    row = statistics.mode([weight.nbytes for weight in block.parameters() if weight.dim() == 1] or [0])
    return len(source), source.numel() * row


def _encoders(modules: Collection[str], blocks: Mapping[str, nn.Module]) -> dict[str, list[nn.Module]]:
    """The blocks in each module that holds just one stack of them."""
    stacks: dict[str, list[nn.Module]] = defaultdict(list)
    for name, block in blocks.items():
        stacks[name.rpartition(".")[0]].append(block)
    held = {name: [s for s in stacks if f"{s}.".startswith(f"{name}.")] for name in modules}
    return {name: stacks[paths[0]] for name, paths in held.items() if len(paths) == 1}


def _norms(modules: Collection[nn.Module], in_blocks: Collection[nn.Module]) -> list[nn.Module]:
    """Modules like a final norm: written in Python, with no matrix, and of a class that blocks use too."""
    classes = {type(module) for module in in_blocks if not type(module).__module__.startswith("torch.")}
    return [
        module
        for module in modules
        if type(module) in classes and not any(module.children())
        if all(weight.dim() < 2 for weight in module.parameters())
    ]
