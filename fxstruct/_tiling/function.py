"""A loop as one node of autograd's graph, and a program of loops as a function."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fxstruct._compat import sharding, torch_autograd, torch_fakes, torch_modes, torch_tensors
from fxstruct._compat.torch_tensors import is_parameter, owner_of
from fxstruct._context import context
from fxstruct._errors import Error, ReplayError
from fxstruct._tape.geometry import geometry_of
from fxstruct._tape.held import Held
from fxstruct._tape.memory import COPIED_VECTOR_BYTES, is_small
from fxstruct._tiling.loop import AmpleTile, Loop, TensorSpec
from fxstruct._tiling.program import Instruction, Program
from fxstruct._tiling.splits import Sizes
from fxstruct._tiling.sweep import run_whole, sweep_forward, sweep_gradients
from fxstruct._tiling.terms import Arguments

# Copies of its widest value that one tile's forward and backward hold at once.
_LIVE_TILES = 4


@dataclasses.dataclass(frozen=True)
class EagerLauncher:
    """Runs `tiles` tiles, or more if each would take over `tile_bytes` or be larger than `ample`."""

    tiles: int = 1
    tile_bytes: int | None = None
    ample: AmpleTile | None = None
    live_tiles: ClassVar[int] = _LIVE_TILES

    def fewest(self, loop: Loop, sizes: Sizes) -> int:
        rows, widest = (int(torch_fakes.evaluate(size, sizes)) for size in (loop.length, loop.widest_bytes))
        return max(self.tiles, self.ample.tiles_in(rows, widest) if self.ample else 0)

    def count(self, loop: Loop, sizes: Sizes) -> int:
        if not self.tile_bytes:
            return self.tiles
        widest, saved = (int(torch_fakes.evaluate(s, sizes)) for s in (loop.widest_bytes, loop.saved_bytes))
        held = saved if saved > _LIVE_TILES * widest else self.live_tiles * widest  # a long body holds more
        return max(self.fewest(loop, sizes), -(-held // self.tile_bytes))

    def forward(self, loop: Loop, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        return sweep_forward(loop, self.count(loop, sizes), inputs, sizes)

    def gradients(
        self, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
    ) -> list[Tensor]:
        return sweep_gradients(loop, self.count(loop, sizes), inputs, cotangents, sizes)


def run_program(
    program: Program, inputs: Sequence[Tensor], sizes: Sizes, launcher: EagerLauncher
) -> list[Tensor]:
    def call(step: Instruction, arguments: Arguments) -> Any:
        if not isinstance(loop := step.op, Loop):
            return step.op(**arguments)
        tensors = arguments["inputs"]
        if any(t.requires_grad and not s.requires_grad for t, s in zip(tensors, loop.inputs, strict=True)):
            raise Error(
                "A tensor needs a gradient that did not when its graph was tiled. Set requires_grad before "
                "tiling, or tile the graph again."
            )
        early = loop.has_early_gradients and torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        return _TiledLoop.apply(loop, launcher, sizes, early, *tensors)  # type: ignore[no-untyped-call]

    with torch_modes.no_autocast():  # the program holds its casts
        return program.run(inputs, sizes, call)


class _TiledLoop(torch.autograd.Function):
    _fxstruct_opaque = True  # a recording does not follow its tiles

    @staticmethod
    def _fxstruct_rerun(
        loop: Loop, launcher: EagerLauncher, sizes: Sizes, early: bool, *inputs: Tensor
    ) -> Callable[..., list[Tensor]] | None:
        """What gives the outputs again from the tensors. An integer is a decision, and is stored."""
        if early or not all(spec.dtype.is_floating_point for spec in loop.outputs):
            return None
        return lambda *tensors: _outputs(loop, launcher.forward(loop, tensors, sizes))

    @staticmethod
    def forward(
        ctx: Any, loop: Loop, launcher: EagerLauncher, sizes: Sizes, early: bool, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = loop, launcher, sizes
        if early:
            (loss,) = (spec for spec in loop.outputs if spec.requires_grad)
            one = torch.ones((), dtype=loss.dtype, device=loss.device)
            results = launcher.gradients(loop, inputs, [one], sizes)
        else:
            results = launcher.forward(loop, inputs, sizes)
        outputs = _outputs(loop, results)
        trained = (spec for spec in loop.inputs if spec.requires_grad)
        found = [_cast(total, spec) for total, spec in zip(results[len(outputs) :], trained, strict=False)]
        # Backward reads all inputs again, and the plain model may have let the caller change some.
        state = {i: tensor for i, tensor in enumerate(inputs) if not early and _is_state(tensor)}
        ctx.held = {i: (tensor, _held(tensor, i in loop.unsaved)) for i, tensor in state.items()}
        ctx.save_for_backward(*(None if i in ctx.held else t for i, t in enumerate(inputs)), *found)
        ctx.set_materialize_grads(False)
        pairs = zip(outputs, loop.outputs, strict=True)
        ctx.mark_non_differentiable(*(output for output, spec in pairs if not spec.requires_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        loop, launcher, sizes = ctx.call
        saved, cotangents = _saved_tensors(ctx), [gradient for gradient in given if gradient is not None]
        inputs, early = list(saved[: len(loop.inputs)]), saved[len(loop.inputs) :]
        if not cotangents:
            return (None,) * (4 + len(inputs))
        used = (replace(s, requires_grad=g is not None) for s, g in zip(loop.outputs, given, strict=True))
        if len(cotangents) < sum(spec.requires_grad for spec in loop.outputs):
            loop = replace(loop, outputs=tuple(used))
        for index, (tensor, held) in ctx.held.items():
            is_differentiated = torch.is_grad_enabled() and tensor.requires_grad
            inputs[index] = tensor if is_differentiated else held.contents("a tiled chain")
        if not torch_autograd.backward_keeps_graph():
            ctx.held = {}
        with torch_modes.no_autocast():
            if torch.is_grad_enabled() or any(map(torch_tensors.is_batched, cotangents)):
                found = _whole_gradients(loop, inputs, cotangents, sizes)
            elif early:
                trained = (spec for spec in loop.inputs if spec.requires_grad)
                found = (_scaled(*pair, cotangents[0]) for pair in zip(early, trained, strict=True))
            else:
                found = iter(_tiled_gradients(launcher, loop, inputs, cotangents, sizes))
            gradients = [_cast(next(found), spec) if spec.requires_grad else None for spec in loop.inputs]
        return None, None, None, None, *gradients


def _tiled_gradients(
    launcher: EagerLauncher, loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
) -> list[Tensor]:
    """If memory runs out, the loop starts again with smaller tiles."""
    with contextlib.suppress(torch.OutOfMemoryError):
        return launcher.gradients(loop, inputs, cotangents, sizes)
    return replace(launcher, tiles=4 * launcher.count(loop, sizes)).gradients(loop, inputs, cotangents, sizes)


def _cast(gradient: Tensor | None, spec: TensorSpec) -> Tensor | None:
    return None if gradient is None else gradient.to(spec.dtype)


def _saved_tensors(ctx: Any) -> Sequence[Tensor]:
    try:
        return ctx.saved_tensors  # type: ignore[no-any-return]
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise ReplayError(
            "A chain ran in tiles, and backward needs its inputs, but one has been modified by an inplace "
            "operation since. Change it after backward, or give the chain a clone."
        ) from error


def _scaled(gradient: Tensor | None, spec: TensorSpec, scale: Tensor) -> Tensor | None:
    """Return an early gradient times the loss's own gradient, which may not be finite.

    A sum over no labels is divided by zero. Autograd never multiplies the rows that a loss leaves out, so
    here a row of zeros, or a whole input's zeros, stays zero. Every other row turns to NaN, as infinities
    of both signs would make it. No value is read on the host.
    """
    if gradient is None:
        return None
    scale = scale + 0 * scale
    if spec.split is None:
        return gradient * torch.where(gradient.any(), scale, 0)
    others = [dim for dim in range(gradient.dim()) if dim != spec.split.dim]
    is_reached = gradient.any(others, keepdim=True) if others else gradient != 0
    return (gradient * scale).masked_fill_(~is_reached, 0)


def _outputs(loop: Loop, totals: Sequence[Tensor]) -> list[Tensor]:
    return [total.to(spec.dtype) for total, spec in zip(totals, loop.outputs, strict=False)]


def _whole_gradients(
    loop: Loop, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], sizes: Sizes
) -> Iterator[Tensor | None]:
    """In one tile: a second backward would hold every tile, and vmap cannot add into their buffers."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input which is made from another does not count twice.
        inputs = [
            tensor.view_as(tensor)
            if tensor.requires_grad
            else tensor.detach().requires_grad_(spec.requires_grad)
            for tensor, spec in zip(inputs, loop.inputs, strict=True)
        ]
        results = zip(run_whole(loop, inputs, sizes), loop.outputs, strict=True)
        outputs = [output for output, spec in results if spec.requires_grad]
    wanted = [tensor for tensor, spec in zip(inputs, loop.inputs, strict=True) if spec.requires_grad]
    found = torch.autograd.grad(outputs, wanted, cotangents, create_graph=creates_graph, allow_unused=True)
    return iter(found)


def _is_state(tensor: Tensor) -> bool:
    """Whether `tensor` is a weight or a buffer, or may be. Activations are for a recording to keep."""
    if type(tensor) not in (Tensor, nn.Parameter) or not torch_tensors.is_ordinary(tensor):
        return False
    if is_parameter(tensor) or not owner_of(tensor).is_leaf:
        return is_parameter(tensor) and not sharding.may_be_sharding()
    recording = context.recording
    buffer = recording.memory.buffers.get(id(tensor.untyped_storage())) if recording else None
    return buffer is None or not buffer.is_activation


def _held(tensor: Tensor, is_unsaved: bool) -> Held:
    held = Held(tensor, geometry_of(tensor), is_copy=False, is_state=True)
    if is_small(tensor) or (is_unsaved and tensor.nbytes <= COPIED_VECTOR_BYTES):  # as a recording copies it
        held.take_copy()
    return held
