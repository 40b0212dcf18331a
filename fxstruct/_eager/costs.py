"""The modelled time of an eager call, from its real arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_fakes
from fxstruct._ir import cost
from fxstruct._regions.operators import ALLOCATIONS, MATMULS, is_attention, is_named_attention, library_kind
from fxstruct._tiling.loop import Loop


class LoopCost(NamedTuple):
    """What larger tiles would change about a loop."""

    tiles: int
    fewest_tiles: int  # fewer would be no faster
    tile_seconds: float  # that each tile takes, however few its rows
    recomputes: bool  # its backward computes each tile again


def name_of(op: Any) -> str:
    return str(getattr(getattr(op, "overloadpacket", op), "__name__", "function"))


def seconds_of(
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    reads: Sequence[Tensor],
    results: Sequence[Tensor],
    rates: cost.Rates,
) -> float:
    if not results or name_of(op) in ALLOCATIONS:
        return rates.launch
    if args and isinstance(args[0], Loop):
        return _loop_seconds(args, rates)
    name, result, flops = name_of(op), results[0], 0.0
    if name in MATMULS:
        flops = 2 * result.numel() * args[1 if "add" in name else 0].shape[-1]
    elif name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        flops = 2 * (source if transposed else result).numel() * math.prod(weight.shape[1:])
    elif library_kind(op) == "matmul":
        flops = cost.library_flops(op, cost.by_name(op, args, kwargs), result)
    elif library_kind(op) or is_attention(name) or (isinstance(op, type) and is_named_attention(name)):
        flops = _attention_flops(op, cost.by_name(op, args, kwargs), reads) / rates.attention_share
    elif isinstance(op, type) and result.dim() > 1:  # a Function: each row is taken to meet each weight
        weights = sum(t.numel() for t in reads if t.dim() > 1 and torch_engine.is_weight(t))
        flops = 2 * math.prod(result.shape[:-1]) * weights
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    work = cost.work_of(name, "" if flops else getattr(op, "namespace", ""), is_random, result.device)
    moved = sum(tensor.nbytes for tensor in (*reads, *results))
    return cost.seconds(rates, flops, result.element_size() < 4, work * result.numel(), moved)


def _loop_seconds(args: Sequence[Any], rates: cost.Rates) -> float:
    loop, _, sizes, *_ = args
    flops, moved = (torch_fakes.evaluate(size, sizes) for size in (loop.flops, loop.moved_bytes))
    is_half = any(spec.dtype in (torch.float16, torch.bfloat16) for spec in loop.inputs)
    return cost.seconds(rates, flops, is_half, 0, 0) + cost.seconds(rates, 0, is_half, 0, moved)


def _attention_flops(op: Any, given: dict[str, Any], reads: Sequence[Tensor]) -> float:
    if len(reads) < 2 or reads[1].dim() < 2:
        return 0
    if isinstance(op, type):  # heads are taken to be fewer than positions, whichever come first
        flops = 4 * reads[0].numel() * max(reads[1].shape[-3:-1])
    elif name_of(op).startswith("_scaled_dot_product"):
        flops = 4 * reads[0].numel() * reads[1].shape[-2]
    else:
        flops = cost.library_flops(op, given, reads[0])
    return float(flops) / (2 if given.get("is_causal") or given.get("causal") else 1)


def loop_cost(args: Sequence[Any], rates: cost.Rates) -> LoopCost | None:
    """None unless these are the arguments of a loop over tiles."""
    if not args or not isinstance(args[0], Loop):
        return None
    loop, launcher, sizes, has_early_gradients, *inputs = args
    whole = [tensor for tensor, spec in zip(inputs, loop.inputs, strict=True) if not spec.split]
    # Each tile reads the whole inputs in forward and backward, and adds to their float32 gradients.
    moved = sum(2 * tensor.nbytes + (8 * tensor.numel() if tensor.requires_grad else 0) for tensor in whole)
    seconds = moved / rates.bandwidth + 3 * len(loop.body.steps) * rates.launch
    return LoopCost(
        launcher.count(loop, sizes), launcher.fewest(loop, sizes), seconds, not has_early_gradients
    )
