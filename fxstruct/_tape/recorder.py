"""The dispatch mode that records a region's operators. It runs for each one, so it is written for speed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from fxstruct._compat import torch_fakes, torch_flags, torch_modes, torch_storage, torch_tensors
from fxstruct._compat.torch_flags import Flags
from fxstruct._compat.torch_ops import Operator
from fxstruct._compat.torch_tensors import is_ordinary
from fxstruct._regions.operators import Repeats
from fxstruct._regions.policy import Policy, SavePolicy, save_everything
from fxstruct._structure import tensors_in
from fxstruct._tape import modes
from fxstruct._tape.executor import Executor, OpCall, surviving
from fxstruct._tape.held import Write
from fxstruct._tape.memory import COPIED_BYTES, Memory, is_small
from fxstruct._tape.operators import KNOWN, Facts, decides, draws, facts_of, written_tensors
from fxstruct._tape.repeating import run_on_trial, run_random
from fxstruct._tape.values import Operand, Operation, StorageState, Value, View, value_of

_NO_KEYWORDS: dict[str, object] = {}
_PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout})


class EncodedCall:
    """The arguments of one call, with an operand in place of each tensor."""

    __slots__ = ("args", "buffers", "kwargs", "operands", "ordinary", "tensors", "values")

    def __init__(self, memory: Memory, args: Iterable[object], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.buffers: list[StorageState] = []
        self.operands: list[Operand] = []
        self.values: list[Value] = []
        self.ordinary = True
        self.args = self._encode(memory, args)
        self.kwargs = kwargs and dict(zip(kwargs, self._encode(memory, kwargs.values()), strict=True))

    def _encode(self, memory: Memory, items: Iterable[Any]) -> list[object]:
        encoded = []
        for item in items:
            kind = type(item)
            if kind in _PLAIN:
                pass
            elif kind is list or kind is tuple:
                item = kind(self._encode(memory, item))
            elif not isinstance(item, Tensor):
                self.ordinary &= not isinstance(item, torch.ScriptObject)
            elif is_ordinary(item):
                item = self._read(memory, item)
            else:
                self.ordinary = False
            encoded.append(item)
        return encoded

    def _read(self, memory: Memory, tensor: Tensor) -> Operand:
        buffer, operand, value = memory.read(tensor)
        self.tensors.append(tensor)
        self.buffers.append(buffer)
        self.operands.append(operand)
        self.values.append(value)
        return operand


class Recorder(torch_modes.QuietMode):
    """Records every operator of a region, and of the regions nested in it.

    A result that it does not record is treated like a tensor from outside, which is stored. So
    whatever the recorder does not understand costs memory, and never correctness.
    """

    def __init__(self, memory: Memory, executor: Executor | None) -> None:
        self.memory, self.executor = memory, executor
        self.policy: Policy | None = None
        self.paused = False
        self.effects = 0
        self.outside_writes: list[StorageState] | None = None  # collected while a custom Function runs
        self.in_opaque = False  # that Function will be recorded as one operation, in place of its operators
        self.any_nondeterministic = False
        self._no_torch_function = torch_tensors.no_torch_function
        self._is_marked = torch_storage.is_copy_on_write
        self._flags: Flags = ()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = _NO_KEYWORDS) -> Any:
        for cls in types:
            if torch_tensors.defines_dispatch(cls):
                # The subclass runs first, and the operators on its parts come back here.
                return op(*args, **kwargs) if cls is torch_fakes.FakeTensor else NotImplemented
        facts = KNOWN.get(id(op)) or facts_of(op)
        if facts.is_view and not has_torch_function(args):
            return facts.run(*args, **kwargs)
        with self._no_torch_function():
            unwatched = self.policy is None and self.executor is None and self.outside_writes is None
            if facts.is_simple and unwatched and torch.is_grad_enabled() and not self.memory.has_odd_views:
                return self._record_simple(op, facts, args, kwargs)
            if facts.is_view or facts.is_odd_view:
                self.memory.has_odd_views |= facts.is_odd_view
                return facts.run(*args, **kwargs)
            if facts.has_effects:
                return self._run_once(facts, args, kwargs)
            if self.paused:
                return facts.run(*args, **kwargs)
            if facts.may_copy:
                with modes.stacked([*torch_modes.dispatch_modes(), self]):
                    return op.decompose(*args, **kwargs)
            return self._record(op, facts, args, kwargs)

    def _run_once(self, facts: Facts, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Run an operator with side effects, and forget its arguments: a collective may use them later."""
        memory, op = self.memory, facts.operator
        self.effects += op.namespace not in ("profiler", "aten")
        given = [*args, *kwargs.values()]
        reads = _ordinary(given)
        written = reads if facts.writes_unseen else _ordinary(written_tensors(facts, args, kwargs))
        for tensor in written:
            memory.prepare_write(Write(tensor))
        for tensor in reads:
            memory.find(tensor)
            memory.disown(tensor.untyped_storage())
        for storage in given:
            if isinstance(storage, torch.UntypedStorage):
                memory.disown(storage)
        result = facts.run(*args, **kwargs)
        if self.executor is not None and not self.paused:
            self.executor.ran(OpCall(op, args, kwargs, reads, _ordinary(result), written, False))
            self.executor.recorded()
        return result

    def _record_simple(self, op: Operator, facts: Facts, args: Any, kwargs: dict[str, object]) -> object:
        """Do what `_record` does, faster, for an operator that writes nothing and returns one tensor."""
        memory, is_marked = self.memory, self._is_marked
        known, start = memory.buffers, memory.segment.start
        encoded, reads, made = [], [], []
        stored: list[StorageState] = []
        stored_tensors: list[Tensor] = []
        for arg in args:
            if type(arg) not in _PLAIN and isinstance(arg, Tensor):
                try:
                    buffer = known.get(id(arg.untyped_storage()))
                except RuntimeError:  # it has no storage
                    return self._record(op, facts, args, kwargs)
                value = None if buffer is None else buffer.value
                if value and value.operation and value.operation.order > start and is_marked(arg):
                    made.append(arg)
                    geometry: Any = arg.shape, arg.stride(), arg.storage_offset(), arg.dtype
                    arg = value if geometry == value.geometry else View(value, geometry)
                elif is_ordinary(arg):
                    buffer, operand, value = memory.read(arg)
                    if buffer.is_activation:
                        stored.append(buffer)
                        stored_tensors.append(arg)
                    arg = operand
                else:
                    return self._record(op, facts, args, kwargs)
                reads.append(value)
            encoded.append(arg)
        if stored:
            memory.before_reading(stored)
        result = facts.run(*args, **kwargs)
        if stored:
            memory.after_reading(stored, stored_tensors)
        for tensor in made:
            if not is_marked(tensor):
                torch_storage.mark(tensor)
        if type(result) is Tensor and (not kwargs or is_ordinary(result)):
            if (flags := torch_flags.current(facts.flags)) != self._flags:
                self._flags = flags
            operation = Operation(op, facts.run, encoded, kwargs or _NO_KEYWORDS, reads, (), self._flags)
            decided = self.any_nondeterministic and self._is_decision(
                operation, facts, tensors_in(args), [result]
            )
            memory.add_result(result, None if decided else operation, 0)
        return result

    def _record(
        self, op: Operator, facts: Facts, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """Run an operator, and note how to recompute its results or that they must be stored.

        What it overwrites is preserved first. The policy and the executor may each have its results stored.
        """
        memory = self.memory
        written: Sequence[Tensor] = ()
        on_trial = facts.on_trial and self.executor is None  # a budget has no room for a second run
        recorded = (on_trial or facts.repeats is not Repeats.NEVER) and self.policy is not save_everything
        if recorded and self.executor and facts.repeats is Repeats.ALWAYS and not facts.writes:
            recorded = not self.executor.will_store(op)
        if recorded and self.outside_writes is not None:
            # To record a read of what a kernel has written, it would have to be copied.
            operands = () if self.in_opaque else _ordinary([*args, *kwargs.values()])
            recorded = not self.in_opaque and not any(memory.buffer_of(t).escaped for t in operands)
        if facts.writes:
            written = _ordinary(written_tensors(facts, args, kwargs))
            # What is written to a stored tensor is stored with it, so such a write needs no record.
            recorded &= not facts.only_writes or any(memory.buffer_of(t).value for t in written)
        if recorded:
            encoded = EncodedCall(memory, args, kwargs)
            tensors, buffers = encoded.tensors, encoded.buffers
        else:
            tensors = _ordinary([*args, *kwargs.values()])
            buffers = list(map(memory.buffer_of, tensors))
        overwritten = [encoded.operands[[*map(id, tensors)].index(id(t))] for t in written if recorded]
        targets = self._prepare_writes(op, args, written, overwritten) if written else ()
        memory.before_reading(buffers)

        run: Callable[..., object] | None = facts.run
        try:
            if recorded and facts.repeats is Repeats.FROM_SAME_SEED and draws(facts, args, kwargs):
                random = functools.partial(run_random, op, args, kwargs, tensors)
                result, run = random() if written else surviving(self.executor, random, (), {})
            elif recorded and on_trial:
                result, run = run_on_trial(op, args, kwargs, tensors)
            elif written or (not recorded and facts.repeats is Repeats.FROM_SAME_SEED):  # not safe twice
                result = facts.run(*args, **kwargs)
            else:
                result = surviving(self.executor, facts.run, args, kwargs)
        except BaseException:
            for buffer, _ in targets:
                buffer.forget()
            raise
        memory.after_reading(buffers, tensors)

        results = [result] if type(result) is Tensor else tensors_in(result)
        operation = None
        if recorded and run is not None and encoded.ordinary:
            flags = torch_flags.current(facts.flags)
            operation = Operation(op, run, encoded.args, encoded.kwargs, encoded.values, overwritten, flags)
            is_decision = self._is_decision(operation, facts, tensors, results)
            if is_decision or _may_change(buffers, tensors, results):
                operation = None
        elif facts.repeats is Repeats.NEVER and self.executor is None:
            self._warn_of_unknown(op, results)
        save_policy = self.policy(op, tuple(args), kwargs, result) if self.policy else SavePolicy.RECOMPUTE
        if self.executor is not None:
            # Batch norm writes its stored statistics, and its results are recomputed all the same.
            rewrites = not facts.only_writes or all(known for _, known in targets)
            repeatable = self.in_opaque or (operation is not None and not save_policy and rewrites)
            call = OpCall(op, args, kwargs, tensors, _ordinary(results), written, repeatable)
            save_policy = max(save_policy, self.executor.ran(call))
        self.note_results(None if save_policy else operation, save_policy, results, written, targets)
        return result

    def note_results(
        self,
        operation: Operation | None,
        save_policy: SavePolicy,
        results: list[Tensor],
        written: Sequence[Tensor],
        targets: Sequence[tuple[StorageState, bool]],
    ) -> None:
        """Note `operation` as the source of the results and the writes. With None, they are stored."""
        memory = self.memory
        for index, tensor in enumerate(results):
            if type(tensor) is Tensor and is_ordinary(tensor):
                buffer = memory.add_result(tensor, operation, index)
                if save_policy is SavePolicy.OFFLOAD and buffer is not None:
                    memory.store(buffer, save_policy, tensor)
        pairs = zip(written, targets, strict=True)
        for index, (tensor, (buffer, recomputable)) in enumerate(pairs, len(results)):
            if operation is not None and recomputable:
                memory.rewrite(buffer, tensor, operation, index)
            else:
                buffer.forget()
                if save_policy is SavePolicy.OFFLOAD and recomputable:
                    memory.store(buffer, save_policy, tensor)
        if self.executor is not None:
            self.executor.recorded()

    def _prepare_writes(
        self, op: Operator, args: Sequence[object], written: Sequence[Tensor], operands: list[Operand]
    ) -> list[tuple[StorageState, bool]]:
        """Each written buffer, and whether its old contents could be recomputed."""
        for operand in operands:
            if (held := value_of(operand).held) is not None:
                held.take_copy()  # the replay will write to it
        packet = op.overloadpacket
        buffers = [self.memory.prepare_write(Write(tensor, packet, args)) for tensor in written]
        targets = [(buffer, buffer.value is not None) for buffer in buffers]
        for buffer, recomputable in targets:
            buffer.value = None
            if not recomputable and self.outside_writes is not None:
                self.outside_writes.append(buffer)
        return targets

    def _is_decision(
        self, operation: Operation, facts: Facts, operands: list[Tensor], results: list[Tensor]
    ) -> bool:
        """Return whether the result is a discrete choice that a replay could flip, and so must be stored."""
        sources = (value.operation for value in operation.reads if value.operation)
        inherited = self.any_nondeterministic and any(source.nondeterministic for source in sources)
        if inherited or facts.nondeterministic:
            operation.nondeterministic = any(result.is_floating_point() for result in results)
            self.any_nondeterministic = True
        return (inherited or facts.selects) and decides(facts, operands, results)

    def _warn_of_unknown(self, op: Operator, results: list[Tensor]) -> None:
        if self.policy is not save_everything and any(t.nbytes > COPIED_BYTES for t in _ordinary(results)):
            self.memory.segment.warn(
                f"{op} keeps state, writes to its arguments or gave two results for one input. If it can be "
                "run again, declare it with tags=(torch.Tag.nondeterministic_seeded,)."
            )


def _may_change(buffers: Sequence[StorageState], operands: Sequence[Tensor], results: list[Tensor]) -> bool:
    """Whether a call reads what may change before backward, and its result is cheaper to store than that.

    That is a large buffer that it looks up, or a teacher's weight: one that meets data with gradients off.
    """
    if torch_modes.is_in_custom_function():
        return False
    for buffer, operand in zip(buffers, operands, strict=True):
        if buffer.is_parameter and not torch.is_grad_enabled():
            return any(other.is_activation for other in buffers)
        if buffer.is_activation or buffer.saved or buffer.is_parameter or operand.requires_grad:
            continue
        if not is_small(operand) and operand.nbytes > sum(t.nbytes for t in _ordinary(results)):
            return True
    return False


def _ordinary(found: object) -> list[Tensor]:
    return list(filter(is_ordinary, tensors_in(found)))
