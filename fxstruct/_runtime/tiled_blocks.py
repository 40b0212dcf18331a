"""Running whole blocks in tiles, when a few copies of their input would fill the budget.

Dynamo gives a block's graph, and `tile_block` rewrites it. The result runs under the recording like any
other code, so a loop is one more operator that a plan may store, offload or recompute.
A block that is not one graph, or in which tiles would not pay, runs as it would have.

An *encoder* is a module around one stack of blocks. If its batch is large and its items are independent,
all of it is one loop along the batch, and not even the boundaries between its blocks are ever whole.
"""

import contextlib
import dataclasses
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxstruct._compat import torch_autograd, torch_dynamo, torch_fakes, torch_modules, torch_ops
from fxstruct._config import ENOUGH_ROWS
from fxstruct._context import context
from fxstruct._planner.checkpoints import fewest_boundaries
from fxstruct._planner.model.operator_trace import TiledBlocks
from fxstruct._planner.model.thresholds import Thresholds
from fxstruct._runtime.blocks import Forward, compiled, following_blocks, wrapping_calls
from fxstruct._runtime.call import Call
from fxstruct._sizes import evaluator, expression
from fxstruct._structure import listed_tensors, tensors_in
from fxstruct._tiling.deferred.mode import not_deferring
from fxstruct._tiling.deferred.tensor import DeferredTensor, may_defer, with_whole_tensors
from fxstruct._tiling.function import EagerLauncher
from fxstruct._tiling.products import name_frozen_products
from fxstruct._tiling.rewriting import TiledChain, loops_of
from fxstruct.passes._tile_block import tile_block

# Items of its batch for each block, from which a whole encoder is tiled along the batch. One item then
# holds no more than a tiled block does. Follows from BLOCK_COPIES, and the 8 inputs that such a block holds.
_ENCODER_ITEMS_PER_BLOCK = 4
# Times its input: the results of custom Functions that a tiled block may have, as a fused attention's are.
# A block with more runs as it is.
_FUNCTION_COPIES = 3


@dataclasses.dataclass
class TiledCall:
    """One call of a module that is to run in tiles."""

    module: nn.Module
    forward: Forward
    hidden: int  # bytes
    blocks: int = 0  # in an encoder
    launcher: EagerLauncher = EagerLauncher()  # noqa: RUF009
    obstacle: str | None = None  # why it, or a value in it, stays whole
    has_run: bool = False
    room: int = 0  # if a whole block takes no more than this, tiles are not needed
    saved_bytes: int = 0  # that it would save for backward if it ran whole


class _Found(NamedTuple):
    """What the graph of a block shows. Copies are of its input."""

    obstacle: str | None  # why a value in it stays whole
    saved_copies: float  # that it would save for backward
    widest_copies: float  # in its widest value


class _StaysWhole(Exception):
    """A graph has not run, because tiles would not pay. With no message, they are not needed."""


class BlockTiling:
    """Tiles the blocks that are too large by `thresholds`, in one call of the model."""

    def __init__(self, thresholds: Thresholds, launcher: EagerLauncher, done: TiledBlocks) -> None:
        self._hidden_bytes, self._room = thresholds.hidden, thresholds.block_room
        self._launcher, self._done = launcher, done
        self._stack, self._blocks = contextlib.ExitStack(), 0
        self._refused: dict[Hashable, str] = {}  # Dynamo remembers no failure, so like blocks share one

    @contextlib.contextmanager
    def following(self, call: Call, begin: Callable[[str], None] | None) -> Iterator[None]:
        """As `following_blocks`. That is left while an encoder is traced, so that Dynamo sees no patch."""
        blocks, backend, self._blocks = call.blocks, call.backend, len(call.blocks)
        inside = {module for block in blocks.values() for module in block.modules()}
        named = call.module.named_modules(prefix=call.path)
        modules = {name: part for name, part in named if part not in inside and part is not call.module}

        def install() -> None:
            self._stack.enter_context(following_blocks(blocks, begin, backend, self._around))
            calls = {norm: functools.partial(self._norm, norm) for norm in _norms(modules.values(), inside)}
            for name, stack in _encoders(modules, blocks).items():
                calls[modules[name]] = functools.partial(self._encoder, name, stack, install, modules[name])
            self._stack.enter_context(wrapping_calls(calls, inside_hooks=True))

        with self._stack:
            install()
            yield

    def _around(self, block: nn.Module, forward: Forward, whole: Forward, args: Any, kwargs: Any) -> Any:
        """Call a block, by `whole` unless its input is large."""
        call, done = TiledCall(block, forward, _largest_float(args, kwargs)), self._done
        if call.hidden < self._hidden_bytes:
            done.declined = max(done.declined, call.hidden)
        elif (output := self._tiled(call, args, kwargs)) is NotImplemented:
            self._note_whole(call, "a block is not tiled")
        else:
            done.inputs.append(call.hidden)
            done.saved_bytes += call.saved_bytes
            if call.obstacle:
                done.obstacles[f"a tiled block has whole values: {call.obstacle}"] = None
            return output
        return whole(*args, **kwargs)

    def _note_whole(self, call: TiledCall, remark: str) -> None:
        if call.obstacle:
            self._done.obstacles[f"{remark}: {call.obstacle}"] = None
        else:
            self._done.declined = max(self._done.declined, call.hidden)

    def _norm(self, norm: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        call = TiledCall(norm, forward, _largest_float(args, kwargs))
        is_tiled = call.hidden >= self._hidden_bytes and call.hidden > self._done.declined
        is_tiled &= not any(isinstance(arg, DeferredTensor) for arg in args)
        output = self._tiled(call, args, kwargs, may_fit=False) if is_tiled else NotImplemented
        return forward(*args, **kwargs) if output is NotImplemented else output

    def _encoder(
        self,
        name: str,
        blocks: Sequence[nn.Module],
        install: Callable[[], None],
        encoder: nn.Module,
        forward: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        items, hidden = _batch_of(blocks[0], listed_tensors(args, *kwargs.values()))
        fewest = max(ENOUGH_ROWS, _ENCODER_ITEMS_PER_BLOCK * len(blocks))
        if hidden >= self._hidden_bytes and items >= fewest:
            call = TiledCall(encoder, forward, hidden, len(blocks))
            self._stack.close()
            output = self._tiled(call, args, kwargs)
            install()
            if output is not NotImplemented:
                self._done.inputs += [hidden] * len(blocks)
                self._done.saved_bytes += call.saved_bytes
                return output
            self._note_whole(call, f"{name} is not tiled along its batch")
        return forward(*args, **kwargs)

    @torch_dynamo.releasing_what_was_compiled()
    def _tiled(self, call: TiledCall, args: Any, kwargs: Any, may_fit: bool = True) -> Any:
        """Run the module in tiles. NotImplemented says that it cannot be, and that nothing has run."""
        if not may_defer():
            call.obstacle = "it runs under a stock checkpoint, or under a transform such as vmap"
            return NotImplemented
        if torch_modules.has_hooks_that_dynamo_misses(call.module):
            call.obstacle = "it has backward hooks, or there are hooks on all modules"
            return NotImplemented
        kind = type(call.module), call.module.training, *(tensor.dim() for tensor in listed_tensors(args))
        if kind not in self._refused:
            # A block's tile takes no more than its input. An encoder's is all that its step holds.
            tile_bytes = (max if call.blocks else min)(self._launcher.tile_bytes or call.hidden, call.hidden)
            call.launcher = dataclasses.replace(self._launcher, tile_bytes=tile_bytes)
            call.room = self._room - fewest_boundaries(self._blocks) * call.hidden if may_fit else 0
            args, kwargs = with_whole_tensors(args, kwargs)
            run = compiled(call.forward, type(call.module), _backend, fullgraph=True)
            try:
                eager = torch_dynamo.keeping_eager_semantics()
                with context.setting(tiled_call=call), not_deferring(), eager:
                    return run(*args, **kwargs)
            except _StaysWhole as error:
                call.obstacle = str(error) or None
                return NotImplemented
            except (torch_dynamo.DynamoError, torch_dynamo.RecompileLimitError) as error:
                if call.has_run:
                    raise
                self._refused[kind] = "it is not one graph ({})".format(str(error).partition("\n")[0])
        call.obstacle = self._refused[kind]
        return NotImplemented


def _backend(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """The graph in tiles. If that would not pay, what this returns raises `_StaysWhole` at once."""
    try:
        found, refusal = _tile(graph, inputs, _tiled_call()), None
    except Exception as error:  # the module can always run as it is
        refusal = str(error) if isinstance(error, _StaysWhole) else f"it does not run on fakes ({error!r})"
    chains = [module for module in graph.modules() if isinstance(module, TiledChain)]

    def run(*args: Any) -> Any:
        if refusal:
            raise _StaysWhole(refusal)
        call = _tiled_call()
        call.saved_bytes = int(found.saved_copies * call.hidden)
        if call.saved_bytes / max(1, call.blocks) + 2 * found.widest_copies * call.hidden <= call.room:
            raise _StaysWhole
        call.obstacle, call.has_run = found.obstacle, True
        for chain in chains:
            chain.launcher = call.launcher
        return torch_dynamo.run_uncompiled(graph, *args)

    return torch_dynamo.with_random_values_as_traced(graph, inputs, run)  # type: ignore[no-any-return]


def _tiled_call() -> TiledCall:
    assert context.tiled_call is not None
    return context.tiled_call


def _tile(graph: fx.GraphModule, inputs: Sequence[Tensor], call: TiledCall) -> _Found:
    """Tile `graph` in place."""
    name_frozen_products(graph)
    nodes = (node for m in graph.modules() if isinstance(m, fx.GraphModule) for node in m.graph.nodes)
    nested = [node for node in nodes if isinstance(node.target, torch_ops.HigherOrderOperator)]
    for node in nested:
        if node.target is not torch_autograd.traced_function or node.graph is not graph.graph:
            raise _StaysWhole(f"{node.target} needs a compiler, or must run as it was written")
    results = tensors_in([node.meta["example_value"] for node in nested])
    if sum(torch_fakes.hint(t.numel()) * t.element_size() for t in results) > _FUNCTION_COPIES * call.hidden:
        raise _StaysWhole("its custom Functions cannot run in tiles")
    tracing = torch_dynamo.TracingContext.get()
    fakes = torch_fakes.as_fakes(tracing, inputs)
    found = tile_block(graph, fakes, tracing.fake_mode, call.launcher, by_batch=bool(call.blocks))
    obstacle = found.obstacle and found.obstacle.cause
    if found.hides_a_gradient:
        raise _StaysWhole("it keeps a value whose gradient its tiles would go around")
    if not found.chains or (call.blocks and found.whole_bytes >= call.blocks * call.hidden):
        raise _StaysWhole(obstacle or "it returns what tiles would save")
    for node in graph.graph.find_nodes(op="call_function", target=torch_autograd.traced_function):
        node.target = torch_autograd.apply_traced
    graph.recompile()
    sizes = (size for fake in fakes for size in getattr(fake, "shape", [fake]))
    evaluate = evaluator({expression(s): torch_fakes.hint(s) for s in sizes if isinstance(s, torch.SymInt)})
    loops = [loop for piece in found.chains[0].pieces for loop in loops_of(piece.tiled.program)]
    saved = found.whole_bytes + sum(evaluate(loop.saved_bytes) for loop in loops)
    widest = max((evaluate(loop.widest_bytes) for loop in loops), default=0)
    return _Found(obstacle, saved / call.hidden, widest / call.hidden)


def _largest_float(args: Sequence[object], kwargs: Mapping[str, object]) -> int:
    tensors = listed_tensors(args, *kwargs.values())
    data = (t for t in tensors if _is_dense(t) and t.is_floating_point() and not isinstance(t, nn.Parameter))
    return max((tensor.nbytes for tensor in data), default=0)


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
