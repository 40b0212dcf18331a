"""Holding boolean masks as bytes.

Inductor's CPU kernels write and read booleans one lane at a time, which for a dropout mask takes longer
than drawing it. A byte is no larger, and its conversions to and from float32 are vector instructions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fxstruct._ir.joint import JointGraph
from fxstruct._ir.nodes import Role

# Adds a call on the first argument to the graph, given the dtype of its result.
Emit = Callable[[Any, tuple[Any, ...], torch.dtype], fx.Node]

_convert = torch.ops.prims.convert_element_type.default


def is_held_as_bytes(joint: JointGraph, node: fx.Node) -> bool:
    """Whether `node` is a stored CPU mask whose writer and readers can all convert it as they go."""
    if joint.roles[node] is not Role.POINTWISE:
        return False
    value = node.meta["val"]
    return (value.dtype, value.device.type) == (torch.bool, "cpu") and all(
        joint.roles.get(user) is Role.POINTWISE for user in joint.consumers(node)
    )


def to_bytes(mask: fx.Node, emit: Emit) -> fx.Node:
    return _converted(_converted(mask, torch.float32, emit), torch.uint8, emit)


def from_bytes(held: fx.Node, emit: Emit) -> fx.Node:
    return emit(torch.ops.aten.gt.Scalar, (_converted(held, torch.float32, emit), 0), torch.bool)


def _converted(node: fx.Node, dtype: torch.dtype, emit: Emit) -> fx.Node:
    return emit(_convert, (node, dtype), dtype)
