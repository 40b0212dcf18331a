"""Following a call from block to block, and running those that are compiled.

That covers blocks that the user has compiled, and with `limit(compile=True)` all the others. Each runs as a
section of the step's recording, on whole tensors.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxstruct._compat import patches, torch_callers, torch_dynamo, torch_engine, torch_modes
from fxstruct._context import context
from fxstruct._errors import warn_once
from fxstruct._regions.label import warned_about
from fxstruct._runtime.call import DynamoBackend
from fxstruct._tiling.deferred.mode import not_deferring
from fxstruct._tiling.deferred.tensor import has_large_deferred_mask, may_defer, with_whole_tensors

Forward = Callable[..., Any]
Wrap = Callable[..., Any]  # is given a bound method, and then its arguments


def blocks_in(module: nn.Module, path: str, names: Sequence[str]) -> dict[str, nn.Module]:
    """Those of a model's blocks that are in its part at `path`, by their names in the model."""
    found, prefix = {}, path and f"{path}."
    for name in names:
        if f"{name}.".startswith(prefix):
            with contextlib.suppress(AttributeError):  # the block has been taken out since
                found[name] = module.get_submodule(name[len(prefix) :])
    return found


def _wrapped(name: str, cls: type, method: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or type(args[0]) is not cls:
        return method(*args, **kwargs)
    if (wrap := context.wrappers.get((id(args[0]), name))) is None:
        return method(*args, **kwargs)
    return wrap(types.MethodType(method, args[0]), *args[1:], **kwargs)


_OVERRIDES = {name: functools.partial(_wrapped, name) for name in ("__call__", "forward")}


@contextlib.contextmanager
def wrapping_calls(wrappers: Mapping[nn.Module, Wrap], inside_hooks: bool = False) -> Iterator[None]:
    """Send this thread's calls of each module through its wrapper. No module is changed.

    A wrapper goes around the module's hooks, or if it can, `inside_hooks`.
    """
    table, classes = dict(context.wrappers), dict[tuple[Any, str], None]()
    for module, wrap in wrappers.items():
        name = "forward" if inside_hooks and "forward" not in vars(module) else "__call__"
        outer = table.get(key := (id(module), name))
        table[key] = functools.partial(_nested, outer, wrap) if outer else wrap
        classes[type(module), name] = None
    with patches.holding(*(patches.overriding(*key, _OVERRIDES[key[1]]) for key in classes), wrappers=table):
        yield


def _nested(outer: Wrap, inner: Wrap, method: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return outer(functools.partial(inner, method), *args, **kwargs)


def announcing(
    blocks: Mapping[str, nn.Module], begin: Callable[[str], None], inside_hooks: bool = False
) -> Any:
    """A context that calls `begin` with a block's name as forward enters it, and with "" as it leaves."""

    def announced(name: str, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if torch_engine.in_backward():
            return call(*args, **kwargs)
        begin(name)
        output = call(*args, **kwargs)
        begin("")
        return output

    wrappers = {block: functools.partial(announced, name) for name, block in blocks.items()}
    return wrapping_calls(wrappers, inside_hooks)


@contextlib.contextmanager
def following_blocks(
    blocks: Mapping[str, nn.Module],
    begin: Callable[[str], None] | None,
    backend: DynamoBackend | None = None,
    around: Callable[..., Any] | None = None,
) -> Iterator[None]:
    """For one call of the model. `begin` gets a block's name as it starts, and "" as it ends.

    `backend` compiles the blocks that the user has not. `around` makes the call of each of those, and is
    given the block, its forward, what runs that whole, and the arguments.
    """

    def run(block: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if has_large_deferred_mask(args, kwargs):  # Dynamo would need it whole
            return forward(*args, **kwargs)
        whole = forward if backend is None else functools.partial(_run_compiled, block, forward, backend)
        return around(block, forward, whole, args, kwargs) if around else whole(*args, **kwargs)

    theirs = {block for block in blocks.values() if torch_callers.compiled_attribute(block)}
    ours = [block for block in blocks.values() if block not in theirs and (backend or around)]
    with (
        announcing(blocks, begin) if begin else contextlib.nullcontext(),
        wrapping_calls(dict.fromkeys(theirs, _as_one_block)),
        wrapping_calls({block: functools.partial(run, block) for block in ours}, inside_hooks=True),
    ):
        yield


def _as_one_block(function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_whole_tensors(args, kwargs)
    with context.setting(is_in_block=True), not_deferring(), torch_dynamo.releasing_what_was_compiled():
        return function(*args, **kwargs)


def _run_compiled(
    block: nn.Module, plain: Forward, backend: DynamoBackend, /, *args: Any, **kwargs: Any
) -> Any:
    """A checkpoint runs the block again after the call has ended, so both of its runs must be uncompiled."""
    if may_defer() and not torch_modes.is_in_custom_function():
        return _as_one_block(compiled(plain, type(block), backend), *args, **kwargs)
    message = (
        f"a {type(block).__name__} is not compiled, because it runs under a checkpoint with a context_fn, "
        "inside a custom Function, or under a transform such as vmap. The limit recomputes what it needs to."
    )
    warn_once(warned_about(type(block)), "not compiled", message)
    return plain(*args, **kwargs)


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
