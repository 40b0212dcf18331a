"""Custom Functions whose kernels work behind the dispatcher: Triton, C++ extensions, Inductor.

Their operators tell only part of what happened, so the whole `forward` becomes one operation that is run
again. Where running it again could differ or be noticed, its results are stored instead.
"""

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxstruct._compat import torch_autograd, torch_flags, torch_modes
from fxstruct._compat.torch_tensors import is_ordinary, is_parameter
from fxstruct._errors import ReplayError
from fxstruct._regions.operators import is_kernel_library
from fxstruct._regions.policy import SavePolicy, save_everything
from fxstruct._structure import ATOMS, listed_tensors, subclass
from fxstruct._structure.generators import HOST_GENERATORS, GeneratorStates, generators_of
from fxstruct._structure.reachable import Reachable
from fxstruct._tape.arguments import Arguments, protect_from_backward, version_of, with_storage
from fxstruct._tape.executor import OpCall
from fxstruct._tape.geometry import needing_grad
from fxstruct._tape.recorder import EncodedCall, Recorder
from fxstruct._tape.values import FROM_OUTSIDE, Operation, StorageState, clock, referent
from fxstruct._tape.writes import any_of

_calls: collections.Counter[str] = collections.Counter()
# By Function, its calls that changed a Python object. None after one that did not: it is watched no more.
_impure_calls = weakref.WeakKeyDictionary[type, int | None]()
_CHANGES_PYTHON = "changes a Python object."


def node_of(function: type, output: Any) -> Any:
    """The `ctx` of the call that returned `output`, if that call is part of a backward graph."""
    nodes = (tensor.grad_fn for tensor in listed_tensors(output))
    return next((node for node in nodes if torch_autograd.function_of(node) is function), None)


def _can_be_given_again(arg: object) -> bool:
    if type(arg) is list or type(arg) is tuple:
        return all(map(_can_be_given_again, arg))
    if isinstance(arg, Tensor):
        return type(arg) in (Tensor, nn.Parameter) and is_ordinary(arg) and not subclass.attributes(arg)
    return isinstance(arg, ATOMS)


# Elements that are compared when a Function is run again, and the relative difference that atomics may make.
RERUN_SAMPLE, RERUN_TOLERANCE = 64, 0.01


def _sample(tensor: Tensor) -> Tensor:
    """A few elements, spread over the tensor."""
    for dim, size in enumerate(tensor.shape):
        count = max(2, round(RERUN_SAMPLE ** (1 / tensor.dim())))
        tensor = torch.ops.aten.slice(tensor, dim, 0, size, max(1, size // count))
    return tensor.detach().to(torch.complex64 if tensor.is_complex() else torch.float32, copy=True)


def _resembles(result: Tensor, expected: Tensor) -> bool:
    """Whether a result and a sample differ by no more than the rounding of kernels that sum with atomics."""
    if (sample := _sample(result)).shape != expected.shape:
        return False
    tolerance = max(RERUN_TOLERANCE, 16 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0)
    scale = expected.nan_to_num(0, 0, 0).abs().mean()
    return not any_of((sample - expected).abs() > tolerance * (scale + expected.abs()))


class Rerun:
    """Calls a Function as forward did. The results are its outputs, then the tensors it saved."""

    def __init__(self, function: Any, tensors: list[Tensor], states: GeneratorStates, region: str) -> None:
        self.function, self.states, self.region = function, states, region
        self.needs_grad = [tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors]
        self.autocast = {
            kind: torch.get_autocast_dtype(kind)
            for kind in {"cpu", *(tensor.device.type for tensor in tensors)}
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        }
        self.flags = torch_flags.current()
        self.sample: Tensor | None = None

    def __repr__(self) -> str:
        return str(self.function.__name__)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Tensor]:
        needs_grad = iter(self.needs_grad)

        def attach(arg: Any) -> Any:
            if type(arg) in (list, tuple):
                return type(arg)(map(attach, arg))
            if not isinstance(arg, Tensor):
                return arg
            return needing_grad(arg) if next(needs_grad) else arg.detach()

        with contextlib.ExitStack() as contexts:
            contexts.enter_context(self.states.rewound())
            contexts.enter_context(torch_flags.restored(self.flags))
            contexts.enter_context(torch.enable_grad())
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t))
            for kind, dtype in self.autocast.items():
                contexts.enter_context(torch.autocast(kind, dtype))
            output = self.function.apply(*attach(args), **{name: attach(arg) for name, arg in kwargs.items()})
        node = node_of(self.function, output)
        results = [tensor.detach() for tensor in listed_tensors(output, node.saved_tensors if node else ())]
        if self.sample is not None and not _resembles(results[0], self.sample):
            raise ReplayError(
                f"In region {self.region!r}, {self} gave a different result when it was run again, so it "
                "depends on more than its arguments. Pass its results to fxstruct.keep()."
            )
        return results


def _is_made_of_kernels(function: type) -> bool:
    """Whether it is a kernel library's or a compiler's, and so behaves alike in like calls."""
    package = function.__module__.partition(".")[0]
    return is_kernel_library(package) or torch_autograd.is_compiled_function(function)


def is_trusted(function: type) -> bool:
    """Whether this is one of fxstruct's Functions, which bound their memory and write no argument."""
    return hasattr(function, "_fxstruct_opaque")


class TrustedCall:
    """One call of such a Function. Its operators are not recorded.

    Its results are stored, unless an executor would have them recomputed by the Function's `_fxstruct_rerun`.
    """

    def __init__(
        self, recorder: Recorder, function: Any, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        self.recorder, self.function, self.call = recorder, function, (args, kwargs)
        self.writes: list[StorageState] = []
        self.tensors = with_storage(listed_tensors(args, *kwargs.values()))
        self.buffers = list(map(recorder.memory.buffer_of, self.tensors))
        self.operation: Operation | None = None
        offer = getattr(function, "_fxstruct_rerun", None)
        if offer and recorder.executor is not None and recorder.policy is None and (rerun := offer(*args)):
            with torch_modes.below_autograd():
                encoded = EncodedCall(recorder.memory, listed_tensors(args), {})
            if encoded.ordinary and _can_be_given_again(encoded.tensors):
                flags = torch_flags.current()
                self.operation = Operation(function, rerun, encoded.args, {}, encoded.values, (), flags)
                self.operation.nondeterministic = recorder.any_nondeterministic = True
        recorder.memory.before_reading(self.buffers)

    def finish(self, outputs: list[Tensor], saved: list[Tensor]) -> None:
        recorder, results, save_policy = self.recorder, with_storage(outputs + saved), SavePolicy.SAVE
        with torch_modes.below_autograd():
            recorder.memory.after_reading(self.buffers, self.tensors)
            if recorder.executor is not None:
                call = OpCall(self.function, *self.call, self.tensors, results, [], bool(self.operation))
                save_policy = recorder.executor.ran(call)
            recorder.note_results(None if save_policy else self.operation, save_policy, results, (), ())


class FunctionCall:
    """Watches one call of a custom Function, from before it runs until after.

    `has_hooks` says that the recording will see the Function's backward unpack what it saved.
    """

    def __init__(
        self,
        recorder: Recorder,
        function: Any,
        args: Sequence[object],
        kwargs: dict[str, object],
        has_hooks: bool,
    ) -> None:
        self.recorder, self.function, self.call = recorder, function, (args, kwargs)
        memory = recorder.memory
        self.plain = _can_be_given_again([args, *kwargs.values()])
        learns = has_hooks and _is_made_of_kernels(function)
        with torch_modes.below_autograd():
            self.arguments = Arguments(memory, function, [args, *kwargs.items()], learns)
            # As with an operator, what is written to a tensor that a plan stores is stored with it.
            self.is_stored = recorder.executor is not None and self.arguments.overwrites_unread()
            self.encoded = EncodedCall(memory, *((args, kwargs) if self.plain else ((), {})))
            self.arguments.prepare(preserves=not self.is_stored)
        self.is_opaque = bool(self.arguments.known and self.arguments.known.is_opaque)
        tensors = self.encoded.tensors
        self.escaped_before = any(buffer.escaped for buffer in self.encoded.buffers)
        self.versions = list(map(version_of, tensors))
        self.start, self.effects = next(clock), recorder.effects
        self.writes: list[StorageState] = []
        is_pure = _impure_calls.get(function, 0) is None or _is_made_of_kernels(function)
        self.state = None if is_pure else Reachable(forward=function.forward)
        own = self.state.generators if self.state else ()
        self.host_randomness = GeneratorStates({*HOST_GENERATORS.values(), *own})
        generators = generators_of(tensor.device for tensor in tensors)
        name = memory.segment.name
        self.rerun = Rerun(function, tensors, GeneratorStates(generators), name) if generators else None

    def finish(self, outputs: list[Tensor], saved: list[Tensor]) -> Callable[[], None] | None:
        """Replace the recorded operators by one operation, if they missed part of the work.

        Returns what to call just before the Function's backward, if anything.
        """
        memory, arguments, results = self.recorder.memory, self.arguments, outputs + saved
        with torch_modes.below_autograd():
            self.is_opaque |= arguments.take_back(outputs) and self.plain
        found = list(map(memory.find, with_storage(results)))
        if not (self.is_opaque or any(buffer is None or buffer.escaped for buffer in found)):
            _impure_calls[self.function] = None  # its operators are replayed, and its Python is not
        else:
            if obstacle := self._obstacle(results):
                # A first call may fill a cache.
                if obstacle != _CHANGES_PYTHON or _impure_calls[self.function] != 1:
                    name = self.function.__name__
                    memory.segment.warn(f"{name} runs a kernel outside the dispatcher and {obstacle}")
                self._ask_executor(results, [], repeatable=False)
            else:
                self._add_operation(results, found)
            self.is_opaque = not obstacle
            if self.recorder.executor is not None:
                self.recorder.executor.recorded()
        arguments.learn(self.is_opaque)
        return functools.partial(protect_from_backward, arguments.only_read) if arguments.only_read else None

    def _obstacle(self, results: list[Tensor]) -> str | None:
        """Return why the Function cannot be run again, or None if it can."""
        encoded = self.encoded
        if not self.plain or not _can_be_given_again(results) or self.escaped_before or self.rerun is None:
            return "takes or returns more than plain tensors and numbers."
        given = set(map(id, encoded.buffers))
        # A write to a tensor that is not a copy would be made twice.
        operands = zip(encoded.tensors, self.versions, encoded.buffers, encoded.values, strict=True)
        writes_operand = any(
            version_of(tensor) != version and (is_parameter(tensor) or not value.held.is_copy)
            for tensor, version, buffer, value in operands
            if not buffer.is_activation and value.held is not None
        )
        writes_other = any(buffer.born < self.start and id(buffer) not in given for buffer in self.writes)
        if writes_operand or writes_other or self.recorder.effects != self.effects:
            return "has side effects."
        if self.host_randomness.moved():
            return "draws from Python's or NumPy's generator."
        if self.state and any(place.changed_keys() for place in self.state.places):
            _impure_calls[self.function] = (_impure_calls.get(self.function) or 0) + 1
            return _CHANGES_PYTHON
        _impure_calls[self.function] = None
        return None

    def _ask_executor(self, results: list[Tensor], written: list[Tensor], repeatable: bool) -> SavePolicy:
        executor = self.recorder.executor
        if executor is None:
            return SavePolicy.RECOMPUTE
        reads, results = self.encoded.tensors, with_storage(results)
        return executor.ran(OpCall(self.function, *self.call, reads, results, written, repeatable))

    def _add_operation(self, results: list[Tensor], found: list[StorageState | None]) -> None:
        """Record the whole call as one operation that makes its results and rewrites what it touched."""
        recorder, encoded, rerun = self.recorder, self.encoded, self.rerun
        memory = recorder.memory
        assert rerun is not None
        touched, written = [], []
        for index, (buffer, value) in enumerate(zip(encoded.buffers, encoded.values, strict=True)):
            if buffer.is_activation and value is not buffer.value and value is not referent(buffer.kept):
                touched.append(index)
            elif value.held is not None and value.held.is_copy:
                written.append(index)  # for all we know; the replay must not spoil the copy
        operands = [encoded.operands[index] for index in (*touched, *written)]
        operation = Operation(rerun, rerun, encoded.args, encoded.kwargs, encoded.values, operands)
        operation.nondeterministic = recorder.any_nondeterministic = True
        stored = self.is_stored or recorder.policy is save_everything
        stored |= recorder.executor is not None and _is_fused_loss(encoded.tensors, results)
        save_policy = self._ask_executor(results, [encoded.tensors[index] for index in touched], not stored)
        save_policy = max(save_policy, SavePolicy(stored))
        for index, (tensor, state) in enumerate(zip(results, found, strict=True)):
            if state is not None and state.born <= self.start:
                continue
            # An integer result may be a decision that a last bit could flip.
            exact = not save_policy and (tensor.is_floating_point() or tensor.is_complex())
            if state is None:
                state = memory.add_result(tensor, operation if exact else None, index)
            elif exact:
                memory.rewrite(state, tensor, operation, index)
            else:
                state.escaped = False
            if state is not None and save_policy is SavePolicy.OFFLOAD:
                memory.store(state, save_policy, tensor)
        for index, position in enumerate(touched, len(results)):
            tensor, buffer = encoded.tensors[position], encoded.buffers[position]
            if save_policy or (buffer.born == FROM_OUTSIDE and buffer.saved):
                buffer.escaped = False
            else:
                memory.rewrite(buffer, tensor, operation, index)
        if results and not save_policy and _is_checked(self.function, results[0]):
            rerun.sample = _sample(results[0])


def _is_fused_loss(tensors: list[Tensor], results: list[Tensor]) -> bool:
    """Whether a call multiplies by a weight and gives a loss. Backward starts there, so no rerun pays."""
    return bool(results) and results[0].dim() < 2 and any(t.dim() > 1 and is_parameter(t) for t in tensors)


# Calls. The comparison waits for a GPU, so there it is made at first, and then with a prime period.
RERUN_FIRST_CHECKS, RERUN_CHECK_PERIOD = 32, 101


def _is_checked(function: type, result: Tensor) -> bool:
    _calls[function.__qualname__] += 1
    count = _calls[function.__qualname__]
    return result.is_cpu or count <= RERUN_FIRST_CHECKS or not count % RERUN_CHECK_PERIOD
