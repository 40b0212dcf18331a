"""Memory that a library kernel takes for itself while it runs, where no allocator reports it.

The rules were fitted to the allocator's record of single calls, on a CPU and on a simulated H100. cuDNN's
engines ask for no workspace there, so for convolutions and its grouped attention they are allowances.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_tensors
from fxstruct._compat.torch_ops import by_name
from fxstruct._regions.operators import DENSE_MATMULS, is_attention
from fxstruct._sizes import bytes_of, rounded_up
from fxstruct._structure import listed_tensors

_PER_THREAD = 16 * 1024
_BLOCK = 16  # channels, in oneDNN's widest layout
_WIDEST_KERNEL, _WIDEST_DEPTHWISE_KERNEL = 14, 3  # that oneDNN's backward has direct code for
_ROW_MAJOR_ONLY = ("layer_norm", "softmax", "nll_loss", "embedding_dense_backward")
_EITHER_LAYOUT = ("group_norm", "upsample", "pool2d", "pool3d")
_PER_SORTED_INDEX = 48  # bytes: the linear index, its order, and the radix sort's copies of both
_LONGEST_SORT_IN_PLACE, _SHORTEST_SORT_BY_ROW = 4096, 1_000_000
_MOST_UNSORTED_LOOKUPS = 3072
_SHORTEST_SPLIT_REDUCTION, _REDUCTION_BLOCK = 1024, 128
_ACCUMULATOR_BYTES = {"sum": 4, "mean": 4, "prod": 4, "amax": 4, "amin": 4, "linalg_vector_norm": 4}
_ACCUMULATOR_BYTES |= dict.fromkeys(("var", "std", "var_mean"), 16)
# These are written in terms of other operators, and make this many temporaries like their first operand.
_TEMPORARIES = {
    "_softmax_backward_data": 1, "logsumexp": 1, "mse_loss": 1, "smooth_l1_loss": 1, "huber_loss": 1,
    "binary_cross_entropy_with_logits": 2,
}  # fmt: skip


def scratch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> int:
    """Return the bytes that a call holds while it runs, beyond its result."""
    tensors = listed_tensors(args, result)
    if op.namespace != "aten" or not all(map(torch_tensors.is_ordinary, tensors)):
        return 0
    results = listed_tensors(result)
    return _scratch(op.overloadpacket.__name__, by_name(op, args, kwargs), results) if results else 0


def _scratch(name: str, given: Mapping[str, Any], results: Sequence[Tensor]) -> int:
    cpu = results[0].device.type == "cpu"
    if not cpu and (size := cuda_scratch(name, given, results)):
        return size
    if cpu and name in ("convolution", "convolution_backward"):
        return _convolution(given, given.get("grad_output", results[0]))
    if cpu and is_attention(name):
        return _attention(given["query"], given["key"], "backward" in name)
    if name == "_safe_softmax":
        return results[0].numel()
    if cpu and name in ("native_batch_norm_backward", "native_dropout", "native_dropout_backward"):
        return bytes_of(results[0])
    operands = [value for value in given.values() if isinstance(value, Tensor)]
    if name in DENSE_MATMULS:  # an operand that BLAS cannot stride is first written out
        return sum(bytes_of(t) for t in operands[-2:] if 0 in t.stride()[-2:] or 1 not in t.stride()[-2:])
    if name == "roll" and len(given["dims"]) > 1:
        return bytes_of(results[0])
    if any(part in name for part in _ROW_MAJOR_ONLY):
        return _repacked(operands)
    if any(part in name for part in _EITHER_LAYOUT):
        return _repacked(operands, _is_channels_last(results[0]))
    return 0


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and tensor.stride(1) == 1 and tensor.stride(-1) != 1


def _repacked(tensors: Iterable[Tensor], channels_last: bool = False) -> int:
    """The copies that a kernel makes of operands that are not in the layout it works in."""
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    wanted = ((tensor, layouts.get(tensor.dim(), torch.contiguous_format)) for tensor in tensors)
    return sum(bytes_of(t) for t, layout in wanted if not t.is_contiguous(memory_format=layout))


def _padded(size: int, channels: int) -> int:
    """`size`, with its channels rounded up to whole blocks."""
    return size * rounded_up(channels, _BLOCK) // max(channels, 1)


def _convolution(given: Mapping[str, Any], result: Tensor) -> int:
    """Return oneDNN's scratch for a convolution or its backward: layout copies and per-thread sums."""
    source, weight, backward = given["input"], given["weight"], "grad_output" in given
    source_size, weight_size, result_size = map(bytes_of, (source, weight, result))
    channels_last = _is_channels_last(source) or _is_channels_last(weight)
    size = _repacked((source, weight, result) if backward else (source, weight), channels_last)
    threads, transposed, groups = torch.get_num_threads(), given["transposed"], given["groups"]
    is_pointwise = {*weight.shape[2:], *given["stride"], *given["dilation"]} == {1}
    if is_pointwise and threads == groups == 1 and len(source) < 16 and source.dtype is torch.float32:
        return size  # torch then calls a plain product, and not oneDNN
    if backward or channels_last:
        size += _PER_THREAD * threads * (20 if transposed else 1)
    if backward and weight.shape[-1] > _WIDEST_KERNEL:  # each thread sums gradients of its own, by products
        return size + 5 * threads * weight_size
    if channels_last and backward and groups != 1 and weight.shape[-1] > _WIDEST_DEPTHWISE_KERNEL:
        return size + _padded(_padded(weight_size, weight.shape[0] // groups), weight.shape[1])
    if channels_last:
        return size + (2 if backward else 1) * weight_size
    # oneDNN copies each operand to a blocked layout, and the result back. It reads an image as it is.
    blocked_source = 0 if source.shape[1] <= 3 else _padded(source_size, source.shape[1])
    blocked_result = _padded(result_size, result.shape[1])
    if backward:
        scatters = groups == 1 and any(step != 1 for step in given["stride"])
        return size + max(blocked_source + blocked_result, weight_size, 2 * blocked_source if scatters else 0)
    while_running = blocked_source + weight_size + blocked_result - result_size
    return size + max(while_running, blocked_result * (2 if transposed else 1))


def _attention(query: Tensor, key: Tensor, backward: bool) -> int:
    rows = 256 if query.shape[-2] >= 768 else 64 if query.shape[-2] >= 192 else 32
    columns = min(key.shape[-2], 512)
    tiles = 2 * columns if backward else columns + query.shape[-1] + 2
    return 4 * rows * tiles * torch.get_num_threads()


def cuda_scratch(name: str, given: Mapping[str, Any], results: Sequence[Tensor]) -> int:
    if name in ("convolution", "convolution_backward"):
        return sum(map(bytes_of, (given["input"], given["weight"], given.get("grad_output", results[0]))))
    if is_attention(name):
        return _attention_backward(name, given["query"], given["key"]) if "backward" in name else 0
    if name in _TEMPORARIES:
        return _TEMPORARIES[name] * bytes_of(next(iter(given.values())))
    if name in _ACCUMULATOR_BYTES:
        return _reduction(name, given["self"], given.get("dim"), results[0])
    if name == "embedding_dense_backward":
        return _embedding_backward(given["indices"].numel(), results[0])
    if name == "sort":
        return _sort(given["self"], given.get("dim", -1))
    if name == "topk" and given.get("sorted", True):
        sorting = _sort(results[0], given.get("dim", -1))
        return sorting and sorting + sum(map(bytes_of, results))
    return _sorted_indices(name, given)


def _multiprocessors(tensor: Tensor) -> int:
    if tensor.device.type != "cuda" or not torch.cuda.is_available():
        return 132
    return int(torch.cuda.get_device_properties(tensor.device).multi_processor_count)


def _attention_backward(name: str, query: Tensor, key: Tensor) -> int:
    """The query's gradient is summed in float32, and grouped keys and values get one for each head."""
    if query.dim() != 4 or not name.startswith("_scaled_dot_product"):
        return 4 * query.numel()
    batch, heads, length, width = query.shape
    rows = batch * heads * rounded_up(length, 128)
    sums = 4 * rows * rounded_up(width, 64 if "efficient" in name else 32)
    if "flash" in name and torch.are_deterministic_algorithms_enabled():  # a sum for each split of the keys
        sums *= math.ceil(_multiprocessors(query) / (batch * heads))
    expanded = 0 if key.shape[1] == heads else 2 * batch * heads * key.shape[2] * width
    return sums + 4 * rows + expanded * key.itemsize


def _reduction(name: str, source: Tensor, dim: int | Sequence[int] | None, result: Tensor) -> int:
    """A long reduction across rows is split between blocks, which each write a partial result."""
    count, dims = source.numel(), [dim] if isinstance(dim, int) else dim or ()
    widened = 0 if source.is_floating_point() or source.dtype == result.dtype else count * result.itemsize
    if not dims or not source.dim() or any(source.stride(dim) == 1 for dim in dims):
        return widened
    if math.prod(source.shape[dim] for dim in dims) < _SHORTEST_SPLIT_REDUCTION:
        return widened
    lanes = min(result.numel(), _REDUCTION_BLOCK)
    to_fill_the_device = 16 * _multiprocessors(source) * lanes**2
    partial_results = max(min(2 * count, to_fill_the_device), count * lanes**2 // (8 * _REDUCTION_BLOCK**2))
    return widened + partial_results * max(_ACCUMULATOR_BYTES[name], result.itemsize)


def _embedding_backward(lookups: int, table: Tensor) -> int:
    """Rows are summed in float32, ten at a time for each distinct index."""
    if lookups <= _MOST_UNSORTED_LOOKUPS:
        return 0
    sums = lookups // 10 + min(lookups, table.shape[0])
    return sums * table.shape[1] * max(4, table.itemsize) + _PER_SORTED_INDEX * lookups


def _sort(values: Tensor, dim: int) -> int:
    if not values.dim() or (length := values.shape[dim]) <= _LONGEST_SORT_IN_PLACE:
        return 0
    at_once = length if length >= _SHORTEST_SORT_BY_ROW else values.numel()
    transposed = 0 if values.stride(dim) == 1 else values.numel() * (2 * values.itemsize + 8)
    return at_once * (16 + values.itemsize) + transposed


def _sorted_indices(name: str, given: Mapping[str, Any]) -> int:
    """To add in a fixed order, these kernels sort their indices."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    if "index_put" in name and (deterministic or given.get("accumulate")):
        return _PER_SORTED_INDEX * max(int(index.numel()) for index in given["indices"] if index is not None)
    if name in ("scatter_add", "index_add") and deterministic:
        return _PER_SORTED_INDEX * int(given["index"].numel()) + bytes_of(given.get("source"))
    return 0
