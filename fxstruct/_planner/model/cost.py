"""What a kernel costs: its effort, which the device's rates turn into time.

The rates here are assumed. On a GPU, a profiling step measures them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes
from fxstruct._compat.torch_ops import by_name, name_of
from fxstruct._compat.torch_tensors import is_parameter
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
    attention_flops: float  # in fused 16-bit attention
    bandwidth: float  # bytes per second
    link: float  # likewise, between the device and pinned host memory
    arithmetic: float  # element-wise operations per second
    launch: float  # seconds for each kernel


class Effort(NamedTuple):
    flops: float = 0
    rate: str = "flops"  # the field of `Rates` at which those run
    operations: int = 0  # element-wise
    moved: int = 0  # bytes
    kernels: int = 1

    def seconds(self, rates: Rates) -> float:
        """One kernel overlaps its arithmetic with its memory traffic. Several take turns."""
        compute: float = self.flops / getattr(rates, self.rate) + self.operations / rates.arithmetic
        moving = self.moved / rates.bandwidth
        return self.kernels * rates.launch + (max(compute, moving) if self.kernels == 1 else compute + moving)


_CPU = Rates(1.4e11, 2.8e11, 2.8e11, 2.5e10, math.inf, 4e10, 5e-6)
# A fast card on a slow link, so that no copy is taken to hide behind more work than there is.
UNMEASURED_GPU = Rates(5e13, 6.8e14, 3.4e14, 2.6e12, 3e9, 3e13, 3e-6)
# Element-wise work, in additions.
_WORK = {
    **dict.fromkeys(("exp", "log", "log1p", "expm1", "sigmoid", "silu", "_softmax", "_log_softmax"), 12),
    **dict.fromkeys(("tanh", "erf", "gelu", "sin", "cos", "var_mean", "native_layer_norm", "fused"), 20),
}
_RANDOM_WORK, _SERIAL_RANDOM_WORK = 30, 250  # on CPU every generator draws one number at a time
_QUANTIZING_WORK = 10
_UNKNOWN_WORK = 200  # a custom operator is probably heavy, or it would not have been written


def assumed_rates(device: torch.device) -> Rates:
    if device.type == "cpu":
        return _CPU
    return UNMEASURED_GPU._replace(flops=UNMEASURED_GPU.half_flops / 2) if uses_tf32() else UNMEASURED_GPU


def machine_of(device: torch.device) -> Machine:
    return Machine(_CPU_MARGIN if device.type == "cpu" else _GPU_MARGIN, assumed_rates(device).link)


def ample_tile(device: torch.device) -> AmpleTile:
    """The tile whose products far outlast the reading of their weights, and its kernels their launch.

    No timing goes into it, since the size of tiles decides how sums are rounded.
    """
    rates = assumed_rates(device)
    flops = rates.flops if device.type == "cpu" else rates.half_flops
    return AmpleTile(24 * flops / rates.bandwidth, 64 * rates.launch * rates.bandwidth)


def uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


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
    if is_random and not is_attention(name):
        return _SERIAL_RANDOM_WORK if device.type == "cpu" else _RANDOM_WORK
    if is_kernel_library(namespace) and "quant" in name:
        return _QUANTIZING_WORK
    return _WORK.get(name, 1 if namespace in ("aten", "prims", "") else _UNKNOWN_WORK)


class LoopCost(NamedTuple):
    """How a loop is tiled."""

    widest_bytes: int  # of any value in it, were it whole
    tiles: int
    fewest_tiles: int  # fewer would be no faster
    recomputes: bool  # its backward computes each tile again


def effort_of(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], reads: Sequence[Tensor], results: Sequence[Tensor]
) -> Effort:
    if not results or name_of(op) in ALLOCATIONS:
        return Effort()
    if args and isinstance(args[0], Loop):
        return _loop_effort(args)
    name, result, flops = name_of(op), results[0], 0.0
    rate = "half_flops" if result.element_size() < 4 else "flops"
    if name in MATMULS:
        flops = 2 * result.numel() * args[1 if "add" in name else 0].shape[-1]
    elif name == "convolution":
        source, weight, transposed = args[0], args[1], args[6]
        flops = 2 * (source if transposed else result).numel() * math.prod(weight.shape[1:])
    elif library_kind(op) == "matmul":
        flops = library_flops(op, by_name(op, args, kwargs), result)
    elif library_kind(op) or is_attention(name) or (isinstance(op, type) and is_named_attention(name)):
        flops = _attention_flops(op, by_name(op, args, kwargs), reads)
        rate = "attention_flops" if result.element_size() < 4 else rate
    elif isinstance(op, type) and result.dim() > 1:  # a Function: each row is taken to meet each weight
        weights = sum(t.numel() for t in reads if t.dim() > 1 and is_parameter(t))
        flops = 2 * math.prod(result.shape[:-1]) * weights
    is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    work = work_of(name, "" if flops else getattr(op, "namespace", ""), is_random, result.device)
    moved = sum(tensor.nbytes for tensor in (*reads, *results))
    return Effort(flops, rate, work * result.numel(), moved)


def _loop_effort(args: Sequence[Any]) -> Effort:
    loop, _, sizes, *_ = args
    flops, moved = (torch_fakes.evaluate(size, sizes) for size in (loop.flops, loop.moved_bytes))
    is_half = any(spec.dtype in (torch.float16, torch.bfloat16) for spec in loop.inputs)
    return Effort(flops, "half_flops" if is_half else "flops", moved=moved, kernels=2)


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


def loop_cost(args: Sequence[Any]) -> LoopCost | None:
    """None unless these are the arguments of a loop over tiles."""
    if not args or not isinstance(args[0], Loop):
        return None
    loop, launcher, sizes, has_early_gradients, *_ = args
    widest = torch_fakes.evaluate(loop.widest_bytes, sizes)
    return LoopCost(
        widest, launcher.count(loop, sizes), launcher.fewest(loop, sizes), not has_early_gradients
    )
