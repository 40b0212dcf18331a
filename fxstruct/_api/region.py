"""`region`, `checkpoint` and `keep`: one function, class, module or call as a region."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
import torch.utils.checkpoint as stock
from torch import nn

from fxstruct._api.marking import DECORATED, PREPARED, mark_all, mark_of, set_mark
from fxstruct._compat import torch_dynamo, torch_modules
from fxstruct._errors import OptionError, reject_unknown
from fxstruct._regions.label import Region, check_offload, kept_submodules, warned_about
from fxstruct._regions.policy import Choices, split_choices
from fxstruct._regions.selectors import Selector
from fxstruct._structure.class_swap import wrapping
from fxstruct._tape import calling

T = TypeVar("T")
Marked = TypeVar("Marked", bound=Callable[..., Any])


@overload
def region(
    target: Marked, /, *, name: str | None = None, keep: Choices = None, offload: bool = False
) -> Marked: ...
@overload
def region(
    *, name: str | None = None, keep: Choices = None, offload: bool = False
) -> Callable[[Marked], Marked]: ...
def region(
    target: Any = None,
    /,
    *,
    name: str | None = None,
    keep: Choices = None,
    offload: bool = False,
    **unknown: Any,
) -> Any:
    """Recompute the activations of a function, method, module class or module in backward.

        @fxstruct.region
        class Block(nn.Module): ...

        fxstruct.region(model.encoder, keep="attention")

    Args:
        target: What to mark. Without it, the result is a decorator.
        name: What messages and graphs call the region.
        keep: What to store anyway: ATen operators, "matmul", "attention", submodules by name or class,
            or a predicate on the operator.
        offload: Whether to move its inputs, and what it stores, to pinned host memory.

    Returns:
        A class or module itself, marked in place. For a function, a wrapper.
    """
    reject_unknown(unknown, ("name", "keep", "offload"), "region")
    check_offload(offload)
    if target is None:
        return functools.partial(region, name=name, keep=keep, offload=offload)
    if isinstance(target, nn.Module):
        target_module = torch_modules.uncompiled(target)
        mark_all({name or type(target_module).__name__: target_module}, keep, offload)
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _decorate(target.forward, name or target.__name__, keep, offload)
        if submodules := split_choices(keep)[1]:
            _prepare_new_instances(target, submodules)
        return target
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(region(target.__func__, name=name, keep=keep, offload=offload))
    if isinstance(target, type) or not callable(target):
        raise OptionError(
            f"region marks a function, an nn.Module or an nn.Module class, not {target!r}. "
            "Its options are keyword-only: region(name=..., keep=...)."
        )
    return _decorate(target, name or _name_of(target), keep, offload)


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], Any] = stock.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> T:
    """Call `function(*args, **kwargs)` as a region, in place of `torch.utils.checkpoint.checkpoint`.

        hidden = fxstruct.checkpoint(block, hidden, mask=mask)

    Args:
        function: What to call, with `args` and `kwargs`.
        context_fn: Its first context is entered around the call. A selective-checkpoint policy decides
            what is kept. Torch's other flags tune a second run of the Python, so they have no effect.

    Returns:
        What `function` returns.
    """
    if determinism_check not in ("default", "none"):
        reject_unknown([determinism_check], ("default", "none"), "determinism_check")
    if not torch.compiler.is_dynamo_compiling():
        return _checkpoint_eagerly(function, context_fn, args, kwargs)
    if context_fn is stock.noop_context_fn:
        return calling.call(_ANONYMOUS, function, args, kwargs)
    return calling.call(Region("checkpoint", context_fn=context_fn), function, args, kwargs)


_ANONYMOUS = Region("checkpoint", serves_many_models=True)


@torch_dynamo.never_compiled
def _checkpoint_eagerly(function: Callable[..., T], context_fn: Any, args: Any, kwargs: Any) -> T:
    contexts = None if context_fn is stock.noop_context_fn else context_fn
    warned = warned_about(_owner_of(function))
    settings = Region(_name_of(function), context_fn=contexts, warned=warned, serves_many_models=True)
    return calling.call(settings, function, args, kwargs)


def _owner_of(function: object) -> object:
    """What stays the same from one call to the next, while partials and closures are made anew."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, nn.Module) else getattr(function, "__code__", function)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__)


def _decorate(function: Callable[..., Any], name: str, keep: Choices, offload: bool) -> Callable[..., Any]:
    kept_ops, submodules = split_choices(keep)
    settings = Region(name, kept_ops, offload=offload, serves_many_models=True)
    bound_to = getattr(function, "__self__", None)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        owner = args[0] if bound_to is None and args else bound_to
        if submodules and not getattr(owner, PREPARED, False):
            _prepare_owner(owner, submodules, name)
        return calling.call(settings, function, args, kwargs)

    setattr(wrapper, DECORATED, settings)
    return wrapping(wrapper, function)  # type: ignore[no-any-return]


@torch_dynamo.never_compiled
def _prepare_owner(owner: Any, submodules: list[Selector], name: str) -> None:
    """A decorator meets the submodules that it is to keep only when it is called."""
    if not isinstance(owner, nn.Module):
        raise OptionError(
            f"keep={submodules!r} names submodules, but region {name!r} is not a method of a module. "
            "Use 'matmul', 'attention', operators, or fxstruct.keep(tensor)."
        )
    for module in kept_submodules([owner], submodules):
        if mark_of(module) is None:
            set_mark(module, Region(name, stored=True))
    vars(owner)[PREPARED] = True


def _prepare_new_instances(cls: Any, submodules: list[Selector]) -> None:
    """Preparing at the first call would break a compiled graph."""
    initialize = cls.__init__

    @functools.wraps(initialize)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        with contextlib.suppress(OptionError):  # a subclass may add them yet; the first call looks again
            _prepare_owner(self, submodules, cls.__name__)

    cls.__init__ = __init__


def keep(tensor: T) -> T:
    """Inside a region, store `tensor` for backward instead of recomputing it.

        hidden = fxstruct.keep(self.expensive(x))

    Args:
        tensor: A tensor, or any structure of tensors.

    Returns:
        `tensor`. Outside a region nothing else happens.
    """
    return calling.keep(tensor)
