"""Marking functions, classes and modules as regions."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch
import torch.utils.checkpoint as stock
from torch import nn

from fxstruct._call import calling
from fxstruct._compat import torch_dynamo, torch_modules
from fxstruct._errors import OptionError, reject_unknown
from fxstruct._regions.label import Region
from fxstruct._regions.marks import kept_submodules, marks_for
from fxstruct._regions.policy import Choices, split_choices
from fxstruct._regions.selectors import Selector, Selectors, select

T = TypeVar("T")
Marked = TypeVar("Marked", bound=Callable[..., Any])
Model = TypeVar("Model", bound=nn.Module)

_MARK = "_fxstruct_region"
_UNMARKED_CLASS = "_fxstruct_unmarked_class"
_DECORATED = "_fxstruct_decorated"
_PREPARED = "_fxstruct_prepared"


@overload
def region(target: Marked, /, *, name: str | None = None, keep: Choices = None) -> Marked: ...
@overload
def region(*, name: str | None = None, keep: Choices = None) -> Callable[[Marked], Marked]: ...
def region(target: Any = None, /, *, name: str | None = None, keep: Choices = None, **unknown: Any) -> Any:
    """Recompute the activations of a function, method, module class or module in backward.

        @fxstruct.region
        class Block(nn.Module): ...

        fxstruct.region(model.encoder, keep="attention")

    A class or module is marked in place and returned. `name` appears in messages and graphs. `keep`
    says what to store anyway: ATen operators, "matmul", "attention", submodules by name or class, or
    a predicate on the operator.
    """
    reject_unknown(unknown, ("name", "keep"), "region")
    if target is None:
        return functools.partial(region, name=name, keep=keep)
    if isinstance(target, nn.Module):
        target_module = torch_modules.uncompiled(target)
        _mark_all({name or type(target_module).__name__: target_module}, keep)
        return target
    if isinstance(target, type) and issubclass(target, nn.Module):
        target.forward = _decorate(target.forward, name or target.__name__, keep)
        if submodules := split_choices(keep)[1]:
            _prepare_new_instances(target, submodules)
        return target
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(region(target.__func__, name=name, keep=keep))
    if isinstance(target, type) or not callable(target):
        raise OptionError(
            f"region marks a function, an nn.Module or an nn.Module class, not {target!r}. "
            "Its options are keyword-only: region(name=..., keep=...)."
        )
    return _decorate(target, name or _name_of(target), keep)


def mark(model: Model, regions: Selectors = "auto", *, keep: Choices = None, **unknown: Any) -> Model:
    """Make submodules of `model` regions, in place. Returns `model`.

        fxstruct.mark(model)                     # its repeated blocks
        fxstruct.mark(model, ["model.layers.*"])

    `regions` is "auto", or module classes, qualified-name globs and predicates. `keep` is as for `region`.
    """
    reject_unknown(unknown, ("regions", "keep"), "mark")
    root = torch_modules.uncompiled(model) if isinstance(model, nn.Module) else model
    _mark_all({name or type(root).__name__: module for name, module in select(root, regions).items()}, keep)
    return model


def unmark(model: Model) -> Model:
    """Undo `mark`, and `region` on instances, throughout `model`. Returns `model`."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"unmark takes an nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        set_mark(module, None)
        vars(module).pop(_PREPARED, None)
    return model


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

    The first context of `context_fn` is entered around the call, and a selective-checkpoint policy
    decides what is kept. The other flags tune a second run of the Python, so they have no effect.
    """
    if determinism_check not in ("default", "none"):
        reject_unknown([determinism_check], ("default", "none"), "determinism_check")
    if not torch.compiler.is_dynamo_compiling():
        return _checkpoint_eagerly(function, context_fn, args, kwargs)
    if context_fn is stock.noop_context_fn:
        return calling.call(_ANONYMOUS, function, args, kwargs)
    return calling.call(Region("checkpoint", context_fn=context_fn), function, args, kwargs)


_ANONYMOUS = Region("checkpoint")


@torch_dynamo.never_compiled
def _checkpoint_eagerly(function: Callable[..., T], context_fn: Any, args: Any, kwargs: Any) -> T:
    contexts = None if context_fn is stock.noop_context_fn else context_fn
    settings = Region(_name_of(function), context_fn=contexts, warned=_ANONYMOUS.warned)
    return calling.call(settings, function, args, kwargs)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__)


def _own_code(wrapper: Any, wrapped: Any) -> Any:
    """Dynamo caches by code object and limits each, so every wrapper gets its own."""
    wrapper.__code__ = wrapper.__code__.replace(co_name=getattr(wrapped, "__name__", "region"))
    return functools.update_wrapper(wrapper, wrapped, updated=())


def _decorate(function: Callable[..., Any], name: str, keep: Choices) -> Callable[..., Any]:
    kept_ops, submodules = split_choices(keep)
    settings = Region(name, kept_ops)
    bound_to = getattr(function, "__self__", None)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        owner = bound_to or (args[0] if args else None)
        if submodules and not getattr(owner, _PREPARED, False):
            _prepare_owner(owner, submodules, name)
        return calling.call(settings, function, args, kwargs)

    setattr(wrapper, _DECORATED, settings)
    return _own_code(wrapper, function)  # type: ignore[no-any-return]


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
    vars(owner)[_PREPARED] = True


def _prepare_new_instances(cls: Any, submodules: list[Selector]) -> None:
    """Preparing at the first call would break a compiled graph."""
    initialize = cls.__init__

    @functools.wraps(initialize)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        with contextlib.suppress(OptionError):  # a subclass may add them yet; the first call looks again
            _prepare_owner(self, submodules, cls.__name__)

    cls.__init__ = __init__


def _mark_all(blocks: dict[str, nn.Module], keep: Choices) -> None:
    marks = marks_for(blocks, keep)
    for module, settings in marks.items():
        if isinstance(module, torch.jit.ScriptModule) or not (
            "forward" in vars(module) or type(module).forward is not nn.Module.forward
        ):
            raise OptionError(
                f"{settings.name} is a {type(module).__name__}, which has no Python forward to mark. "
                "Mark the modules inside or around it, or call it through fxstruct.checkpoint."
            )
        if getattr(module, "cls_to_become", None) is not None:
            raise OptionError(f"{settings.name} is a lazy module. Run it once before marking it.")
    for block in blocks.values():
        for module in block.modules():
            if (earlier := mark_of(module)) and earlier.stored:
                set_mark(module, None)
    for module, settings in marks.items():
        set_mark(module, settings)


def mark_of(module: nn.Module) -> Region | None:
    found: Region | None = vars(module).get(_MARK)
    return found


def is_region(module: nn.Module) -> bool:
    """Whether `module` is a region, by a mark or by a decorator."""
    settings = mark_of(module)
    return not settings.stored if settings else hasattr(type(module).forward, _DECORATED)


def set_mark(module: nn.Module, settings: Region | None) -> None:
    """Marks swap the class, not `forward`: a bound method would tie replicas to the original."""
    own = vars(module)
    if isinstance(own.get("forward"), _MarkedForward):
        own["forward"] = own["forward"].__wrapped__
    if settings is None:
        own.pop(_MARK, None)
        if _UNMARKED_CLASS in vars(type(module)):
            module.__class__ = vars(type(module))[_UNMARKED_CLASS]
        return
    own[_MARK] = settings
    if "forward" in own:  # another library has replaced it, and the class's is not called
        own["forward"] = _MarkedForward(own["forward"], settings)
    elif not hasattr(type(module), _UNMARKED_CLASS):
        module.__class__ = _marked_class(type(module))


class _MarkedForward:
    def __init__(self, forward: Callable[..., Any], settings: Region) -> None:
        self.__wrapped__, self.settings = forward, settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return calling.call(self.settings, self.__wrapped__, args, kwargs)


def _marked_class(cls: type[nn.Module]) -> type[nn.Module]:
    """A subclass of `cls` with the same name, whose `forward` is a region."""
    for known in cls.__subclasses__():
        if vars(known).get(_UNMARKED_CLASS) is cls:
            return known

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        settings = getattr(self, _MARK)
        if settings is None:
            return cls.forward(self, *args, **kwargs)
        # A mark on the instance replaces one on the class, so that nothing is recomputed twice.
        inner = cls.forward.__wrapped__ if hasattr(cls.forward, _DECORATED) else cls.forward  # type: ignore[attr-defined]
        return calling.call(settings, inner, (self, *args), kwargs)

    def reduce(self: nn.Module, protocol: Any) -> Any:
        # Pickle finds classes by name, and this one's name belongs to `cls`.
        make, args, *rest = cast(tuple[Any, ...], cls.__reduce_ex__(self, protocol))
        if args and args[0] is type(self):
            return (_new_marked, (cls,), *rest)
        return (make, args, *rest)

    namespace = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__reduce_ex__": reduce,
        "forward": _own_code(forward, cls.forward),
        _MARK: None,
        _UNMARKED_CLASS: cls,
    }
    return types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(namespace))


def _new_marked(cls: type[nn.Module]) -> nn.Module:
    """Pickles of marked modules name this function, so it keeps its name and its place."""
    return object.__new__(_marked_class(cls))
