"""Memory that a library kernel takes for itself while it runs, which no graph shows.

The CPU rules were fitted to the allocator's record of single calls. The GPU rules are allowances.
"""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx

from fxstruct import _torch
from fxstruct._keep import is_attention
from fxstruct.passes._cost import argument, op_name, tensors_of
from fxstruct.passes._sizes import Size, bytes_of, elements, expression

_PER_THREAD = 16 * 1024


def is_channels_last(strides: Sequence[Any]) -> bool:
    return len(strides) > 3 and expression(strides[1]) == 1 and expression(strides[-1]) != 1


def _larger(*sizes: Size) -> Size:
    return max(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Max(*sizes)


def scratch(node: fx.Node, channels_last: bool = False) -> Size:
    """`channels_last` says that the compiler passes a convolution its operands in that layout."""
    return _untaken(node) + _working_memory(node, channels_last)


def _untaken(node: fx.Node) -> Size:
    """The results that nothing takes from a kernel that has several."""
    value = node.meta.get("val")
    if not isinstance(value, (tuple, list)):
        return 0
    taken = {user.args[1]: user for user in node.users if op_name(user) == "getitem"}
    return sum(_untaken(taken[i]) if i in taken else bytes_of(part) for i, part in enumerate(value))


def _working_memory(node: fx.Node, channels_last: bool) -> Size:
    name, results = op_name(node), tensors_of(node)
    if name in ("run_and_save_rng_state", "run_with_rng_state"):
        wrapped = next(arg for arg in node.args if _torch.is_operator(arg))
        dropout = wrapped is torch.ops.aten.native_dropout.default and results[-1].device.type == "cpu"
        return bytes_of(results[-2]) if dropout else 0
    if not results or getattr(node.target, "namespace", None) != "aten":
        return 0
    cpu = results[0].device.type == "cpu"
    if name in ("convolution", "convolution_backward"):
        return _convolution(node, cpu, channels_last)
    if is_attention(name):
        return _attention(node, cpu)
    if name == "_safe_softmax":
        return elements(results[0])
    if cpu and name in ("native_batch_norm_backward", "native_dropout", "native_dropout_backward"):
        return bytes_of(results[0])
    if name in ("mm", "bmm", "addmm", "baddbmm"):  # a broadcast operand is first written out in full
        operands = [arg.meta["val"] for arg in node.args[-2:] if isinstance(arg, fx.Node)]
        return sum(bytes_of(t) for t in operands if 0 in map(expression, t.stride()[-2:]))
    return 0


def _convolution(node: fx.Node, cpu: bool, channels_last: bool) -> Size:
    backward = op_name(node) == "convolution_backward"
    tensors = (
        argument(node, "input"),
        argument(node, "weight"),
        argument(node, "grad_output") if backward else tensors_of(node)[0],
    )
    source, weight, result = map(bytes_of, tensors)
    strided = any(step != 1 for step in argument(node, "stride"))
    if not cpu:
        return source + weight + result
    if (channels_last and tensors[0].dim() == 4) or any(
        is_channels_last(tensor.stride()) for tensor in tensors
    ):
        return (2 if backward else 1) * weight + _PER_THREAD * torch.get_num_threads()
    # oneDNN copies each operand to a blocked layout, and the result back.
    if backward:
        return (
            _larger(source + result, weight, 2 * source if strided else 0)
            + _PER_THREAD * torch.get_num_threads()
        )
    return _larger(source + weight, result)


def _attention(node: fx.Node, cpu: bool) -> Size:
    query, key = argument(node, "query"), argument(node, "key")
    backward = "backward" in op_name(node)
    if not cpu:
        return 4 * elements(query) if backward else 0  # the query's gradient is summed in float32
    queries, keys = expression(query.shape[-2]), expression(key.shape[-2])
    rows = 256 if not isinstance(queries, int) or queries >= 768 else 64 if queries >= 192 else 32
    columns = min(keys, 512) if isinstance(keys, int) else 512
    tiles = 2 * columns if backward else columns + expression(query.shape[-1]) + 2
    return 4 * rows * tiles * torch.get_num_threads()
