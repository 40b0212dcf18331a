"""Starting and ending a recording, and the hooks through which autograd takes part in it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._compat import torch_autograd, torch_dynamo, torch_modes, torch_tensors
from fxstruct._compat.patches import SharedPatch, intercepting_functions
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._regions import policy
from fxstruct._regions.label import RegionCall
from fxstruct._structure import subclass
from fxstruct._tape import kernels, modes, saved
from fxstruct._tape.recorder import Recorder
from fxstruct._tape.values import Segment, geometry_of, tensors_in

_thread = threading.local()


def current() -> "Recording | None":
    recording: Recording | None = getattr(_thread, "recording", None)
    return recording


class Recording:
    """The recording of one outermost region."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.held: list[saved.SavedTensor | saved.SavedWrapper] = []
        self.users_hooks = torch_autograd.top_hooks(False)
        self.suspended = False

    @property
    def has_the_hooks(self) -> bool:
        hooks = torch_autograd.top_hooks(False)
        return hooks is not None and getattr(hooks[0], "__self__", None) is self

    def push_hooks(self) -> None:
        if self.users_hooks is None:
            torch_autograd.push_hooks(self.pack, saved.unpack)
        else:
            torch_autograd.push_hooks(self.pack_for_user, _unpack_for_user)

    def pack(
        self, tensor: Tensor, for_function: bool = False
    ) -> saved.SavedTensor | saved.SavedWrapper | saved.SavedObject:
        with torch_tensors.no_torch_function():
            self.held.append(saved.save(tensor, self.recorder.segment))
            plain = type(tensor) in (Tensor, nn.Parameter) and not vars(tensor)
            if plain or (subclass.is_wrapper(tensor) and not for_function):
                return self.held[-1]
            return saved.SavedObject(tensor, self.held[-1])

    def pack_for_user(self, tensor: Tensor) -> tuple[Any, Any, bool]:
        """Hooks around the region see every saved tensor, as they would in the plain model."""
        pack, unpack = self.users_hooks
        packed = pack(tensor)
        if isinstance(packed, Tensor) and _same_view(packed, tensor):
            return unpack, self.pack(tensor), True
        self.recorder.segment.warn("saved-tensor hooks around it take its tensors, so none is recomputed.")
        return unpack, packed, False

    def call_function(self, function: Any, apply: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a custom Function without the hooks, so that what is not dropped stays untouched."""
        recorder, hooked = self.recorder, self.has_the_hooks
        with _bookkeeping():
            call = kernels.FunctionCall(recorder, function, args, kwargs)
        try:
            if hooked:
                torch_autograd.pop_hooks()
            recorder.paused = torch_autograd.is_compiled_function(function)
            output = apply(*args, **kwargs)
        finally:
            recorder.paused = False
            if hooked:
                self.push_hooks()
        with _bookkeeping():
            node = kernels.node_of(function, output) if hooked and self.users_hooks is None else None
            tensors = node.saved_tensors if node else ()
            call.finish(tensors_in([output, tensors]))
            for tensor, slot in zip(
                tensors, torch_autograd.raw_saved_tensors(node) if node else (), strict=True
            ):
                if tensor is not None and self._was_made_here(tensor):
                    self._take_over(slot, tensor)
        return output

    def _was_made_here(self, tensor: Tensor) -> bool:
        if subclass.is_wrapper(tensor):
            return tensor.grad_fn is not None
        cell = self.recorder.memory.find(tensor) if is_ordinary(tensor) else None
        return cell is not None and cell.recomputable

    def _take_over(self, slot: Any, tensor: Tensor) -> None:
        packed = self.pack(tensor, for_function=True)
        slot.register_hooks(lambda _: packed, saved.unpack)

    def keep(self, tensor: Tensor) -> None:
        with _bookkeeping():
            if subclass.is_wrapper(tensor):
                for part in tensors_in(list(subclass.inner_tensors(tensor)[0].values())):
                    self.keep(part)
            elif is_ordinary(tensor) and (cell := self.recorder.memory.find(tensor)) and cell.recomputable:
                cell.forget()

    @contextlib.contextmanager
    def keeping(self, keeps: policy.Policy | None) -> Iterator[None]:
        """Store the results of the operators that `keeps` accepts, besides those already stored."""
        outer = self.recorder.keeps
        try:
            self.recorder.keeps = policy.combine(outer, keeps)
            yield
        finally:
            self.recorder.keeps = outer

    @contextlib.contextmanager
    def segment(self, call: RegionCall) -> Iterator[None]:
        recorder = self.recorder
        outer, held = recorder.segment, self.held
        try:
            recorder.segment, self.held = Segment(call, next(recorder.clock), outer), []
            yield
            with _bookkeeping():
                for item in self.held:
                    item.drop(recorder.memory)
        finally:
            recorder.segment, self.held = outer, held


@contextlib.contextmanager
def _bookkeeping() -> Iterator[None]:
    """Hide fxstruct's own operators from every mode, the recorder included."""
    with modes.stacked([]), torch_tensors.no_torch_function(), torch_modes.no_functorch():
        yield


def _same_view(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    plain = all(is_ordinary(tensor) and not subclass.is_wrapper(tensor) for tensor in (first, second))
    return (
        plain
        and first.untyped_storage() is second.untyped_storage()
        and geometry_of(first) == geometry_of(second)
    )


def _unpack_for_user(packed: tuple[Any, Any, bool]) -> Any:
    unpack, inner, dropped = packed
    return unpack(saved.unpack(inner) if dropped else inner)


# torch.func's gradient transforms refuse to start under saved-tensor hooks, so ours step aside.


def _stepping_aside(disable: Callable[..., None]) -> Callable[..., None]:
    def disable_hooks(*args: Any) -> None:
        if (recording := current()) and recording.has_the_hooks:
            torch_autograd.pop_hooks()
            recording.suspended = True
            recording.recorder.segment.warn("it calls a torch.func gradient transform, which forbids hooks.")
        disable(*args)

    return disable_hooks


def _stepping_back(enable: Callable[[], None]) -> Callable[[], None]:
    def enable_hooks() -> None:
        enable()
        if (recording := current()) and recording.suspended:
            recording.suspended = False
            recording.push_hooks()

    return enable_hooks


_DISABLE = SharedPatch(lambda: torch_autograd.autograd_c, torch_autograd.DISABLE_HOOKS, _stepping_aside)
_ENABLE = SharedPatch(lambda: torch_autograd.autograd_c, torch_autograd.ENABLE_HOOKS, _stepping_back)


@contextlib.contextmanager
def _new_recording() -> Iterator[Recording]:
    torch_dynamo.hide_from_dynamo(
        Recorder.__torch_dispatch__, Recording.pack, Recording.pack_for_user, saved.unpack, _unpack_for_user
    )
    recording, outer = Recording(), current()
    # At the bottom of the stack, the recorder sees operators as the user's own modes left them.
    with (
        modes.stacked([recording.recorder, *torch_modes.dispatch_modes()]),
        intercepting_functions(recording.call_function),
        _DISABLE,
        _ENABLE,
    ):
        try:
            _thread.recording = recording
            recording.push_hooks()
            yield recording
        finally:
            _thread.recording = outer
            if recording.has_the_hooks:
                torch_autograd.pop_hooks()
            recording.recorder.memory.release()
            recording.recorder.outside_writes.clear()


@contextlib.contextmanager
def record(call: RegionCall, keeps: policy.Policy | None) -> Iterator[None]:
    """Drop what the body saves for backward, to be recomputed from its operators."""
    outer = current()
    if outer is not None and not outer.has_the_hooks:
        yield  # other hooks have taken over inside the enclosing region
        return
    with (
        contextlib.nullcontext(outer) if outer else _new_recording() as recording,
        recording.keeping(keeps),
        recording.segment(call),
    ):
        yield


def can_record() -> bool:
    """False while something else traces or recomputes, or no backward can follow."""
    if not torch.is_grad_enabled() or torch_modes.is_tracing():
        return False
    hooks = torch_autograd.top_hooks(False)
    if hooks is not None and torch_autograd.is_stock_checkpoint_hook(hooks[0]):
        return False
    return (
        torch_autograd.function_of(torch_autograd.current_autograd_node())
        is not torch.utils.checkpoint.CheckpointFunction
    )
