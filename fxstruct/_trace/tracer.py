"""Running a model once on real tensors, and writing down its torch calls.

The calls are those that Python makes, such as `F.linear`, above autograd and above subclasses. A
custom Function is one call. So the graph keeps custom backward formulas, tensor hooks and overrides.
"""

import contextlib
import functools
import itertools
import linecache
import operator
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from fxstruct._compat import torch_autograd, torch_modes, torch_ops, torch_tensors, torch_tracing
from fxstruct._compat.patches import SharedPatch, holding, intercepting_functions, overriding
from fxstruct._context import context
from fxstruct._errors import users_line
from fxstruct._regions.label import CALLS_KEY, Region, RegionCall
from fxstruct._structure import flatten, tensors_in
from fxstruct._tape import calling, modes, operators
from fxstruct._trace import ambient, nodes
from fxstruct._trace.builder import Builder, refusal, user_frame
from fxstruct._trace.effects import note_effect

_READS_NUMBER = frozenset({"item", "tolist", "__bool__", "__int__", "__float__", "__index__"})
_READS_DATA = frozenset({
    "numpy", "data_ptr", "untyped_storage", "storage", "equal", "allclose", "is_nonzero",
    "__complex__", "__array__", "__contains__", "__dlpack__", "__repr__", "__format__",
})  # fmt: skip
_READS_SIZE = frozenset(
    {"shape", "size", "numel", "nelement", "nbytes", "stride", "__len__", "unbind", "split"}
)
# What the guards do not compare. The graph checks each answer when it runs.
_READS_STATE = frozenset({"is_leaf", "storage_offset", "is_conj", "is_neg", "is_inference", "is_coalesced"})


def recording() -> "Tracer | None":
    """This thread's tracer, unless it is inside a call that it has already written down."""
    tracer = context.tracer
    return None if tracer is None or tracer.busy else tracer


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Hide the body from this thread's tracer, if there is one."""
    if tracer := recording():
        tracer.busy = True
    try:
        yield
    finally:
        if tracer:
            tracer.busy = False


class _Dispatch(torch_modes.QuietMode):
    """Sees what the torch calls do not show: sizes that depend on data, and calls of extensions."""

    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = self.tracer
        if not tracer.busy and op.namespace != "profiler" and not _makes_an_object(op, args):
            raise refusal(f"code outside a custom autograd Function calls {op} directly ({users_line()})")
        if torch.Tag.dynamic_output_shape in getattr(op, "tags", ()):
            masked = any(index.dtype is torch.bool for index in tensors_in(args[1:]))
            tracer.sizes_depend_on_data |= masked or op.overloadpacket is not torch.ops.aten.index
        with torch_tensors.no_torch_function():
            tracer.has_effect |= _has_effect(op, args, kwargs or {}, tracer.temporaries)
        result = op(*args, **kwargs or {})
        is_operator = isinstance(op, torch_ops.OpOverload)
        if tracer.busy and is_operator and not (op.is_view or torch_ops.schema(op).is_mutable):
            with torch_tensors.no_torch_function():
                for tensor in tensors_in(result):
                    tracer.builder.note_made(tensor)
                    tracer.temporaries.add(_memory_of(tensor))
        return result


def _has_effect(op: Any, args: Any, kwargs: Any, temporaries: set[int]) -> bool:
    """Whether this operator draws random numbers, or writes to memory from before the torch call."""
    facts = operators.facts_of(op)
    draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    if facts.has_effects or (draws and operators.draws(facts, args, kwargs)):
        return True
    return not temporaries.issuperset(map(_memory_of, operators.written_tensors(facts, args, kwargs)))


def _memory_of(tensor: Tensor) -> int:
    return torch_tensors.storage_key(tensor) if torch_tensors.is_ordinary(tensor) else id(tensor)


def _makes_an_object(op: Any, args: Any) -> bool:
    """Constructors such as `Parameter(...)` run these, and compute nothing."""
    aten = torch.ops.aten
    is_empty = op is aten.empty.memory_format and list(args[0]) == [0]
    return is_empty or op in (aten.detach.default, aten.lift_fresh.default)


class Tracer(TorchFunctionMode):
    def __init__(self, builder: Builder, selected: set[nn.Module], leaves: set[nn.Module]) -> None:
        super().__init__()
        self.builder, self.selected, self.leaves = builder, selected, leaves
        self.busy = False  # inside a call that is already being recorded
        self.has_effect, self.temporaries = False, set[int]()  # of that call, and the memory that it has made
        self.sizes_depend_on_data = False
        self._settings = ambient.current()
        self._random_state = torch.get_rng_state()
        self._in_functorch = torch_modes.functorch_is_active()
        self.modules: list[tuple[str, nn.Module]] = []
        self._calls: list[RegionCall] = []
        self._stock_calls: dict[Any, RegionCall] = {}
        self.numbers = itertools.count()
        self._hooks: Any = None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        self._hooks = torch_autograd.top_hooks(False)
        with (
            context.setting(tracer=self, observer=self),
            register_module_forward_pre_hook(_enter_module),
            register_module_forward_hook(_leave_module, always_call=True),
            torch.compiler.set_stance("force_eager"),
            holding(_AS_SUBCLASS, _NEW_CONTEXT, *([_CALL_LEAVES] if self.leaves else [])),
            intercepting_functions(self.call_function),
            modes.stacked([_Dispatch(self), *torch_modes.dispatch_modes()]),
            self,
        ):
            yield
        self._prepare()
        self.builder.meta = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if self.busy or name == "_set_grad_enabled" or str(function).startswith("profiler."):
            return function(*args, **kwargs)
        if name in ("__get__", "__set__"):
            owner = function.__self__
            attribute = getattr(owner, "__name__", None) or owner.fget.__name__
            target = getattr if name == "__get__" else setattr
            call = "call_function", target, (args[0], attribute, *args[1:])
            return self.record(attribute, function, args, kwargs, call)
        if args and isinstance(args[0], Tensor) and getattr(type(args[0]), name, None) is function:
            # The in-place operators are written `a += b` in generated code, which would hide the call.
            plain = name.startswith("__") and not name.startswith("__i") and getattr(operator, name, None)
            form = ("call_function", plain, args) if plain else ("call_method", name, args)
        elif _is_importable(function):
            form = ("call_function", function, args)
        else:
            form = ("call_function", nodes.invoke, (function, *args))
        return self.record(name, function, args, kwargs, form)

    def call_function(self, function: type, apply: Callable[..., object], args: Any, kwargs: Any) -> object:
        """A custom Function is one node."""
        if self.busy:
            return apply(*args, **kwargs)
        form = "call_function", nodes.apply_function, (function, *args)
        return self.record("apply", apply, args, kwargs, form)

    def record(
        self, name: str, run: Callable[..., Any], args: Any, kwargs: Any, form: tuple[str, Any, Any]
    ) -> Any:
        """Make a call, and add it to the graph unless it only asks for metadata."""
        builder = self.builder
        self.busy = True
        try:
            with torch_tensors.no_torch_function():
                checked = name in _READS_NUMBER and builder.is_fixed(args[0])
                if not checked and name in _READS_NUMBER | _READS_DATA:
                    raise refusal(
                        f"Python reads a tensor's data with {name} ({users_line()}){_reader_hint()}"
                    )
                checked |= name in _READS_STATE and builder.is_traced(args[0])
                # The stock checkpoint looks at the node of an empty tensor of its own.
                if name == "grad_fn" and args[0].grad_fn is not None and args[0].numel():
                    raise refusal(
                        "Python uses a tensor's autograd node, as backward hooks on modules do "
                        f"({users_line()})"
                    )
                self._prepare()
                operands = builder.arguments(form[2], kwargs)
                if self.sizes_depend_on_data and name in _READS_SIZE and builder.is_traced(args[0]):
                    builder.act(nodes.expect_size, args[0], args[0].shape, users_line())
            self.has_effect, self.temporaries = False, set()
            result = run(*args, **kwargs)
            with torch_tensors.no_torch_function():
                self._random_state = torch.get_rng_state()
                if checked or (name in ("grad", "grad_fn") and form[1] is getattr and result is None):
                    read = builder.add(form[0], form[1], *operands)
                    builder.act(nodes.expect_value, read, result, users_line())
                acts = form[1] is not getattr and (result is None or name in ("apply", "register_hook"))
                if acts or flatten(result)[0]:
                    is_constructor = run in torch_tracing.device_constructors()
                    if is_constructor and isinstance(result, Tensor) and _has_default_device():
                        operands[1]["device"] = result.device
                    node = builder.add(form[0], form[1], *operands)
                    if acts or self.has_effect or (name.endswith("_") and not name.endswith("__")):
                        note_effect(node)
                    builder.bind(result, node, check=name == "apply" and result is not None)
            return result
        finally:
            self.busy = False

    def _prepare(self) -> None:
        """Before a call: refuse what Python has done that a graph cannot, and record changed settings."""
        if torch_modes.functorch_is_active() and not self._in_functorch:
            raise refusal(f"it calls a torch.func transform ({users_line()})")
        if not torch.equal(self._random_state, torch.get_rng_state()):
            raise refusal(f"it seeds or restores the random generator before {users_line()}")
        calls = list(self._calls)
        hooks = torch_autograd.top_hooks(False)
        if hooks is not None and hooks != self._hooks:
            if not torch_autograd.is_stock_checkpoint_hook(hooks[0]):
                raise refusal(f"it installs saved-tensor hooks around {users_line()}")
            calls.append(self._stock_calls.setdefault(hooks[0], RegionCall(Region("checkpoint"))))
        paths = self.builder.paths
        stack = {key: (paths[module], type(module)) for key, module in self.modules if module in paths}
        file, line = user_frame()
        source = f'  File "{file}", line {line}, in forward\n    {linecache.getline(file, line).strip()}\n'
        self.builder.meta = {"nn_module_stack": stack, "stack_trace": source, CALLS_KEY: tuple(calls)}
        settings = ambient.current()
        for setter, arguments in ambient.changes(self._settings, settings):
            self.builder.act(setter, *arguments)
        self._settings = settings

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # A module that the transform's own selectors name becomes a region through them.
        module = self.modules[-1][1] if self.modules else None
        if self.busy or (module in self.selected and args and args[0] is module and not region.kept_ops):
            return function(*args, **kwargs)
        self._calls.append(RegionCall(region))
        try:
            return function(*args, **kwargs)
        finally:
            self._calls.pop()

    def keep(self, tensor: Tensor) -> None:
        if not self.busy:
            self.record("keep", lambda _: None, (tensor,), {}, ("call_function", calling.keep, (tensor,)))


def _enter_module(module: nn.Module, args: Any) -> None:
    if tracer := context.tracer:
        tracer.modules.append((f"call{next(tracer.numbers)}", module))


def _leave_module(module: nn.Module, args: Any, output: Any) -> None:
    if (tracer := context.tracer) and tracer.modules and tracer.modules[-1][1] is module:
        tracer.modules.pop()


def _call_leaf(_: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A layer that is not traced into is one node."""
    # Dynamo may trace this inside a leaf, and cannot guard on the context.
    tracer = None if torch.compiler.is_dynamo_compiling() else recording()
    if tracer is None or args[0] not in tracer.leaves:
        return own(*args, **kwargs)
    _enter_module(layer := args[0], args)
    form = ("call_module", tracer.builder.attribute_path(layer), args[1:])
    is_torchs = type(layer).__module__.startswith("torch.nn.")
    run = own if is_torchs else functools.partial(_unwatched, own)
    result = tracer.record("forward", run, args, kwargs, form)
    _leave_module(layer, args, result)
    return result


def _unwatched(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Let compiled code run as it was compiled. It may have any effect."""
    assert context.tracer is not None
    context.tracer.has_effect = True
    with torch.compiler.set_stance("default"), torch_modes.only_function_modes([]), modes.stacked([]):
        return call(*args, **kwargs)


_CALL_LEAVES = overriding(nn.Module, "__call__", _call_leaf)


def _recording_as_subclass(original: Any) -> Any:
    """`as_subclass` is the one way to make a differentiable tensor that no mode sees."""

    def as_subclass(tensor: Tensor, cls: type[Tensor]) -> Any:
        if (tracer := recording()) is None:
            return original(tensor, cls)
        form = "call_method", "as_subclass", (tensor, cls)
        return tracer.record("as_subclass", original, (tensor, cls), {}, form)

    return as_subclass


_AS_SUBCLASS = SharedPatch(lambda: Tensor, "as_subclass", _recording_as_subclass)


def _refusing_unseen_functions(original: Any) -> Any:
    """Tracing through a custom Function that was not intercepted would lose its backward."""

    def start(ctx: Any) -> None:
        if recording() is not None:
            raise refusal(
                f"it calls {type(ctx).__name__.removesuffix('Backward')} through an alias of its apply, "
                f"which this release of torch hides ({users_line()}; call .apply on the class instead)"
            )

    return start


_NEW_CONTEXT = SharedPatch(lambda: BackwardCFunction, "__init__", _refusing_unseen_functions)


def _reader_hint() -> str:
    """Name the library function that does the reading, and the switch that turns it off."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributions"):
            return ", as torch.distributions does to check its arguments unless you pass validate_args=False"
    return ""


def _has_default_device() -> bool:
    return any(isinstance(mode, torch_tracing.DeviceContext) for mode in torch_modes.function_modes())


def _is_importable(function: Any) -> bool:
    """Whether generated code can spell `function` by its name."""
    name = getattr(function, "__name__", "")
    homes = (torch, torch.nn.functional, torch.autograd)
    return torch_ops.is_operator(function) or any(getattr(home, name, None) is function for home in homes)
