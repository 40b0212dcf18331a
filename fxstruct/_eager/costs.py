"""The modelled time of an eager call, from its real arguments."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_fakes, torch_ops
from fxstruct._ir import cost
from fxstruct._regions.operators import MATMULS, is_attention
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
    if not results:
        return rates.launch
    if args and isinstance(args[0], Loop):
        return _loop_seconds(args, rates)
    name, result, flops = name_of(op), results[0], 0.0
    if name in MATMULS:
        flops = 2 * result.numel() * args[1 if "add" in name else 0].shape[-1]
    elif name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        flops = 2 * (source if transposed else result).numel() * math.prod(weight.shape[1:])
    elif is_attention(name) and len(reads) > 1 and reads[1].dim() > 1:
        flops = 4 * reads[0].numel() * reads[1].shape[-2] / rates.attention_share
        flops /= 2 if _is_causal(op, args, kwargs) else 1
    elif isinstance(op, type) and result.dim() > 1:  # a Function: each row is taken to meet each weight
        weights = sum(t.numel() for t in reads if t.dim() > 1 and torch_engine.is_weight(t))
        flops = 2 * math.prod(result.shape[:-1]) * weights
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    work = cost.work_of(name, getattr(op, "namespace", ""), is_random, result.device)
    moved = sum(tensor.nbytes for tensor in (*reads, *results))
    return cost.seconds(rates, flops, result.element_size() < 4, work * result.numel(), moved)


def _loop_seconds(args: Sequence[Any], rates: cost.Rates) -> float:
    loop, _, sizes, *_ = args
    flops, moved = (torch_fakes.evaluate(size, sizes) for size in (loop.flops, loop.moved_bytes))
    is_half = any(spec.dtype in (torch.float16, torch.bfloat16) for spec in loop.inputs)
    return cost.seconds(rates, flops, is_half, 0, 0) + cost.seconds(rates, 0, is_half, 0, moved)


def _is_causal(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    names = (
        [argument.name for argument in torch_ops.schema(op).arguments] if torch_ops.is_operator(op) else []
    )
    given = dict(zip(names, args, strict=False)) | kwargs
    return bool(given.get("is_causal") or given.get("causal"))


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
