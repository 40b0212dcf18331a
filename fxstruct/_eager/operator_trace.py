"""What one careful step did: its operators, their results, and when backward asked for them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_engine
from fxstruct._ir import cost
from fxstruct._ir.step import OperatorCost
from fxstruct._regions.operators import MATMULS, is_attention


class Entry(NamedTuple):
    """One operator of forward. Buffers are numbered, and a storage gets a new number at each write."""

    op: object
    name: str
    section: int
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    places: tuple[int, ...]  # of each write, among the results and then the written arguments
    overwrites: tuple[int, ...]
    cost: OperatorCost
    repeatable: bool
    end: float
    nbytes: int  # of its results


class Request(NamedTuple):
    """Backward's call for one saved buffer, which may have had to be recomputed."""

    buffer: int | None  # None for a tensor from outside the step
    node: int
    start: float
    end: float


@dataclasses.dataclass
class OperatorTrace:
    start: float
    offloads: bool  # what it keeps at a cut goes to the host
    entries: list[Entry] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)
    sections: list[str] = dataclasses.field(default_factory=list)  # the block that each is, or ""
    requests: list[Request] = dataclasses.field(default_factory=list)
    released: dict[int, int] = dataclasses.field(default_factory=dict)  # after how many entries
    saved: set[int] = dataclasses.field(default_factory=set)
    kept: set[int] = dataclasses.field(default_factory=set)  # in this step
    fixed: set[int] = dataclasses.field(default_factory=set)  # kept in every step
    constant: set[int] = dataclasses.field(default_factory=set)  # as large on any amount of data
    edges: list[set[int]] = dataclasses.field(default_factory=list)  # what is alive at the end of each block
    deferred: list[int] = dataclasses.field(default_factory=list)  # the bytes of each deferred tensor
    is_quadratic: bool = False  # it holds scores for each pair of positions


def name_of(op: Any) -> str:
    return str(getattr(getattr(op, "overloadpacket", op), "__name__", "function"))


def compares_all_pairs(name: str, results: Sequence[Tensor]) -> bool:
    return name in ("bmm", "baddbmm") and results[0].shape[-1] == results[0].shape[-2]


def effort_of(
    op: Any, args: Sequence[Any], reads: Sequence[Tensor], results: Sequence[Tensor]
) -> OperatorCost:
    """What running `op` again would cost, in the terms that price a graph's kernels."""
    if not results:
        return OperatorCost()
    name, result = name_of(op), results[0]
    flops = 0
    if name in MATMULS:
        flops = 2 * result.numel() * args[1 if "add" in name else 0].shape[-1]
    elif name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        flops = 2 * (source if transposed else result).numel() * math.prod(weight.shape[1:])
    elif is_attention(name) and len(reads) > 1 and reads[1].dim() > 1:
        flops = 4 * reads[0].numel() * reads[1].shape[-2]
    elif isinstance(op, type) and result.dim() > 1:  # a Function: each row is taken to meet each weight
        weights = sum(t.numel() for t in reads if t.dim() > 1 and torch_engine.is_weight(t))
        flops = 2 * math.prod(result.shape[:-1]) * weights
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    work = cost.work_of(name, getattr(op, "namespace", "function"), is_random, result.device)
    return OperatorCost(flops, result.element_size() < 4, (work * result.numel(),))
