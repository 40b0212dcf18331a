"""The one module that knows torch's private names.

Each name is looked up when it is first used. On a release that has dropped one, only the feature
that needs it fails, and with an error that says so.
"""

import contextlib
import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from fxstruct._errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

TESTED_RELEASES = "2.11, 2.13 and 2.16"

_NAMES = {
    "structures": {
        "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
        "no_torch_function": "torch._C:DisableTorchFunction",
        "pytree_nodes": "torch.utils._pytree:SUPPORTED_NODES",
        "tree_leaves": "torch.utils._pytree:tree_leaves",
        "tree_map_only": "torch.utils._pytree:tree_map_only",
        "make_wrapper": "torch:Tensor._make_wrapper_subclass",
        "data_address": "torch._C:_data_address",
        "OpOverload": "torch._ops:OpOverload",
        "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    },
    "eager regions": {
        "lazy_clone": "torch:_lazy_clone",
        "is_copy_on_write": "torch._C:_is_cow_tensor",
        "is_zero_tensor": "torch:_is_zerotensor",
        "no_python_dispatch": "torch._C:_DisableTorchDispatch",
        "no_functorch": "torch._C:_DisableFuncTorch",
        "no_autocast": "torch._C:_DisableAutocast",
        "functorch_is_active": "torch._C:_are_functorch_transforms_active",
        "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
        "push_dispatch_mode": "torch.utils._python_dispatch:_push_mode",
        "pop_dispatch_mode": "torch.utils._python_dispatch:_pop_mode",
        "autograd_c": "torch._C._autograd:",
        "top_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
        "push_hooks": "torch._C._autograd:_push_saved_tensors_default_hooks",
        "pop_hooks": "torch._C._autograd:_pop_saved_tensors_default_hooks",
        "hooks_are_allowed": "torch._C._autograd:_saved_tensors_hooks_is_enabled",
        "backward_keeps_graph": "torch._C._autograd:_get_current_graph_task_keep_graph",
        "current_autograd_node": "torch._C:_current_autograd_node",
        "FunctionBase": "torch.autograd.function:_SingleLevelFunction",
        "effect_of": "torch._higher_order_ops.effects:_get_effect",
        "eval_frame": "torch._dynamo.eval_frame:",
    },
    "regions under torch.compile": {
        "allow_side_effects": "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
        "checkpoint_op": "torch._higher_order_ops.wrap:tag_activation_checkpoint",
        "comptime": "torch._dynamo.comptime:comptime",
        "function_modes": "torch.overrides:_get_current_function_mode_stack",
        "push_function_mode": "torch._C:_push_on_torch_function_stack",
        "pop_function_mode": "torch._C:_pop_torch_function_stack",
        "from_functional": "torch._functorch._aot_autograd.functional_utils:from_fun",
    },
    "the backend": {
        "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
        "dynamo_config": "torch._dynamo.config:",
        "functorch_config": "torch._functorch.config:",
        "eliminate_common_subexpressions": "torch._functorch.compile_utils:fx_graph_cse",
        "extract_halves": "torch._functorch.partitioners:_extract_fwd_bwd_modules",
        "must_be_in_backward": "torch._functorch.partitioners:_must_be_in_backward",
        "is_backward_state": "torch._functorch.partitioners:_is_backward_state",
        "lazy_graph_module": "torch.fx._lazy_graph_module:_make_graph_module",
        "is_tangent": "torch._functorch.partitioners:_is_tangent",
        "run_and_save_rng_state": "torch._prims.rng_prims:run_and_save_rng_state",
        "run_with_rng_state": "torch._prims.rng_prims:run_with_rng_state",
        "TracingContext": "torch._guards:TracingContext",
        "tracing": "torch._guards:tracing",
        "compile_lock": "torch._dynamo.convert_frame:compile_lock",
        "aot_compiler": "torch._functorch._aot_autograd.graph_compile:",
        "BoxedCodeGen": "torch.fx.graph:_BoxedCodeGen",
        "no_modes": "torch.utils._python_dispatch:_disable_current_modes",
        "is_fake": "torch._subclasses.fake_tensor:is_fake",
        "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
        "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
        "unset_fake_mode": "torch._subclasses.fake_tensor:unset_fake_temporarily",
        "autograd_engine": "torch.autograd:Variable._execution_engine",
        "maybe_mark_dynamic": "torch._dynamo:maybe_mark_dynamic",
        "ShapeEnv": "torch.fx.experimental.symbolic_shapes:ShapeEnv",
        "fake_tensors": "torch._subclasses.fake_tensor:",
    },
    'compiler="inductor"': {
        "compile_fx": "torch._inductor.compile_fx:compile_fx",
        "compile_fx_inner": "torch._inductor.compile_fx:compile_fx_inner",
        "inductor_config": "torch._inductor.config:",
        "inductor_mode_options": "torch._inductor:list_mode_options",
        "inductor_ir": "torch._inductor.ir:",
        "inductor_state": "torch._inductor.virtualized:V",
        "inductor_lowering": "torch._inductor.lowering:",
        "GraphLowering": "torch._inductor.graph:GraphLowering",
        "InductorChoices": "torch._inductor.choices:InductorChoices",
        "CustomPartitionerFn": "torch._inductor.custom_graph_pass:CustomPartitionerFn",
    },
    "transform": {
        "is_functorch_wrapper": "torch._C._functorch:is_functorch_wrapped_tensor",
        "device_constructors": "torch.utils._device:_device_constructors",
        "compiler_api": "torch.compiler:",
        "set_version": "torch._C._autograd:_unsafe_set_version_counter",
        "sdpa_backends": "torch.nn.attention:_cur_sdpa_kernel_backends",
        "set_sdpa_backends": "torch.nn.attention:_sdpa_kernel",
        "DeviceContext": "torch.utils._device:DeviceContext",
    },
}
_HOMES = {name: (feature, path) for feature, names in _NAMES.items() for name, path in names.items()}
_this = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(name)
    feature, path = _HOMES[name]
    module, _, attribute = path.partition(":")
    try:
        found = sys.modules.get(module) or importlib.import_module(module)
        found = operator.attrgetter(attribute)(found) if attribute else found
    except (ImportError, AttributeError) as error:
        raise Error(
            f"fxstruct needs {module}.{attribute} for {feature}, and torch {torch.__version__} does not "
            f"have it. Install one of the tested releases: {TESTED_RELEASES}."
        ) from error
    globals()[name] = found
    return found


# Tensors

version: Callable[[Tensor], int] = operator.attrgetter("_version")
view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
_NO_DISPATCH = Tensor.__torch_dispatch__


def defines_dispatch(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not _NO_DISPATCH


def hollow(cls: type[Tensor], size: Any, stride: Any, offset: int, dtype: Any, device: Any) -> Any:
    """An instance of a wrapper subclass with no data and no attributes."""
    return _this.make_wrapper(cls, size, stride, offset, dtype=dtype, device=device)


def storage_key(tensor: Tensor) -> int:
    """Equal for tensors, fake ones included, that share memory."""
    return int(tensor.untyped_storage()._cdata)


def pytree_codec(cls: type) -> tuple[Any, Any] | None:
    entry = _this.pytree_nodes.get(cls)
    return (entry.flatten_fn, entry.unflatten_fn) if entry else None


# Operators

schema: Callable[[Any], Any] = operator.attrgetter("_schema")
# The arguments that these operators write, though their schemas do not say so.
UNDECLARED_WRITES = {
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), ("dropout_state",)),
    **dict.fromkeys((
        "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
        "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
    ), ("running_mean", "running_var")),
}  # fmt: skip
_COMMUNICATION = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem", "fsdp")


def is_operator(obj: object) -> bool:
    return isinstance(obj, (_this.OpOverload, _this.OpOverloadPacket))


def has_effects(op: Any) -> bool:
    """Whether running `op` a second time could be seen from outside: collectives, prints, streams."""
    if op.namespace in (*_COMMUNICATION, "profiler", "streams") or op is torch.ops.aten.record_stream.default:
        return True
    return not op.__name__.startswith("_linalg") and _this.effect_of(op) is not None


# Autograd


def is_stock_checkpoint_hook(pack: Any) -> bool:
    return getattr(pack, "__qualname__", "").startswith(("_checkpoint_hook.", "_recomputation_hook."))


@functools.cache
def owner_of_apply() -> Any:
    """The class to patch so as to see calls of custom Functions.

    Where `Function.apply` is Python, it calls its base's, and so even `f = MyFunction.apply` from long
    ago is seen. On torch 2.16 it is native, and such an alias cannot be intercepted.
    """
    top = torch.autograd.Function
    return _this.FunctionBase if isinstance(vars(top)["apply"], classmethod) else top


def is_compiled_function(cls: type) -> bool:
    return hasattr(cls, "_aot_id")


def backward_roots(thread: int) -> list[Any]:
    """The nodes that `thread` started the running backward from. The engine itself will not say."""
    frame: Any = sys._current_frames().get(thread)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    outputs = frame.f_locals.get("t_outputs", ()) if frame is not None else ()
    return [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]


def frees_tangents() -> bool:
    """Whether a compiled backward can free the gradients it is given before it returns."""
    return hasattr(torch.autograd.Function, "boxed_grads_call")


def function_of(node: Any) -> type | None:
    """The custom Function that made an autograd node."""
    return getattr(node, "_forward_cls", None)


raw_saved_tensors: Callable[[Any], Any] = operator.attrgetter("_raw_saved_tensors")
gradient_layouts: Callable[[Any], Any] = operator.attrgetter("_input_metadata")
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
FIND_DONATED = "collect_bw_donated_buffer_idxs"
DISABLE_HOOKS, ENABLE_HOOKS = "_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"


def shards_parameters() -> bool:
    """Whether an engine that frees parameters between forward and backward is at work."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", None)
    return bool(states) or "deepspeed" in sys.modules


def is_flat_parameter(tensor: Tensor) -> bool:
    return hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")


# Modules

MODULE_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set")
STATE_DICT_HOOKS = (
    "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks",
)  # fmt: skip
TENSOR_AND_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
children_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")


def is_bookkeeping(name: str) -> bool:
    """Whether a module's attribute of this name has no bearing on what its forward computes."""
    return name in STATE_DICT_HOOKS or name.startswith(
        ("_fxstruct", "_compiled_call_impl", "_non_persistent", "_forward_hooks_", "_forward_pre_hooks_")
    )


def uncompiled(module: nn.Module) -> nn.Module:
    """`module` without the wrapper that `torch.compile` put around it."""
    inner: nn.Module = vars(module).get("_modules", {}).get("_orig_mod", module)
    return inner


def forget_compilation(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop("_compiled_call_impl", None)


# Dynamo and Inductor


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, with its type kept."""
    return cast(Function, torch.compiler.disable(function))


def hide_from_dynamo(*functions: Any) -> None:
    """Like `torch.compiler.disable`, at no cost for each call."""
    frames = _this.eval_frame
    skip = frames.FrameExecStrategy(frames.FrameAction.SKIP, frames.FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def subgraph_and_local(context: Any, node: fx.Node, name: str) -> tuple[fx.GraphModule, Any]:
    """Within `comptime`: the body of a higher-order call, and the object that a local variable holds."""
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    body = translator.output.nn_modules[node.all_input_nodes[0].target]
    return body, context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value


def is_tracing() -> bool:
    """Whether one of torch's own dispatch modes is active: fake, proxy or functional."""
    return any(mode.is_infra_mode() for mode in _this.dispatch_modes())


def is_exporting() -> bool:
    """On torch 2.11, Dynamo takes the public function for true in every compile."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


@contextlib.contextmanager
def claiming_to_compile() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, so that libraries skip their checks on data."""
    if not hasattr(torch.compiler, "_is_compiling_flag"):
        with _this.compiler_api._compile_session_context():
            yield
        return
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def boxed(function: Any) -> Any:
    """Declare that `function` takes its arguments as one list, which it may empty."""
    function._boxed_call = True
    return function


def as_lowering(function: Any, example: Callable[..., Tensor] | None = None) -> Any:
    """Declare that Inductor calls `function` on an IR value. `example` describes a result that differs."""
    function._inductor_lowering_function = True
    function._inductor_lowering_output_metadata_fn = example
    function._inductor_lowering_output_metadata_is_input = None if example else 0
    return function


def prefers_channels_last(graph: fx.Graph) -> bool:
    """Whether Inductor will convert the operands of every convolution in this graph."""
    return bool(_this.GraphLowering.decide_layout_opt(graph.owning_module, is_inference=False))


def boxed_copy(graph: fx.Graph) -> fx.Graph:
    """A copy of `graph` whose code takes one list of arguments, and empties it."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    copy.set_codegen(_this.BoxedCodeGen())
    return copy


def is_ordering_only(dependency: Any) -> bool:
    return type(dependency).__name__ == "WeakDep" and getattr(dependency, "is_fake", False)


def report_output_strides(lowering: Any) -> None:
    """Tell AOTAutograd the layouts that a forward gives its saved tensors, as a full compile would."""
    reported = _this.TracingContext.get().output_strides
    for output in lowering.graph_outputs if reported is not None else ():
        strides = (
            output.get_stride()
            if isinstance(output, _this.inductor_ir.IRNode) and output.has_tensor_output()
            else None
        )
        reported.append(
            None
            if strides is None
            else tuple(int(sympy.sympify(s).xreplace(size_hints(lowering._shape_env))) for s in strides)
        )


def as_fakes(context: Any, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's example inputs as AOTAutograd will see them, with their dynamic dimensions."""

    def fake(value: Any) -> Any:
        if (
            not isinstance(value, Tensor)
            or _this.fake_tensors.maybe_get_fake_mode(value) is context.fake_mode
        ):
            return value
        known = context.tensor_to_context.get(value)
        source = known.tensor_source if known else None
        return context.fake_mode.from_tensor(
            value, static_shapes=known is None, symbolic_context=known, source=source, trace=False
        )

    return [fake(value) for value in inputs]


@contextlib.contextmanager
def resumed_compilation(context: Any) -> Iterator[None]:
    """Compile again under the tracing context of a frame that Dynamo has finished with."""
    shape_env = context.fake_mode.shape_env
    frozen = shape_env.frozen
    with _this.compile_lock, _this.tracing(context), _this.no_modes(), torch.random.fork_rng(devices=[]):
        try:
            shape_env.frozen = False
            yield
        finally:
            shape_env.frozen = frozen


@contextlib.contextmanager
def compiling_apart(backend: Any) -> Iterator[Callable[..., Any]]:
    """`torch.compile` that neither uses up nor is stopped by the recompiles that the user is allowed."""
    isolated = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: dict[str, Any] = {"isolate_recompiles": True} if isolated else {}
    with _this.dynamo_config.patch(
        automatic_dynamic_shapes=False, recompile_limit=256, accumulated_recompile_limit=4096
    ):
        yield functools.partial(torch.compile, backend=backend, **options)


def data_dependent_errors() -> tuple[type[Exception], ...]:
    fakes = _this.fake_tensors
    return fakes.DataDependentOutputException, fakes.DynamicOutputShapeException, GuardOnDataDependentSymNode


def return_unchanged(graph: fx.Graph) -> None:
    """Stop an exported graph's generated code from unflattening what the graph returns."""
    codegen: Any = graph._codegen
    if hasattr(codegen, "pytree_info"):
        codegen.pytree_info = codegen.pytree_info._replace(out_spec=None)


def size_hints(shape_env: Any) -> dict[sympy.Symbol, Any]:
    hints = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return {symbol: int(hint) for symbol, hint in hints.items() if symbol.is_integer and hint.is_number}


def data_dependent_sizes(shape_env: Any) -> dict[sympy.Symbol, int | None]:
    """The sizes that only the data settles, each with its upper bound if it has one."""
    return {
        symbol: int(bounds.upper)
        if isinstance(bounds.upper, sympy.Integer) and bounds.upper < 2**40
        else None
        for symbol, bounds in shape_env.var_to_range.items()
        if shape_env.is_unbacked_symint(symbol)
    }


def with_random_values_as_traced(module: fx.GraphModule, inputs: Sequence[Any], run: Any) -> Any:
    """Dynamo traces Python's random draws as float32 and passes float64, which Inductor misreads."""
    placeholders = module.graph.find_nodes(op="placeholder")
    dtypes = {
        i: inputs[i].dtype for i, node in enumerate(placeholders) if node.name.startswith("random_value_")
    }

    def call(*args: Any) -> Any:
        return run(*(arg.to(dtypes[i]) if i in dtypes else arg for i, arg in enumerate(args)))

    return call if dtypes else run


def without_alias_checks(run: Callable[..., Any]) -> Callable[..., Any]:
    """Before torch 2.16, a first-call check of custom operators fails on `__torch_function__` subclasses."""

    def call(*args: Any) -> Any:
        with _this.functorch_config.patch(check_custom_op_aliasing=False):
            return run(*args)

    return call


def scheduler_hooks(before_fusion: Any, after_fusion: Any) -> dict[str, Any]:
    return {"_pre_fusion_custom_pass": before_fusion, "_post_fusion_custom_pass": after_fusion}
