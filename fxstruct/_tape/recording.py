"""Starting and ending a recording, and the hooks through which autograd takes part in it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._compat import (
    patches,
    sharding,
    torch_autograd,
    torch_dynamo,
    torch_entries,
    torch_modes,
    torch_storage,
    torch_tensors,
)
from fxstruct._compat.torch_tensors import is_ordinary, is_parameter
from fxstruct._context import context
from fxstruct._regions import policy
from fxstruct._regions.label import RegionCall
from fxstruct._regions.policy import Policy, SavePolicy
from fxstruct._structure import listed_tensors, subclass
from fxstruct._tape import held, modes, opaque, saved
from fxstruct._tape.executor import Executor as Executor
from fxstruct._tape.executor import surviving
from fxstruct._tape.geometry import geometry_of
from fxstruct._tape.memory import Memory, is_small
from fxstruct._tape.offload import HostCopy
from fxstruct._tape.recorder import Recorder
from fxstruct._tape.values import TapeSegment, referent

# The user's unpack hook, its argument, and whether that argument is one of our saved tensors.
Packed = tuple[Callable[[Any], Tensor], Any, bool]


class Recording(sharding.UnitWatcher):
    """The recording of one outermost region."""

    def __init__(self, call: RegionCall, inputs: Sequence[object], executor: Executor | None) -> None:
        with torch_tensors.no_torch_function():
            self.memory = Memory(inputs)
        self.memory.segment = TapeSegment(call, None, on_demand=executor is not None)
        self.recorder = Recorder(self.memory, executor)
        self.users_hooks = torch_autograd.top_hooks(False)
        self.suspended = False
        self._retained: dict[int, torch.UntypedStorage] = {}  # by id, oldest first

    @property
    def has_the_hooks(self) -> bool:
        hooks = torch_autograd.top_hooks(False)
        return hooks is not None and getattr(hooks[0], "__self__", None) is self

    def push_hooks(self) -> None:
        if self.users_hooks is None:
            torch_autograd.push_hooks(self.pack, saved.unpack)
        else:
            torch_autograd.push_hooks(self.pack_for_user, _unpack_for_user)

    def pack(self, tensor: Tensor, for_function: bool = False) -> saved.Saved:
        with torch_tensors.no_torch_function():
            self.memory.in_function = for_function or self.users_hooks is not None
            handle = saved.save(tensor, self.recorder)
            plain = type(tensor) in (Tensor, nn.Parameter) and not (vars(tensor) and is_ordinary(tensor))
            if plain or (subclass.is_wrapper(tensor) and not for_function):
                return handle
            return saved.SavedObject(tensor, handle)

    def pack_for_user(self, tensor: Tensor) -> Packed:
        """Pack `tensor` after showing it to the hooks around the region, as the plain model would."""
        pack, unpack = self.users_hooks
        packed = pack(tensor)
        if isinstance(packed, Tensor) and _same_view(packed, tensor):
            return unpack, self.pack(tensor), True
        self.memory.segment.warn("saved-tensor hooks around it take its tensors, so none is recomputed.")
        return unpack, packed, False

    def call_function(self, function: Any, apply: Any, args: Any, kwargs: Any, ctx: Any = None) -> Any:
        """Run a custom Function with the hooks off, and then drop what it saved that can be recomputed.

        With its `ctx`, only its forward is run here, and autograd then saves through the hooks.
        """
        if torch_modes.is_tracing():  # a compiler is at work in the midst of the recording
            return apply(*args, **kwargs)
        recorder, hooked = self.recorder, self.has_the_hooks
        trusted, takes_saved = opaque.is_trusted(function), hooked and self.users_hooks is None
        call: opaque.TrustedCall | opaque.FunctionCall
        with _bookkeeping():
            if trusted:
                call = opaque.TrustedCall(recorder, function, args, kwargs)
            else:
                call = opaque.FunctionCall(recorder, function, args, kwargs, takes_saved)
                recorder.in_opaque = call.is_opaque
        try:
            if hooked:
                torch_autograd.pop_hooks()
            recorder.paused = trusted or torch_autograd.is_compiled_function(function)
            recorder.outside_writes = call.writes
            # Even a paused recorder costs a call of Python for each operator of each tile.
            with modes.without(recorder) if trusted else contextlib.nullcontext():
                # The operators of any other Function pass the recorder, and are run again there.
                output = surviving(recorder.executor if trusted else None, apply, args, kwargs)
        finally:
            recorder.paused, recorder.in_opaque, recorder.outside_writes = False, False, None
            self.memory.lent.clear()
            if hooked:
                self.push_hooks()
        with _bookkeeping():
            node = opaque.node_of(function, output) if takes_saved and not ctx else None
            tensors = node.saved_tensors if node else ctx and ctx.to_save
            before_backward = call.finish(*(listed_tensors(t) for t in (output, tensors)))
            if node:
                self._hook_saved(node, tensors, before_backward)
                self._warn_of_attributes(function, node)
            elif ctx and before_backward:
                ctx.register_prehook(lambda _: before_backward())
        return output

    def _warn_of_attributes(self, function: type, node: Any) -> None:
        """A plan measures what a Function keeps on `ctx`. A region has only this to go by."""
        kept = () if self.recorder.executor else listed_tensors(*vars(node).values())
        if any(is_ordinary(t) and not is_small(t) and self.memory.buffer_of(t).value for t in kept):
            cause = f"{function.__name__} keeps an activation on ctx. Pass it to ctx.save_for_backward."
            self.memory.segment.warn(cause)

    def _hook_saved(
        self, node: Any, tensors: Sequence[Tensor | None], before_backward: Callable[[], None] | None
    ) -> None:
        """Take over what a Function has saved. `before_backward` is called once all of that is unpacked."""
        slots = zip(tensors, torch_autograd.raw_saved_tensors(node), strict=True)
        taken = [(tensor, slot) for tensor, slot in slots if tensor is not None and self._takes_over(tensor)]
        for number, (tensor, slot) in enumerate(taken, 1):
            then = before_backward if number == len(taken) else None
            unpack = saved.unpack if then is None else functools.partial(_unpack_before, then)
            packed = self.pack(tensor, for_function=True)
            slot.register_hooks(functools.partial(_packed_already, [packed]), unpack)
        if before_backward is not None and not taken:
            node.register_prehook(lambda _: before_backward())

    def _takes_over(self, tensor: Tensor) -> bool:
        """Whether a tensor that a Function has saved may be dropped, or has to be shown to the executor."""
        if subclass.is_wrapper(tensor):
            is_trained = tensor.requires_grad and tensor.is_leaf
            return not is_trained and any(map(self._takes_over, subclass.innermost(tensor)))
        if not is_ordinary(tensor):
            return False
        buffer = self.memory.buffer_of(tensor)
        if buffer.value or self.memory.offloaded(buffer, tensor):
            return True
        buffer.saved = True
        if buffer.is_parameter:
            return saved.is_partitioned_view(tensor)
        return self.recorder.executor is not None and buffer.is_activation and not is_parameter(tensor)

    def keep(self, tensor: Tensor, save_policy: SavePolicy = SavePolicy.SAVE) -> None:
        with _bookkeeping():
            for part in subclass.innermost(tensor):
                if is_ordinary(part) and (buffer := self.memory.find(part)) is not None:
                    self.memory.store(buffer, save_policy, part)

    def offload(self, tensor: Tensor) -> HostCopy | None:
        """Start copying a result to the host. The caller says when to wait for that, and when to prefetch."""
        self.keep(tensor, SavePolicy.OFFLOAD)
        buffer = self.memory.buffers.get(id(tensor.untyped_storage()))
        return None if buffer is None else referent(buffer.leaving)

    def retain(self, tensor: Tensor) -> None:
        """Keep a result alive, and recomputable too, so that the next checkpoint stores it."""
        storage = tensor.untyped_storage()
        self._retained[id(storage)] = storage

    def let_go(self, nbytes: float) -> int:
        """Let go of the oldest retained results, until they come to `nbytes`. Returns what they came to."""
        freed = 0
        while self._retained and freed < nbytes:
            freed += self._retained.pop(next(iter(self._retained))).nbytes()
        return freed

    def checkpoint(
        self,
        save_policy: SavePolicy = SavePolicy.SAVE,
        leaves_retained: bool = False,
        but: Container[int] = (),
    ) -> None:
        """Keep all that is alive and could be recomputed, `but` for the storages with these ids."""
        with _bookkeeping():
            for key, buffer in list(self.memory.buffers.items()):
                is_left = key in but or (leaves_retained and key in self._retained)
                if buffer.value is not None and not is_left:
                    self.memory.store(buffer, save_policy)
            if not leaves_retained:
                self._retained.clear()
            if save_policy is SavePolicy.OFFLOAD:
                self.memory.finish_offloads()

    def end_unit(self, freed: Sequence[Tensor]) -> None:
        """Store what a sharding engine's unit has made. Its readers' backward runs without its weights."""
        if self.recorder.executor is not None:
            self.recorder.executor.end_unit()
            return
        self.checkpoint()
        segment: TapeSegment | None = self.memory.segment
        while segment is not None:
            segment.units += 1
            if segment.units > 1:
                segment.warn("its weights are sharded in several parts. Shard or mark each block as a whole.")
            segment = segment.outer

    def absent(self) -> contextlib.AbstractContextManager[None]:
        return modes.without(self.recorder)

    def may_save_views(self) -> bool:
        return self.has_the_hooks and self.users_hooks is None

    def note_boundary(self) -> None:
        """Mark the live values as a block boundary, which a replay keeps if it passes through them."""
        memory = self.memory
        memory.recent = [made for made in memory.recent if made.value and made.key not in self._retained]
        memory.segment.boundaries.update(weakref.ref(made.value) for made in memory.recent if made.value)

    @contextlib.contextmanager
    def keeping(self, keeps: Policy | None) -> Iterator[None]:
        """Store the results that `keeps` asks for, besides those already stored."""
        outer = self.recorder.policy
        try:
            self.recorder.policy = policy.combine(outer, keeps)
            yield
        finally:
            self.recorder.policy = outer

    @contextlib.contextmanager
    def nested(self, call: RegionCall) -> Iterator[None]:
        memory = self.memory
        outer = memory.segment
        inner = memory.segment = TapeSegment(call, outer)
        try:
            inner.adopt = memory.adopt
            yield
        finally:
            memory.segment, inner.adopt = outer, None


@contextlib.contextmanager
def _bookkeeping() -> Iterator[None]:
    """Hide fxstruct's own operators from every mode, the recorder included."""
    with modes.stacked([]), torch_tensors.no_torch_function(), torch_modes.no_functorch():
        yield


def _packed_already(box: list[saved.Saved], tensor: Tensor) -> saved.Saved:
    return box.pop()


def _unpack_before(then: Callable[[], None], packed: saved.Saved) -> Tensor:
    tensor = saved.unpack(packed)
    with _bookkeeping():
        then()
    return tensor


def _same_view(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    plain = all(is_ordinary(tensor) and not subclass.is_wrapper(tensor) for tensor in (first, second))
    same_storage = plain and first.untyped_storage() is second.untyped_storage()
    return same_storage and geometry_of(first) == geometry_of(second)


def _unpack_for_user(packed: Packed) -> Tensor:
    unpack, inner, dropped = packed
    return unpack(saved.unpack(inner) if dropped else inner)


def _suspend_hooks() -> None:
    if (recording := context.recording) and recording.has_the_hooks:
        torch_autograd.pop_hooks()
        recording.suspended = True
        recording.memory.segment.warn("it calls a torch.func gradient transform, which forbids hooks.")


def _resume_hooks() -> None:
    if (recording := context.recording) and recording.suspended:
        recording.suspended = False
        recording.push_hooks()


def _before_resize(storage: torch.UntypedStorage) -> None:
    if recording := context.recording:
        recording.memory.disown(storage)
        held.stop_watching(storage)


_PATCHES = (
    *patches.around_hook_bans(_suspend_hooks, _resume_hooks),
    torch_storage.announcing_resizes(_before_resize),
    torch_entries.CONSTRUCTING_SUBCLASSES,
    patches.ALIASED_CALLS,
)


@functools.cache
def _hide_from_dynamo() -> None:
    torch_dynamo.hide_from_dynamo(
        Recorder.__torch_dispatch__, Recording.pack, Recording.pack_for_user, saved.unpack, _unpack_for_user
    )


@contextlib.contextmanager
def recorded(
    call: RegionCall, executor: Executor | None, inputs: Sequence[object] = ()
) -> Iterator[Recording]:
    """Record the body. With an `executor`, each tensor is recomputed only when backward asks for it."""
    _hide_from_dynamo()
    recording, outer = Recording(call, inputs, executor), context.recording
    memory, holder = recording.memory, patches.PatchHolder(*_PATCHES)
    try:
        # At the bottom of the stack, the recorder sees operators as the user's own modes left them.
        with (
            modes.stacked([recording.recorder, *torch_modes.dispatch_modes()]),
            patches.intercepting_functions(recording.call_function),
            sharding.watching_units(recording),
        ):
            context.recording = recording
            memory.segment.adopt = None if executor else memory.adopt
            recording.push_hooks()
            yield recording
    finally:
        context.recording, memory.segment.adopt = outer, None
        del holder
        if recording.has_the_hooks:
            torch_autograd.pop_hooks()
        with _bookkeeping():
            memory.finish_offloads()
            memory.release()


@contextlib.contextmanager
def record(call: RegionCall, keeps: Policy | None, inputs: Sequence[object] = ()) -> Iterator[None]:
    """Drop what the body saves for backward, to be recomputed from its operators."""
    outer = context.recording
    if outer is None:
        with recorded(call, None, inputs) as recording:
            recording.recorder.policy = keeps
            yield
    elif not outer.has_the_hooks:
        yield  # other hooks have taken over inside the enclosing region
    else:
        segment = executor.in_region() if (executor := outer.recorder.executor) else outer.nested(call)
        with outer.keeping(keeps), segment:
            yield


def can_record() -> bool:
    """False while something else traces or recomputes, or no backward can follow."""
    if not torch.is_grad_enabled() or torch_modes.is_tracing():
        return False
    hooks = torch_autograd.top_hooks(False)
    if hooks is not None and torch_autograd.is_stock_checkpoint_hook(hooks[0]):
        return False
    running = torch_autograd.function_of(torch_autograd.current_autograd_node())
    return running is not torch.utils.checkpoint.CheckpointFunction
