"""Which operators are known to give their result again. The recorder and the planner both ask here."""

import enum

import torch

from fxstruct._compat import torch_ops

# Operators whose definitions are torch's, or ours.
_TORCHS_OWN = frozenset({
    "aten", "prims", "prim", "inductor", "mkl", "mkldnn", "onednn", "quantized", "quantized_decomposed",
    "fxstruct",
})  # fmt: skip
# These declare no tags. They take any random numbers from torch's generators, as stock checkpointing needs.
_KERNEL_LIBRARIES = frozenset({
    "bitsandbytes", "flash_attn", "flash_attn_3", "torchao", "torchaudio", "torchvision", "xformers",
    "xformers_flash", "xformers_flash3",
})  # fmt: skip
_SELECTIONS = frozenset({
    "argmax", "argmin", "argsort", "bucketize", "cummax", "cummin", "kthvalue", "max", "median", "min",
    "mode", "multinomial", "nanmedian", "nonzero", "nonzero_static", "searchsorted", "sort", "topk",
})  # fmt: skip


class Repeats(enum.Enum):
    ALWAYS = enum.auto()  # up to rounding
    FROM_SAME_SEED = enum.auto()  # once torch's generators are put back
    NEVER = enum.auto()  # it has effects, or nothing is known of it


def how_it_repeats(op: torch_ops.Operator) -> Repeats:
    """A custom operator may draw from any source, or keep state, unless its tags say otherwise."""
    if torch_ops.has_effects(op):
        return Repeats.NEVER
    if torch.Tag.nondeterministic_seeded in op.tags or op.namespace in _KERNEL_LIBRARIES:
        return Repeats.FROM_SAME_SEED
    return Repeats.ALWAYS if op.namespace in _TORCHS_OWN or torch.Tag.pointwise in op.tags else Repeats.NEVER


def selects(op: torch_ops.Operator) -> bool:
    """Whether an integer result of `op` on floating-point operands is a discrete decision.

    A last bit can flip one, and backward has to follow the choice that forward made, so it is kept.
    """
    return op.namespace == "aten" and op.overloadpacket.__name__ in _SELECTIONS


def is_known_to_repeat(
    op: torch_ops.Operator, operands: list[torch.Tensor], results: list[torch.Tensor]
) -> bool:
    """Whether this call may be recomputed whole. The tensors may be fake."""
    decides = (
        selects(op)
        and any(operand.is_floating_point() for operand in operands)
        and not all(result.is_floating_point() for result in results)
    )
    return not decides and how_it_repeats(op) is not Repeats.NEVER
