"""Following a call from block to block, and running those that are compiled.

That covers blocks that the user has compiled, and with `limit(compile=True)` all the others. Each runs as a
section of the step's recording, on whole tensors.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxstruct._compat import torch_callers, torch_dynamo, torch_engine, torch_modes
from fxstruct._context import context
from fxstruct._errors import warn_once
from fxstruct._regions.label import warned_about
from fxstruct._runtime.call import DynamoBackend
from fxstruct._tiling.deferred.mode import not_deferring
from fxstruct._tiling.deferred.tensor import may_defer, with_whole_tensors

Forward = Callable[..., Any]


def blocks_in(module: nn.Module, path: str, names: Sequence[str]) -> dict[str, nn.Module]:
    """Those of a model's blocks that are in its part at `path`, by their names in the model."""
    found, prefix = {}, path and f"{path}."
    for name in names:
        if f"{name}.".startswith(prefix):
            with contextlib.suppress(AttributeError):  # the block has been taken out since
                found[name] = module.get_submodule(name[len(prefix) :])
    return found


@contextlib.contextmanager
def announcing(blocks: Mapping[str, nn.Module], begin: Callable[[str], None]) -> Iterator[None]:
    """Call `begin` with a block's name as this thread's forward enters it, and with "" as it leaves."""
    thread = threading.get_ident()

    def hook(name: str, *call: object) -> None:
        if threading.get_ident() == thread and not torch_engine.in_backward():
            begin(name)

    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(block.register_forward_pre_hook(functools.partial(hook, name)))
            stack.enter_context(block.register_forward_hook(functools.partial(hook, "")))
        yield


def is_compiled_outside(model: nn.Module, path: str, blocks: Collection[str]) -> bool:
    """Whether the user has compiled a module other than a whole block. Its graphs are then followed."""
    modules = model.named_modules(prefix=path)
    return any(torch_callers.is_compiled(module) and name not in blocks for name, module in modules)


@contextlib.contextmanager
def following_blocks(
    blocks: Mapping[str, nn.Module],
    begin: Callable[[str], None] | None,
    backend: DynamoBackend | None = None,
    around: Callable[[nn.Module, Forward], Forward] | None = None,
) -> Iterator[None]:
    """For one call of the model. `begin` gets a block's name as it starts, and "" as it ends.

    `backend` compiles the blocks that the user has not, and `around` wraps the forward of each of those.
    """
    eager, thread = {}, threading.get_ident()

    def announce(name: str) -> None:
        if begin and not torch_engine.in_backward():
            begin(name)

    def run(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or context.is_in_block:
            return function(*args, **kwargs)
        args, kwargs = with_whole_tensors(args, kwargs)
        announce(name)
        try:
            with context.setting(is_in_block=True), not_deferring():
                return function(*args, **kwargs)
        finally:
            announce("")

    with contextlib.ExitStack() as stack:
        for name, block in blocks.items():
            if attribute := torch_callers.compiled_attribute(block):
                function = getattr(block, attribute)
            elif backend is not None:
                attribute, function = "forward", _compiled_forward(block, backend)
                function = around(block, function) if around else function
            else:
                eager[name] = block
                if around:
                    stack.enter_context(replaced(vars(block), "forward", around(block, block.forward)))
                continue
            stack.enter_context(replaced(vars(block), attribute, functools.partial(run, name, function)))
        if begin:
            stack.enter_context(announcing(eager, begin))
        yield


def _compiled_forward(block: nn.Module, backend: DynamoBackend) -> Forward:
    """A checkpoint runs the block again after the call has ended, so both of its runs must be uncompiled."""
    plain, fast = block.forward, compiled(block.forward, type(block), backend)

    def forward(*args: Any, **kwargs: Any) -> Any:
        if may_defer() and not torch_modes.is_in_custom_function():
            return fast(*args, **kwargs)
        message = (
            f"a {type(block).__name__} is not compiled, because it runs under a checkpoint or a transform "
            "such as vmap. Turn other checkpointing off: the limit recomputes what it needs to."
        )
        warn_once(warned_about(type(block)), "not compiled", message)
        return plain(*args, **kwargs)

    return forward


def compiled(function: Forward, kind: type, backend: DynamoBackend, fullgraph: bool = False) -> Forward:
    """`function`, compiled. All functions of one kind share their graphs."""
    return functools.partial(_compiled_caller(kind, backend, fullgraph), function)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@functools.cache
def _compiled_caller(kind: type, backend: DynamoBackend, fullgraph: bool) -> Callable[..., Any]:
    # Dynamo caches graphs, and counts recompiles, by code object.
    code = _call.__code__.replace(co_name=kind.__name__)
    caller = torch.compile(types.FunctionType(code, globals()), backend=backend, fullgraph=fullgraph)
    return torch_dynamo.guarding_hooks(caller)


@contextlib.contextmanager
def replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    had, before = name in attributes, attributes.get(name)
    try:
        attributes[name] = value
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            attributes.pop(name, None)
