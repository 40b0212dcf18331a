"""A region, and the label of one call of it.

`RegionCall` is the only label. The tracer and `mark_regions` put it on nodes, Dynamo's subgraphs
carry it, and an eager recording names each of its segments by it.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxstruct._compat import torch_callers
from fxstruct._errors import OptionError, warn_once
from fxstruct._regions.policy import Choices, Contexts, KeptOps, split_choices
from fxstruct._regions.selectors import Selector, matching, no_match

CALLS_KEY = "fxstruct.calls"  # in metadata: the region calls that a node or subgraph ran in
_ANNOTATION = "fxstruct.region."  # begins a key of `meta["custom"]`, which export keeps and saves
_numbers = itertools.count()


class Warned(set[Hashable]):
    """The causes that have been reported. A copy of a model starts afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Warned, ()


@dataclasses.dataclass(eq=False)
class Region:
    """How to run one marked function or module."""

    name: str
    kept_ops: KeptOps | None = None
    stored: bool = False  # the opposite of a region: a part of one whose results are all kept
    context_fn: Callable[[], Contexts] | None = None  # as for torch.utils.checkpoint
    warned: set[Hashable] = dataclasses.field(default_factory=Warned)
    offload: bool = False
    serves_many_models: bool = False  # as a decorator's does
    is_block: bool = False  # it is only a unit of a plan, which decides what to keep of it

    def warn(self, cause: Hashable, message: str) -> None:
        """Warn once for each model."""
        model = torch_callers.outermost_caller(or_compiled=False) if self.serves_many_models else None
        warn_once(self.warned if model is None else warned_about(model), cause, message)


_warned: dict[object, Warned] = WeakIdKeyDictionary()  # type: ignore[assignment]


def warned_about(owner: object) -> Warned:
    """The warnings of whatever has no region of its own to remember them."""
    try:
        return _warned.setdefault(owner, Warned())
    except TypeError:  # it takes no weak reference
        return _warned.setdefault(type(owner), Warned())


@dataclasses.dataclass(eq=False)
class RegionCall:
    """Two calls of one region are two labels."""

    region: Region


def calls_of(labelled: fx.Node | fx.GraphModule) -> tuple[RegionCall, ...]:
    """The calls that a node, or the body of a checkpoint operator, ran in. The outermost is first."""
    calls: tuple[RegionCall, ...] = labelled.meta.get(CALLS_KEY, ())
    return calls


def set_calls(labelled: fx.Node | fx.GraphModule, calls: Iterable[RegionCall]) -> None:
    labelled.meta[CALLS_KEY] = tuple(calls)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def annotation(name: str, kept: str | None, stored: bool, offload: bool) -> tuple[str, str]:
    """The label of one call as a key and a value in text, for another library's tracer."""
    return f"{_ANNOTATION}{next(_numbers)}", json.dumps([name, kept, stored, offload])


def read_annotations(nodes: Iterable[fx.Node]) -> None:
    """Turn the annotations of `nodes` into labels."""
    calls: dict[str, RegionCall] = {}
    for node in nodes:
        custom = node.meta.get("custom", {})
        for key in [key for key in custom if str(key).startswith(_ANNOTATION)]:
            name, kept, stored, offload = json.loads(custom[key])
            region = Region(name, KeptOps.from_token(kept) if kept else None, stored, offload=offload)
            set_calls(node, (*calls_of(node), calls.setdefault(key, RegionCall(region))))
            node.meta["custom"] = {k: value for k, value in node.meta["custom"].items() if k != key}


def check_offload(offload: object) -> None:
    if not isinstance(offload, bool):
        raise OptionError(
            f"offload= is True or False, not {offload!r}. What a region stores is chosen by keep=."
        )


def kept_submodules(blocks: list[nn.Module], selectors: list[Selector]) -> list[nn.Module]:
    found = []
    for selector in selectors:
        inside = ((block, matching(block, selector, anywhere=True).values()) for block in blocks)
        matches = [module for block, modules in inside for module in modules if module is not block]
        if not matches:
            raise OptionError(f"keep=: {no_match(blocks[0], selector, also=('matmul', 'attention'))}")
        found += matches
    return found


def marks_for(blocks: dict[str, nn.Module], keep: Choices, offload: bool = False) -> dict[nn.Module, Region]:
    """The marks that make `blocks` regions. Raises before anything has been changed."""
    kept_ops, submodules = split_choices(keep)
    stored = kept_submodules(list(blocks.values()), submodules)
    marks = {module: Region(type(module).__name__, stored=True) for module in stored}
    warned = Warned()  # shared, so that like blocks warn once between them
    marks |= {m: Region(name, kept_ops, warned=warned, offload=offload) for name, m in blocks.items()}
    return marks
