"""A region, and the label of one call of it."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from fxstruct._regions.policy import KeptOps

CALLS_KEY = "fxstruct.calls"  # in a node's metadata: the region calls that it ran in


@dataclasses.dataclass(eq=False)
class Region:
    """How to run one marked function or module."""

    name: str
    kept_ops: KeptOps | None = None
    stored: bool = False  # the opposite of a region: a part of one whose results are all kept
    context_fn: Callable[[], Any] | None = None  # as for torch.utils.checkpoint
    warned: set[Hashable] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(eq=False)
class RegionCall:
    region: Region
