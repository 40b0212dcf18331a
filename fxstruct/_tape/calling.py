"""Calling a function as a region, in eager mode or under whichever tracer is active."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch
import torch.utils.checkpoint as stock
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils.checkpoint import CheckpointPolicy

from fxstruct._compat import torch_autograd, torch_checkpoint, torch_dynamo, torch_modes, torch_tracing
from fxstruct._context import context
from fxstruct._errors import OptionError, warn_once
from fxstruct._regions import policy
from fxstruct._regions.label import Region, RegionCall, annotation, calls_of, set_calls, warned_about
from fxstruct._regions.policy import Contexts, KeptOps, Policy
from fxstruct._structure import flatten
from fxstruct._structure.traceable import distinct_tensors
from fxstruct._tape import recording, stale

T = TypeVar("T")

IN_STORED_PART = "fxstruct.in_stored_part"  # annotates what Dynamo traces in a submodule that keep= names
_TRACED = "this traced graph stores its regions' activations until you call passes.outline_regions on it."


def call(region: Region, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    """Call `function` as `region`: through the checkpoint operator under Dynamo, and otherwise eagerly."""
    if not torch.compiler.is_dynamo_compiling():
        return _call_eagerly(region, function, args, kwargs)
    if torch_checkpoint.is_exporting():
        if not region.stored and torch.is_grad_enabled():
            _warn_while_compiling(_TRACED)
        with fx.traceback.annotate(_annotation(region)):
            return function(*args, **kwargs)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    if region.stored:
        with fx.traceback.annotate({IN_STORED_PART: True}):
            return function(*args, **kwargs)
    return _call_in_graph(region, function, args, kwargs)


def keep(structure: T) -> T:
    """Have the enclosing region store the tensors of `structure`."""
    if not torch.compiler.is_dynamo_compiling():
        _keep_eagerly(structure)
    elif not torch_checkpoint.is_exporting():
        # A tensor that is missed is only recomputed.
        for tensor in distinct_tensors(structure, fields_suffice=True):
            _keep_in_graph(tensor)
    return structure


# Eager mode


class Observer(Protocol):
    """Takes over this thread's regions, as the tracer and `verify` do."""

    def call_region(self, region: Region, function: Callable[..., Any], args: Any, kwargs: Any) -> Any: ...

    def keep(self, tensor: Tensor) -> None: ...


@torch_dynamo.never_compiled
def _call_eagerly(
    region: Region, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    observer = context.observer
    result: T = (observer.call_region if observer else call_recording)(region, function, args, kwargs)
    return result


def call_recording(
    region: Region, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Call `function` while its operators are recorded, so that backward can replay them."""
    keeps, function = with_policy(region, function)
    with entered(region, keeps, (*args, *kwargs.values())):
        return function(*args, **kwargs)


def entered(
    region: Region, keeps: Policy | None, inputs: tuple[Any, ...]
) -> contextlib.AbstractContextManager[None]:
    """Return the context in which the body of `region` runs, outside Dynamo."""
    tracer = torch_tracing.running_tracer()
    if tracer and (torch_checkpoint.is_exporting() or not torch.compiler.is_compiling()):
        return _labelling(region, tracer.graph)
    if region.stored:
        active = context.recording
        return active.keeping(policy.save_everything) if active else contextlib.nullcontext()
    if torch_checkpoint.is_exporting() or not recording.can_record():
        return contextlib.nullcontext()
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        cause = "TorchScript has no regions"
    elif not torch_autograd.hooks_are_allowed():
        cause = "torch.func's gradients forbid hooks"
    else:
        return recording.record(RegionCall(region), keeps, inputs)
    region.warn(cause, f"region {region.name!r} stores its activations, because {cause}.")
    return contextlib.nullcontext()


@contextlib.contextmanager
def _labelling(region: Region, graph: fx.Graph) -> Iterator[None]:
    """Annotate the nodes that another library's tracer adds to `graph`."""
    label, before = _annotation(region), len(graph.nodes)
    if not region.stored and torch.is_grad_enabled():
        warn_once(warned_about(graph), "traced", _TRACED)
    yield
    for node in itertools.islice(reversed(graph.nodes), max(0, len(graph.nodes) - before)):
        node.meta["custom"] = label | node.meta.get("custom", {})


def _annotation(region: Region) -> dict[str, str]:
    kept = None if region.kept_ops is None else region.kept_ops.token
    key, value = annotation(region.name, kept, region.stored, region.offload)
    return {key: value}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_compiling(message: str) -> None:
    warn_once(warned_about(torch_dynamo.TracingContext.get()), message, message)


def with_policy(region: Region, function: Callable[..., T]) -> tuple[Policy | None, Callable[..., T]]:
    """Return what `region` keeps, and `function` inside the region's own context if it has one."""
    keeps, around = policy_and_context(region)
    return keeps, function if around is None else functools.partial(_call_within, around, function)


def policy_and_context(region: Region) -> tuple[Policy | None, Any]:
    around = None if region.context_fn is None else region.context_fn()[0]
    if policy_fn := getattr(around, "policy_fn", None):
        return policy.from_selective(policy_fn), None
    return region.kept_ops, around


def _call_within(around: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with around:
        return function(*args, **kwargs)


@torch_dynamo.never_compiled
def _keep_eagerly(structure: Any) -> None:
    tensors, _ = flatten(structure)
    if not tensors and not isinstance(structure, fx.Proxy):
        raise OptionError(f"keep() takes a tensor or a structure of them, not a {type(structure).__name__}.")
    for tensor in tensors:
        (context.observer.keep if context.observer else keep_recorded)(tensor)


def keep_recorded(tensor: Tensor) -> None:
    if active := context.recording:
        active.keep(tensor)


# Under Dynamo


def _call_in_graph(
    region: Region, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Torch's checkpoint operator carries the region into the joint graph, for any backend."""
    modes = torch_modes.function_modes()

    def within_modes() -> T:
        # Dispatching the operator itself has switched off the function modes around it.
        lost = modes[len(torch_modes.function_modes()) :]
        for mode in lost:
            torch_modes.push_function_mode(mode)
        result = function(*args, **kwargs)
        for _ in lost:
            torch_modes.pop_function_mode()
        return result

    def body() -> T:
        if not torch.compiler.is_dynamo_compiling():
            return _take_over(region, function, args, kwargs)
        result: T = torch_checkpoint.allow_side_effects(within_modes)
        return result

    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    if region.context_fn is not None:
        options["context_fn"] = functools.partial(_users_contexts, region.context_fn)
    elif region.kept_ops is not None:
        options["context_fn"] = functools.partial(_tagging_contexts, region.kept_ops.token)
    output: T = stock.checkpoint(body, **options)
    torch_checkpoint.comptime(_claim_operator)
    return output


def _claim_operator(dynamo: Any) -> None:
    """Runs inside Dynamo, and routes the operator that it has just added through `run_subgraph`."""
    for node in reversed(dynamo.graph().nodes):  # it is absent if the graph broke
        if node.target is torch_checkpoint.checkpoint_op:
            subgraph, region = torch_checkpoint.subgraph_and_local(dynamo, node, "region")
            set_calls(subgraph, [RegionCall(region)])
            node.target = run_subgraph
            return


def run_subgraph(subgraph: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """A region in a graph that is compiled or run as it is.

    A backend that does not trace it would run torch's operator for real, which repeats writes and
    draws new random numbers.
    """
    if tracing := get_proxy_mode():
        stale.guard(tracing.tracer.graph)
    region = calls_of(subgraph)[-1].region
    if not torch_modes.is_tracing():
        return call_recording(region, subgraph, args, {})
    if region.offload:
        message = f"region {region.name!r} is compiled, and a compiler keeps its inputs on the device."
        region.warn("compiled offload", f"{message} Compile with fxstruct's backend to offload.")
    return torch_checkpoint.checkpoint_op(subgraph, *args, **options)


def _take_over(
    region: Region, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    """Run a region eagerly after a graph break in it, without the hooks of the stock checkpoint around."""
    stock_hooks = torch_autograd.top_hooks(False)
    torch_autograd.pop_hooks()
    try:
        result: T = _call_eagerly(region, function, args, kwargs)
        return result
    finally:
        torch_autograd.push_hooks(*stock_hooks)


def _users_contexts(context_fn: Callable[[], Contexts]) -> Any:
    return stock.noop_context_fn() if get_proxy_mode() is None else context_fn()


def _tagging_contexts(token: str) -> Any:
    if get_proxy_mode() is None:
        return stock.noop_context_fn()
    kept_ops = KeptOps.from_token(token)

    def tag(_: object, op: Any, *args: object, **kwargs: object) -> CheckpointPolicy:
        stored = IN_STORED_PART in fx.traceback.get_current_meta().get("custom", ())
        return CheckpointPolicy.MUST_SAVE if stored or kept_ops(op) else CheckpointPolicy.PREFER_RECOMPUTE

    return stock.create_selective_checkpoint_contexts(tag, allow_cache_entry_mutation=True)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _keep_in_graph(tensor: Tensor) -> None:
    """Runs while the joint graph is traced, and tags the node that made `tensor`."""
    if mode := get_proxy_mode():
        slot = get_proxy_slot(torch_checkpoint.from_functional(tensor), mode.tracer, None)
        if slot is not None:
            policy.save_node(slot.proxy.node)
    else:
        (context.observer.keep if context.observer else keep_recorded)(tensor)
