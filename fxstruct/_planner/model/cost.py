"""What a kernel costs in time.

Nothing is timed: rates come from a table, so that every run and every rank plans alike. Only their
ratios matter.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_engine, torch_fakes, torch_ops
from fxstruct._planner.actions import Machine
from fxstruct._regions.operators import (
    ALLOCATIONS,
    MATMULS,
    is_attention,
    is_kernel_library,
    is_named_attention,
    library_kind,
)
from fxstruct._structure import tensors_in
from fxstruct._tiling.loop import AmpleTile, Loop

# For scalars and generator states, which no model shows. The least at which the tests of budgets fit.
_CPU_MARGIN = 0.003
# A caching allocator hands out larger blocks than were asked for. Chosen on the null CUDA runtime.
_GPU_MARGIN = 0.03


class Rates(NamedTuple):
    flops: float  # per second, in float32 matrix multiplications
    half_flops: float
    bandwidth: float  # bytes per second
    arithmetic: float  # element-wise operations per second
    launch: float  # seconds for each kernel
    attention_share: float = 1.0  # of the rate of matrix products, that fused attention reaches
    link: float = math.inf  # bytes per second between the device and pinned host memory


_CPU = Rates(1.4e11, 2.8e11, 2.5e10, 4e10, 5e-6)
_GPUS = {  # from this compute capability on: V100, A100, RTX 4090, H100
    (7, 0): Rates(1.4e13, 9e13, 8e11, 7e12, 5e-6, 0.4, 1.2e10),
    (8, 0): Rates(1.8e13, 2.4e14, 1.4e12, 1e13, 4e-6, 0.8, 2.4e10),
    (8, 9): Rates(5.5e13, 1.55e14, 8.8e11, 3e13, 3e-6, 0.9, 2.4e10),
    (9, 0): Rates(5e13, 6.8e14, 2.6e12, 3e13, 3e-6, 0.5, 4.8e10),
}
# Element-wise work, in additions.
_WORK = {
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "sigmoid", "silu", "_softmax", "_log_softmax"), 12),
    **dict.fromkeys(("tanh", "erf", "gelu", "sin", "cos", "var_mean", "native_layer_norm", "fused"), 20),
}
_FUSED_RANDOM_WORK = {"inductor_random": 120, "inductor_randint": 120}
_SERIAL_RANDOM_WORK = 250  # on CPU every generator draws one number at a time, Inductor's included
_QUANTIZING_WORK = 10
_UNKNOWN_WORK = 200  # a custom operator is probably heavy, or it would not have been written


def rates_for(device: torch.device) -> Rates:
    if device.type == "cpu":
        return _CPU
    if device.type != "cuda" or not torch.cuda.is_available():
        return _GPUS[8, 0]
    capability = torch.cuda.get_device_capability(device)
    rates = _GPUS[max((known for known in _GPUS if known <= capability), default=min(_GPUS))]
    return rates._replace(flops=rates.half_flops / 2) if _uses_tf32() else rates


def machine_of(device: torch.device) -> Machine:
    return Machine(_CPU_MARGIN if device.type == "cpu" else _GPU_MARGIN, rates_for(device).link)


def ample_tile(device: torch.device) -> AmpleTile:
    """The tile whose products far outlast the reading of their weights, and its kernels their launch."""
    rates = rates_for(device)
    flops = rates.flops if device.type == "cpu" else rates.half_flops
    return AmpleTile(24 * flops / rates.bandwidth, 64 * rates.launch * rates.bandwidth)


def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, or their defaults, by their names in the operator's schema."""
    declared = torch_ops.schema(op).arguments if torch_ops.is_operator(op) else ()
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def library_flops(op: Any, given: Mapping[str, Any], result: Tensor) -> int:
    """The work of a kernel library's product, or of attention that has its heads after its positions."""
    if library_kind(op) == "matmul":
        return 2 * result.numel() * tensors_in(list(given.values()))[0].shape[-1]
    query, key = given.get("q", given.get("query")), given.get("k", given.get("key"))
    if not isinstance(query, Tensor) or not isinstance(key, Tensor) or key.dim() < 3:
        return 0
    is_packed = key.dim() == 3
    longest = given.get("max_seqlen_k", given.get("max_k")) if is_packed else None
    return 4 * query.numel() * (longest if isinstance(longest, int) else key.shape[-3])


def work_of(name: str, namespace: str, is_random: bool, device: torch.device) -> int:
    """An operator's work for each element, in additions."""
    if name in _FUSED_RANDOM_WORK or (is_random and not is_attention(name)):
        return _SERIAL_RANDOM_WORK if device.type == "cpu" else _FUSED_RANDOM_WORK.get(name, 30)
    if is_kernel_library(namespace) and "quant" in name:
        return _QUANTIZING_WORK
    return _WORK.get(name, 1 if namespace in ("aten", "prims", "") else _UNKNOWN_WORK)


def seconds(rates: Rates, flop_count: float, half: bool, operations: int, moved: int) -> float:
    """A kernel overlaps its arithmetic with its memory traffic, and takes the longer of the two."""
    compute = flop_count / (rates.half_flops if half else rates.flops) + operations / rates.arithmetic
    return rates.launch + max(compute, moved / rates.bandwidth)


class LoopCost(NamedTuple):
    """What larger tiles would change about a loop."""

    widest_bytes: int  # of any value in it, were it whole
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
    rates: Rates,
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
        flops = library_flops(op, by_name(op, args, kwargs), result)
    elif library_kind(op) or is_attention(name) or (isinstance(op, type) and is_named_attention(name)):
        flops = _attention_flops(op, by_name(op, args, kwargs), reads) / rates.attention_share
    elif isinstance(op, type) and result.dim() > 1:  # a Function: each row is taken to meet each weight
        weights = sum(t.numel() for t in reads if t.dim() > 1 and torch_engine.is_weight(t))
        flops = 2 * math.prod(result.shape[:-1]) * weights
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    work = work_of(name, "" if flops else getattr(op, "namespace", ""), is_random, result.device)
    moved = sum(tensor.nbytes for tensor in (*reads, *results))
    return seconds(rates, flops, result.element_size() < 4, work * result.numel(), moved)


def _loop_seconds(args: Sequence[Any], rates: Rates) -> float:
    loop, _, sizes, *_ = args
    flops, moved = (torch_fakes.evaluate(size, sizes) for size in (loop.flops, loop.moved_bytes))
    is_half = any(spec.dtype in (torch.float16, torch.bfloat16) for spec in loop.inputs)
    return seconds(rates, flops, is_half, 0, 0) + seconds(rates, 0, is_half, 0, moved)


def _attention_flops(op: Any, given: dict[str, Any], reads: Sequence[Tensor]) -> float:
    if len(reads) < 2 or reads[1].dim() < 2:
        return 0
    if isinstance(op, type):  # heads are taken to be fewer than positions, whichever come first
        flops = 4 * reads[0].numel() * max(reads[1].shape[-3:-1])
    elif name_of(op).startswith("_scaled_dot_product"):
        flops = 4 * reads[0].numel() * reads[1].shape[-2]
    else:
        flops = library_flops(op, given, reads[0])
    return float(flops) / (2 if given.get("is_causal") or given.get("causal") else 1)


def loop_cost(args: Sequence[Any], rates: Rates) -> LoopCost | None:
    """None unless these are the arguments of a loop over tiles."""
    if not args or not isinstance(args[0], Loop):
        return None
    loop, launcher, sizes, has_early_gradients, *inputs = args
    whole = [tensor for tensor, spec in zip(inputs, loop.inputs, strict=True) if not spec.split]
    # Each tile reads the whole inputs in forward and backward, and adds to their float32 gradients.
    moved = sum(2 * tensor.nbytes + (8 * tensor.numel() if tensor.requires_grad else 0) for tensor in whole)
    seconds = moved / rates.bandwidth + 3 * len(loop.body.steps) * rates.launch
    widest = torch_fakes.evaluate(loop.widest_bytes, sizes)
    return LoopCost(
        widest, launcher.count(loop, sizes), launcher.fewest(loop, sizes), seconds, not has_early_gradients
    )
