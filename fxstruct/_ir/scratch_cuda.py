"""Memory that ATen's CUDA kernels take for themselves.

The rules were fitted to torch's allocator on a simulated H100. cuDNN's engines ask for no workspace
there, so for convolutions and its grouped attention they are allowances.
"""

import math

import torch
from torch import Tensor, fx

from fxstruct._ir.cost import argument, op_name, tensors_of
from fxstruct._regions.operators import is_attention
from fxstruct._sizes import Size, at_least, bytes_of, elements, expression, larger, rounded_up, smaller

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


def cuda_scratch(node: fx.Node) -> Size:
    name = op_name(node)
    if name in ("convolution", "convolution_backward"):
        result = argument(node, "grad_output") if "backward" in name else tensors_of(node)[0]
        return sum(map(bytes_of, (argument(node, "input"), argument(node, "weight"), result)))
    if is_attention(name):
        return _attention_backward(node) if "backward" in name else 0
    if name in _TEMPORARIES:
        return _TEMPORARIES[name] * bytes_of(node.all_input_nodes[0].meta["val"])
    if name in _ACCUMULATOR_BYTES:
        return _reduction(node)
    if name == "embedding_dense_backward":
        return _embedding_backward(node)
    if name == "sort":
        return _sort(argument(node, "self"), argument(node, "dim"))
    if name == "topk" and argument(node, "sorted"):
        sorting = _sort(tensors_of(node)[0], argument(node, "dim"))
        return sorting + sum(map(bytes_of, tensors_of(node))) if sorting != 0 else 0
    return _sorted_indices(node)


def _multiprocessors(tensor: Tensor) -> int:
    if tensor.device.type != "cuda" or not torch.cuda.is_available():
        return 132
    return int(torch.cuda.get_device_properties(tensor.device).multi_processor_count)


def _attention_backward(node: fx.Node) -> Size:
    """The query's gradient is summed in float32, and grouped keys and values get one for each head."""
    name, query, key = op_name(node), argument(node, "query"), argument(node, "key")
    if query.dim() != 4 or not name.startswith("_scaled_dot_product"):
        return 4 * elements(query)
    batch, heads, length, width = map(expression, query.shape)
    rows = batch * heads * rounded_up(length, 128)
    sums = 4 * rows * rounded_up(width, 64 if "efficient" in name else 32)
    if "flash" in name and torch.are_deterministic_algorithms_enabled():  # a sum for each split of the keys
        known = batch * heads if isinstance(batch * heads, int) else heads if isinstance(heads, int) else 1
        sums *= math.ceil(_multiprocessors(query) / known)
    expanded = (
        0 if expression(key.shape[1]) == heads else 2 * batch * heads * expression(key.shape[2]) * width
    )
    return sums + 4 * rows + expanded * key.itemsize


def _reduction(node: fx.Node) -> Size:
    """A long reduction across rows is split between blocks, which each write a partial result."""
    source, result = argument(node, "self"), tensors_of(node)[0]
    count, outputs = elements(source), elements(result)
    widened = 0 if source.is_floating_point() or source.dtype == result.dtype else count * result.itemsize
    dims = argument(node, "dim")
    dims = [dim % max(source.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or ())]
    if not dims or any(expression(source.stride(dim)) == 1 for dim in dims if source.dim()):
        return widened
    if not at_least(math.prod(expression(source.shape[dim]) for dim in dims), _SHORTEST_SPLIT_REDUCTION):
        return widened
    lanes = min(outputs, _REDUCTION_BLOCK) if isinstance(outputs, int) else _REDUCTION_BLOCK
    to_fill_the_device = 16 * _multiprocessors(source) * lanes**2
    partial_results = larger(
        smaller(2 * count, to_fill_the_device), count * lanes**2 // (8 * _REDUCTION_BLOCK**2)
    )
    return widened + partial_results * max(_ACCUMULATOR_BYTES[op_name(node)], result.itemsize)


def _embedding_backward(node: fx.Node) -> Size:
    """Rows are summed in float32, ten at a time for each distinct index."""
    lookups, (table,) = elements(argument(node, "indices")), tensors_of(node)
    if not at_least(lookups, _MOST_UNSORTED_LOOKUPS + 1):
        return 0
    sums = lookups // 10 + smaller(lookups, expression(table.shape[0]))
    return sums * expression(table.shape[1]) * max(4, table.itemsize) + _PER_SORTED_INDEX * lookups


def _sort(values: Tensor, dim: int) -> Size:
    if not values.dim() or not at_least(length := expression(values.shape[dim]), _LONGEST_SORT_IN_PLACE + 1):
        return 0
    at_once = length if isinstance(length, int) and length >= _SHORTEST_SORT_BY_ROW else elements(values)
    transposed = 0 if expression(values.stride(dim)) == 1 else elements(values) * (2 * values.itemsize + 8)
    return at_once * (16 + values.itemsize) + transposed


def _sorted_indices(node: fx.Node) -> Size:
    """To add in a fixed order, these kernels sort their indices."""
    name, deterministic = op_name(node), torch.are_deterministic_algorithms_enabled()
    if name in ("index_put", "_unsafe_index_put") and (deterministic or argument(node, "accumulate")):
        indices = [index.meta["val"] for index in argument(node, "indices") if index is not None]
        return _PER_SORTED_INDEX * larger(0, *map(elements, indices))
    if name in ("scatter_add", "index_add") and deterministic:
        return _PER_SORTED_INDEX * elements(argument(node, "index")) + bytes_of(argument(node, "source"))
    return 0
