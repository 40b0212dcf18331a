"""The table of facts about operators, by name. The recorder, the planner and tiling all read it."""

import enum
import re

import torch

from fxstruct._compat import torch_ops

DENSE_MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm"})  # BLAS calls, whose factors come last
MATMULS = DENSE_MATMULS | {"addbmm", "mv", "addmv", "_scaled_mm", "_grouped_mm"}
# Calls that take each row of their first operand by itself, and name no size of it.
ROW_WISE_CALLS = frozenset({"matmul", "linear", "mm", "gemm_4bit", "to", "clone", "contiguous"})
CONVOLUTIONS = frozenset({"convolution", "convolution_backward"})
ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty"})  # they run no kernel
REUSING = ("add", "mul")  # a replay has these write over either operand, if nothing else needs it
PURE_HIGHER_ORDER = frozenset({"flex_attention", "triton_kernel_wrapper_functional"})
# Functions that are decomposed before a region sees them, and what `keep=` calls their operators.
COMPOSITES = {
    **dict.fromkeys(("linear", "matmul"), "matmul"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), "convolution"),
    "scaled_dot_product_attention": "attention",
}

NEVER_FUSED = DENSE_MATMULS | CONVOLUTIONS | {"sort", "topk"}

# The arguments that these operators write, though their schemas do not say so.
UNDECLARED_WRITES = {
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), ("dropout_state",)),
    **dict.fromkeys((
        "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats",
        "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts", "batch_norm", "instance_norm",
        "_batch_norm_impl_index",
    ), ("running_mean", "running_var")),
}  # fmt: skip
WRITES_ANY_ARGUMENT = ("c10d", "symm_mem", "fsdp")  # namespaces whose schemas do not declare their writes

# Operators whose definitions are torch's, or ours.
_TORCHS_OWN = frozenset({
    "aten", "prims", "prim", "inductor", "mkl", "mkldnn", "onednn", "quantized", "quantized_decomposed",
    "fxstruct",
})  # fmt: skip
# Namespaces and packages of kernels. They declare no tags, take any random numbers from torch's generators,
# as stock checkpointing needs, and choose by their options alone which arguments to overwrite.
_KERNEL_LIBRARIES = frozenset({
    "bitsandbytes", "flash_attn", "flash_attn_3", "flash_attn_interface", "liger_kernel", "torch_attn",
    "torchao", "torchaudio", "torchvision", "xformers", "xformers_flash", "xformers_flash3",
})  # fmt: skip
_HUB_KERNEL = re.compile(r"_\w+_[0-9a-f]{7,}(_dirty)?")  # its name and revision: _flash_attn3_cuda_8a730d9
_SELECTIONS = frozenset({
    "argmax", "argmin", "argsort", "bucketize", "cummax", "cummin", "kthvalue", "max", "median", "min",
    "mode", "multinomial", "nanmedian", "nonzero", "nonzero_static", "searchsorted", "sort", "topk",
})  # fmt: skip


class Repeats(enum.Enum):
    ALWAYS = enum.auto()  # up to rounding
    FROM_SAME_SEED = enum.auto()  # once torch's generators are put back
    NEVER = enum.auto()  # it has effects, or nothing is known of it


def is_attention(name: str) -> bool:
    return name.startswith(("_scaled_dot_product", "_flash_attention", "_efficient_attention"))


def is_named_attention(name: str) -> bool:
    return re.search("flash|attn|attention", name, re.IGNORECASE) is not None


def is_kernel_library(name: str) -> bool:
    """Whether this is the namespace or the package of a known library of kernels, or of one from the Hub."""
    return name in _KERNEL_LIBRARIES or _HUB_KERNEL.fullmatch(name) is not None


def library_kind(op: object) -> str | None:
    """Return "attention" or "matmul" for such an operator of a kernel library, going by its name."""
    if not isinstance(op, torch_ops.OpOverload) or not is_kernel_library(op.namespace):
        return None
    if is_named_attention(op.name()):
        return "attention"
    return "matmul" if re.search("gemm|gemv|matmul|_mm$", op.overloadpacket.__name__) else None


def how_it_repeats(op: torch_ops.Operator) -> Repeats:
    """Return when `op` gives its result again. A custom one may keep state, unless its tags say not."""
    if torch_ops.has_effects(op):
        return Repeats.NEVER
    if torch.Tag.nondeterministic_seeded in op.tags or is_kernel_library(op.namespace):
        return Repeats.FROM_SAME_SEED
    return Repeats.ALWAYS if op.namespace in _TORCHS_OWN or torch.Tag.pointwise in op.tags else Repeats.NEVER


def selects(op: torch_ops.Operator) -> bool:
    """Whether an integer result of `op` on floating-point operands is a discrete decision.

    A last bit can flip one, and backward has to follow the choice that forward made, so it is kept.
    """
    return op.namespace == "aten" and op.overloadpacket.__name__ in _SELECTIONS
