"""Which modules the user means: classes, name globs, predicates, or the repeated blocks."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fxstruct._errors import OptionError, near_matches

Selector = str | type[nn.Module] | nn.Module | Callable[..., bool]
Selectors = Selector | Iterable[Selector]

_SEQUENCES = (nn.ModuleList, nn.Sequential)
_UNCALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def as_list(choice: Any) -> list[Any]:
    """One choice or many, as a list."""
    is_many = isinstance(choice, Iterable) and not isinstance(choice, (str, nn.Module))
    return list(choice) if is_many else [choice]


def select(model: nn.Module, selectors: Selectors) -> dict[str, nn.Module]:
    """The modules that `selectors` choose, by qualified name. Each selector must match."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"Regions are chosen in an nn.Module, not in a {type(model).__name__}.")
    chosen: dict[str, nn.Module] = {}
    for selector in as_list(selectors):
        found = _repeated_blocks(model) if selector == "auto" else matching(model, selector)
        if not found:
            raise no_match(model, selector)
        chosen |= found
    return chosen


def matching(model: nn.Module, selector: Selector, *, anywhere: bool = False) -> dict[str, nn.Module]:
    """The callable modules that one selector matches. With `anywhere`, a name may be a suffix."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(selector, str):
        patterns = [selector, f"*.{selector}"] if anywhere else [selector]
        names = [name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns)]
        # "layers.*" means the layers, and not every module inside them as well.
        matched = {name for name in names if name or not selector if _is_called(modules[name])}
        names = [name for name in names if name in matched and matched.isdisjoint(_ancestors(name))]
    elif isinstance(selector, type):
        names = [name for name, module in modules.items() if isinstance(module, selector)]
    elif isinstance(selector, nn.Module):
        names = [name for name, module in modules.items() if module is selector]
    elif callable(selector):
        wants_name = _required_arguments(selector) == 2
        names = [name for name, m in modules.items() if (selector(name, m) if wants_name else selector(m))]
    else:
        raise OptionError(
            f"{selector!r} is not a selector. Use a module class, a name such as 'layers.*', or a predicate."
        )
    return {name: modules[name] for name in names if _is_called(modules[name])}


def no_match(model: nn.Module, selector: Selector, also: Iterable[str] = ()) -> OptionError:
    modules = dict(model.named_modules())
    problem = f"The selector {selector!r} matches no module of {type(model).__name__}."
    if selector == "auto":
        hint = near_matches("", filter(None, modules))
        return OptionError(f"{type(model).__name__} has no repeated blocks. Name the regions. {hint}")
    if isinstance(selector, str):
        if selector in modules:
            return OptionError(f"{selector!r} is a container that is never called. Use '{selector}.*'.")
        globs = [f"{name}.*" for name, module in modules.items() if isinstance(module, _SEQUENCES)]
        return OptionError(f"{problem} {near_matches(selector, [*also, *globs, *filter(None, modules)])}")
    if isinstance(selector, type):
        classes = (type(module).__name__ for module in modules.values())
        return OptionError(f"{problem} {near_matches(selector.__name__, classes)}")
    return OptionError(f"{problem} A predicate is called with (module) or with (name, module).")


def _is_called(module: nn.Module) -> bool:
    return not (isinstance(module, _UNCALLED) and type(module).forward is nn.Module.forward)


def _ancestors(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split(".")[:-1], "{}.{}".format)


def _required_arguments(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def _repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated modules with parts and weights, looking through stages of them."""
    names = {module: name for name, module in model.named_modules()}
    repeats = Counter(type(module) for module in names if _is_composite(module))

    def siblings(parent: nn.Module) -> list[nn.Module]:
        children = [child for child in parent.children() if _is_composite(child)]
        if isinstance(parent, nn.ModuleList):
            return children
        if isinstance(parent, nn.Sequential):
            return [child for child in children if repeats[type(child)] > 1]
        alike = Counter(map(type, children))
        return [child for child in children if alike[type(child)] > 1]

    def is_stage(module: nn.Module) -> bool:
        """A stage is made mostly of runs of like blocks. A U-Net's interleaves two or three lists of them."""
        sequences = [run for run in (module, *module.children()) if isinstance(run, _SEQUENCES)]
        runs = [(run, siblings(run)) for run in sequences]
        inner = [block for _, blocks in runs for block in blocks]
        lists_alike = all(isinstance(run, nn.ModuleList) and _are_alike(own) for run, own in runs if own)
        return (
            len(inner) > 1
            and (_are_alike(inner) or lists_alike)
            and any(_has_nested_parts(block) and repeats[type(block)] > 1 for block in inner)
            and 2 * sum(map(_weights, inner)) > _weights(module)
            and (not _routes(module) or all(map(_normalizes, inner)))
        )

    def visit(parent: nn.Module) -> Iterator[nn.Module]:
        blocks = siblings(parent)
        staged = {type(block) for block in blocks if is_stage(block)}
        for child in parent.children():
            if child in blocks and type(child) not in staged:
                yield child
            else:
                yield from visit(child)

    return {names[block]: block for block in visit(model)}


def _is_composite(module: nn.Module) -> bool:
    return _is_called(module) and any(True for _ in module.children()) and _weights(module) > 0


def _are_alike(modules: list[nn.Module]) -> bool:
    return len(set(map(type, modules))) == 1


def _normalizes(module: nn.Module) -> bool:
    """Blocks that follow one another have norms of their own. Experts and heads, side by side, do not."""
    return any("Norm" in type(part).__name__ for part in module.modules())


def _has_nested_parts(module: nn.Module) -> bool:
    return sum(1 for part in module.modules() if any(True for _ in part.parameters(recurse=False))) > 2


def _routes(module: nn.Module) -> bool:
    """Whether the module applies weights of its own around the run, as a router does to experts."""
    return any(isinstance(child, (nn.Linear, nn.LayerNorm, nn.RMSNorm)) for child in module.children())


def _weights(module: nn.Module) -> int:
    return sum(1 for _ in module.parameters())


def block_names(model: nn.Module, regions: Selectors) -> list[str]:
    """The blocks that `limit` follows. With "auto" there may be none."""
    try:
        chosen = select(model, regions)
    except OptionError:
        if not isinstance(regions, str) or regions != "auto":
            raise
        return []
    return [name for name, block in chosen.items() if name and not isinstance(block, torch.jit.ScriptModule)]
