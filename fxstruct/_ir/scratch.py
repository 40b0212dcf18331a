"""Memory that a library kernel takes for itself while it runs, which no graph shows.

The CPU rules were fitted to the allocator's record of single calls.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxstruct._compat import torch_ops
from fxstruct._ir.cost import argument, op_name, tensors_of
from fxstruct._ir.scratch_cuda import cuda_scratch
from fxstruct._regions.operators import DENSE_MATMULS, is_attention
from fxstruct._sizes import Size, bytes_of, elements, evaluator, expression, larger, rounded_up

_PER_THREAD = 16 * 1024
_BLOCK = 16  # channels, in oneDNN's widest layout
_WIDEST_KERNEL, _WIDEST_DEPTHWISE_KERNEL = 14, 3  # that oneDNN's backward has direct code for
_ROW_MAJOR_ONLY = ("layer_norm", "softmax", "nll_loss", "embedding_dense_backward")
_EITHER_LAYOUT = ("group_norm", "upsample", "pool2d", "pool3d")


def is_channels_last(strides: Sequence[Any]) -> bool:
    return len(strides) > 3 and expression(strides[1]) == 1 and expression(strides[-1]) != 1


def scratch(node: fx.Node, channels_last: bool = False) -> Size:
    """Return the bytes that the kernel of `node` holds while it runs, beyond its used results.

    `channels_last` says that the compiler passes a convolution its operands in that layout.
    """
    return _untaken(node) + working_memory(node, channels_last)


def _untaken(node: fx.Node) -> Size:
    """The results that nothing takes from a kernel that has several."""
    value = node.meta.get("val")
    if not isinstance(value, (tuple, list)):
        return 0
    taken = {user.args[1]: user for user in node.users if op_name(user) == "getitem"}
    return sum(_untaken(taken[i]) if i in taken else bytes_of(part) for i, part in enumerate(value))


def working_memory(node: fx.Node, channels_last: bool = False) -> Size:
    name, results = op_name(node), tensors_of(node)
    if name in ("run_and_save_rng_state", "run_with_rng_state"):
        wrapped = next(arg for arg in node.args if torch_ops.is_operator(arg))
        dropout = wrapped is torch.ops.aten.native_dropout.default and results[-1].device.type == "cpu"
        return bytes_of(results[-2]) if dropout else 0
    if not results or getattr(node.target, "namespace", None) != "aten":
        return 0
    cpu = results[0].device.type == "cpu"
    if not cpu and (size := cuda_scratch(node)) != 0:
        return size
    if cpu and name in ("convolution", "convolution_backward"):
        return _convolution(node, channels_last)
    if cpu and is_attention(name):
        return _attention(node)
    if name == "_safe_softmax":
        return elements(results[0])
    if cpu and name in ("native_batch_norm_backward", "native_dropout", "native_dropout_backward"):
        return bytes_of(results[0])
    operands = [tensor for arg in node.args if isinstance(arg, fx.Node) for tensor in tensors_of(arg)]
    if name in DENSE_MATMULS:  # an operand that BLAS cannot stride is first written out
        strides = [(tensor, [*map(expression, tensor.stride()[-2:])]) for tensor in operands[-2:]]
        return sum(bytes_of(tensor) for tensor, steps in strides if 0 in steps or 1 not in steps)
    if name == "roll" and len(argument(node, "dims")) > 1:
        return bytes_of(results[0])
    if any(part in name for part in _ROW_MAJOR_ONLY):
        return _repacked(operands)
    if any(part in name for part in _EITHER_LAYOUT):
        return _repacked(operands, is_channels_last(results[0].stride()))
    return 0


def _is_packed(tensor: Tensor, channels_last: bool) -> bool:
    """Whether the tensor is dense in that layout. It is asked without adding a guard."""
    order, evaluate, expected = [*range(tensor.dim())], evaluator({}), 1
    for dim in reversed([0, *order[2:], 1] if channels_last and len(order) > 2 else order):
        size, stride = (evaluate(expression(value)) for value in (tensor.shape[dim], tensor.stride(dim)))
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _repacked(tensors: Iterable[Tensor], channels_last: bool = False) -> Size:
    """The copies that a kernel makes of operands that are not in the layout it works in."""
    return sum(bytes_of(tensor) for tensor in tensors if not _is_packed(tensor, channels_last))


def _padded(size: Size, channels: Any) -> Size:
    """`size`, with its channels rounded up to whole blocks."""
    count = expression(channels)
    if not isinstance(count, int) or count % _BLOCK == 0:
        return size
    padded = size * rounded_up(count, _BLOCK)
    return padded // count if isinstance(padded, int) else padded / count


def _convolution(node: fx.Node, converted: bool) -> Size:
    """Return oneDNN's scratch for a convolution or its backward: layout copies and per-thread sums."""
    backward = op_name(node) == "convolution_backward"
    source, weight = argument(node, "input"), argument(node, "weight")
    result = argument(node, "grad_output") if backward else tensors_of(node)[0]
    source_size, weight_size, result_size = map(bytes_of, (source, weight, result))
    converted = converted and source.dim() == 4
    channels_last = converted or any(is_channels_last(tensor.stride()) for tensor in (source, weight))
    operands = (source, weight, result) if backward else (source, weight)
    size = 0 if converted else _repacked(operands, channels_last)
    threads, transposed = torch.get_num_threads(), argument(node, "transposed")
    groups, width = expression(argument(node, "groups")), evaluator({})(expression(weight.shape[-1]))
    if backward or channels_last:
        size += _PER_THREAD * threads * (20 if transposed else 1)
    if backward and width > _WIDEST_KERNEL:  # each thread sums gradients of its own, by matrix products
        return size + 5 * threads * weight_size
    if channels_last and backward and groups != 1 and width > _WIDEST_DEPTHWISE_KERNEL:
        return size + _padded(_padded(weight_size, expression(weight.shape[0]) // groups), weight.shape[1])
    if channels_last:
        return size + (2 if backward else 1) * weight_size
    # oneDNN copies each operand to a blocked layout, and the result back. It reads an image as it is.
    blocked_source = 0 if expression(source.shape[1]) in (1, 2, 3) else _padded(source_size, source.shape[1])
    blocked_result = _padded(result_size, result.shape[1])
    if backward:
        scatters = groups == 1 and any(step != 1 for step in argument(node, "stride"))
        return size + larger(
            blocked_source + blocked_result, weight_size, 2 * blocked_source if scatters else 0
        )
    while_running = blocked_source + weight_size + blocked_result - result_size
    return size + larger(while_running, blocked_result * (2 if transposed else 1))


def _attention(node: fx.Node) -> Size:
    query, key = argument(node, "query"), argument(node, "key")
    backward = "backward" in op_name(node)
    queries, keys = expression(query.shape[-2]), expression(key.shape[-2])
    rows = 256 if not isinstance(queries, int) or queries >= 768 else 64 if queries >= 192 else 32
    columns = min(keys, 512) if isinstance(keys, int) else 512
    tiles = 2 * columns if backward else columns + expression(query.shape[-1]) + 2
    return 4 * rows * tiles * torch.get_num_threads()
