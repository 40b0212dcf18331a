"""`mark` and `unmark`, and how a module carries its mark."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import fx, nn

from fxstruct._compat import sharding, torch_dynamo, torch_modules, torch_tracing
from fxstruct._compat.patches import Override, PatchHolder, overriding
from fxstruct._errors import OptionError, reject_unknown
from fxstruct._regions.label import Region, check_offload, marks_for
from fxstruct._regions.policy import Choices
from fxstruct._regions.selectors import Selectors, select
from fxstruct._runtime import installed
from fxstruct._tape import calling
from fxstruct._trace.trace import ModelGraph
from fxstruct.passes._markers import remove_regions
from fxstruct.passes._outline import RegionModule

Model = TypeVar("Model", bound=nn.Module)

_MARK = "_fxstruct_region"
_HOLDER = "_fxstruct_mark_holder"
DECORATED = "_fxstruct_decorated"
PREPARED = "_fxstruct_prepared"

# For each class, the number of its latest override and the `forward` under that.
_latest: dict[type, tuple[int, object]] = {}


def mark(
    model: Model, regions: Selectors = "auto", *, keep: Choices = None, offload: bool = False, **unknown: Any
) -> Model:
    """Make submodules of `model` regions, in place.

        fxstruct.mark(model)                     # its repeated blocks
        fxstruct.mark(model, ["model.layers.*"])

    Args:
        model: Any module.
        regions: "auto", or module classes, qualified-name globs and predicates.
        keep, offload: As for `region`.

    Returns:
        `model`.
    """
    reject_unknown(unknown, ("regions", "keep", "offload"), "mark")
    check_offload(offload)
    root = torch_modules.uncompiled(model) if isinstance(model, nn.Module) else model
    blocks = {name or type(root).__name__: module for name, module in select(root, regions).items()}
    mark_all(blocks, keep, offload)
    return model


def unmark(model: Model) -> Model:
    """Undo `mark`, `limit`, `outline_regions`, and `region` on instances, in place. Decorators stay.

        fxstruct.unmark(model)

    Args:
        model: The module to clear, with all of its submodules.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"unmark takes an nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        installed.remove(module)
        set_mark(module, None)
        vars(module).pop(PREPARED, None)
        if isinstance(module, RegionModule):  # from a pickle of an earlier release
            module.region = Region(module.region.name, is_block=True)
        elif isinstance(module, ModelGraph):
            module.remove_regions()
        elif isinstance(module, fx.GraphModule):
            remove_regions(module)
    return model


def mark_all(blocks: dict[str, nn.Module], keep: Choices, offload: bool = False) -> None:
    marks = marks_for(blocks, keep, offload)
    for module, settings in marks.items():
        check_forward(module, settings.name, "mark")
    for block in blocks.values():
        for module in block.modules():
            if (earlier := mark_of(module)) and earlier.stored:
                set_mark(module, None)
    for module, settings in marks.items():
        set_mark(module, settings)


def check_forward(module: nn.Module, name: str, verb: str) -> None:
    has_forward = "forward" in vars(module) or type(module).forward is not nn.Module.forward
    if isinstance(module, torch.jit.ScriptModule) or not has_forward:
        raise OptionError(
            f"{name}, a {type(module).__name__}, has no Python forward to {verb}. {verb.title()} the modules "
            "inside or around it."
        )
    if getattr(module, "cls_to_become", None) is not None:
        raise OptionError(f"{name} is a lazy module. Run it once before {verb}ing it.")


def mark_of(module: nn.Module) -> Region | None:
    found: Region | None = vars(module).get(_MARK)
    return found


def set_mark(module: nn.Module, settings: Region | None) -> None:
    """Make `module` the region `settings`, or with None a plain module again."""
    own = vars(module)
    sharding.set_unit(module, settings is not None and not settings.stored)
    if isinstance(own.get("forward"), _MarkedForward):
        own["forward"] = own["forward"].__wrapped__
    own.pop(_HOLDER, None)
    if settings is None:
        own.pop(_MARK, None)
        return
    own[_MARK] = settings
    if "forward" in own:  # another library has replaced it, and the class's is not called
        own["forward"] = _MarkedForward(own["forward"], settings)
    else:
        # Not the module's own class, which `remove_parametrizations` or `unmark` may take away.
        owners = (cls for cls in type(module).__mro__ if "forward" in vars(cls))
        own[_HOLDER] = _MarkHolder(next(cls for cls in owners if not _is_limits(cls)))


def _is_limits(cls: type) -> bool:
    """Whether `limit` made this class."""
    return any(name.startswith("_fxstruct") for name in vars(cls))


class _MarkedForward:
    def __init__(self, forward: Callable[..., Any], settings: Region) -> None:
        self.__wrapped__, self.settings = forward, settings

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return calling.call(self.settings, self.__wrapped__, args, kwargs)


class _MarkHolder(PatchHolder):
    """Keeps the `forward` of `cls` overridden, and says which override is to act for a module."""

    def __init__(self, cls: type) -> None:
        number, under = _latest.get(cls, (0, None))
        found = vars(cls)["forward"]
        if found is not (overriding(cls, "forward", _override(number)).replacement or under):
            _latest[cls] = (number := number + 1), found  # it is new, or another library has replaced it
        self.cls, self.number = cls, number
        patch = overriding(cls, "forward", _override(number))
        super().__init__(patch, *torch_tracing.SEEING_THROUGH_OVERRIDES)

    def __reduce__(self) -> tuple[Any, ...]:
        # FX gives each graph a class of its own, which a pickle cannot name.
        return (PatchHolder, ()) if "GraphModuleImpl" in self.cls.__qualname__ else (_MarkHolder, (self.cls,))


@functools.cache
def _override(number: int) -> Override:
    def forward(cls: type, own: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        state = args[0].__dict__
        holder = state.get(_HOLDER)
        if not isinstance(holder, _MarkHolder) or holder.cls is not cls or holder.number != number:
            return own(*args, **kwargs)
        # A mark on the instance replaces one on the class, so that nothing is recomputed twice.
        return calling.call(state[_MARK], own.__wrapped__ if hasattr(own, DECORATED) else own, args, kwargs)

    torch_dynamo.hide_from_dynamo(forward, recursive=False)  # all classes share its count of recompiles
    return forward
