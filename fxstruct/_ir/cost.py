"""What a kernel costs in time.

Nothing is timed: rates come from a table, so that every run and every rank plans alike. Only their
ratios matter.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_ops
from fxstruct._config import CPU_MARGIN, GPU_MARGIN
from fxstruct._planner.actions import Machine
from fxstruct._regions.operators import MATMULS, is_attention, is_kernel_library, library_kind
from fxstruct._sizes import Size, elements, expression
from fxstruct._structure import tensors_in
from fxstruct._tiling.loop import AmpleTile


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
    return Machine(CPU_MARGIN if device.type == "cpu" else GPU_MARGIN, rates_for(device).link)


def ample_tile(device: torch.device) -> AmpleTile:
    """The tile whose products far outlast the reading of their weights, and its kernels their launch."""
    rates = rates_for(device)
    flops = rates.flops if device.type == "cpu" else rates.half_flops
    return AmpleTile(24 * flops / rates.bandwidth, 64 * rates.launch * rates.bandwidth)


def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def op_name(node: fx.Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", packet))


def tensors_of(node: fx.Node) -> list[Tensor]:
    return tensors_in(node.meta.get("val"))


def argument(node: fx.Node, name: str) -> Any:
    """An argument of an ATen call by name, with a tensor's example value in place of its node."""
    for position, declared in enumerate(torch_ops.schema(node.target).arguments):
        if declared.name == name:
            value = (
                node.args[position]
                if position < len(node.args)
                else node.kwargs.get(name, declared.default_value)
            )
            return value.meta.get("val") if isinstance(value, fx.Node) else value
    return None


def flops(node: fx.Node) -> Size:
    """The multiplications and additions of a matrix product, convolution or attention. Otherwise 0."""
    name = op_name(node)
    if library_kind(node.target) and tensors_of(node):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
        return library_flops(node.target, by_name(node.target, args, kwargs), tensors_of(node)[0])
    if name not in (*MATMULS, "convolution", "convolution_backward") and not is_attention(name):
        return 0
    inputs = [arg.meta["val"] for arg in node.args if isinstance(arg, fx.Node)]
    if name in MATMULS:
        left = inputs[1 if "add" in name else 0]
        return 2 * elements(tensors_of(node)[0]) * expression(left.shape[-1])
    if is_attention(name):
        query, key = argument(node, "query"), argument(node, "key")
        # Two products forward and five backward. Causal tiling saves less than it should, so it is ignored.
        return (10 if "backward" in name else 4) * elements(query) * expression(key.shape[-2])
    output = inputs[0] if "backward" in name else tensors_of(node)[0]
    positions = argument(node, "input") if argument(node, "transposed") else output
    weight = argument(node, "weight")
    return (
        (4 if "backward" in name else 2) * elements(positions) * math.prod(map(expression, weight.shape[1:]))
    )


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that were given, by their names in the operator's schema."""
    declared = torch_ops.schema(op).arguments if torch_ops.is_operator(op) else ()
    return {argument.name: arg for argument, arg in zip(declared, args, strict=False)} | dict(kwargs)


def library_flops(op: Any, given: Mapping[str, Any], result: Tensor) -> Size:
    """The work of a kernel library's product, or of attention that has its heads after its positions."""
    if library_kind(op) == "matmul":
        return 2 * elements(result) * expression(tensors_in(list(given.values()))[0].shape[-1])
    query, key = given.get("q", given.get("query")), given.get("k", given.get("key"))
    if not isinstance(query, Tensor) or not isinstance(key, Tensor) or key.dim() < 3:
        return 0
    is_packed = key.dim() == 3
    longest = given.get("max_seqlen_k", given.get("max_k")) if is_packed else None
    length = expression(longest if isinstance(longest, int | torch.SymInt) else key.shape[-3])
    return (10 if "backward" in op.__name__ or "bwd" in op.__name__ else 4) * elements(query) * length


def arithmetic(node: fx.Node) -> Size:
    """The element-wise work of a node, in additions."""
    results = tensors_of(node)
    if not results:
        return 0
    tags = getattr(node.target, "tags", ())
    namespace = getattr(node.target, "namespace", "")
    work = work_of(op_name(node), namespace, torch.Tag.nondeterministic_seeded in tags, results[0].device)
    reduced = tensors_of(node.all_input_nodes[0]) if torch.Tag.reduction in tags else None
    return work * elements((reduced or results)[0])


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
