"""What the recorder must know about an operator, worked out once for each."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxstruct._compat import torch_ops
from fxstruct._tape.values import tensors_in

aten = torch.ops.aten
_RESIZES = (aten.resize_, aten.resize_as_)


class Facts(NamedTuple):
    touches_data: bool  # false for views and for queries of metadata
    has_effects: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it may write
    random: bool


@functools.cache
def facts_of(op: Any) -> Facts:
    if not isinstance(op, torch_ops.OpOverload):  # a higher-order operator
        return Facts(True, True, (), False)
    schema, packet = torch_ops.schema(op), op.overloadpacket
    undeclared = torch_ops.UNDECLARED_WRITES.get(packet.__name__, ())
    writes = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.is_write or argument.name in undeclared
    )
    reshapes = torch.Tag.inplace_view in op.tags and packet not in _RESIZES
    view = op.is_view or reshapes or packet is aten._unsafe_view or op.namespace == "prim"
    # A custom operator may draw random numbers without carrying the tag.
    random = torch.Tag.nondeterministic_seeded in op.tags or op.namespace not in ("aten", "prims")
    return Facts(not view, torch_ops.has_effects(op), writes, random)


def written_tensors(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in facts.writes])


@functools.cache
def overload_with_generator(op: Any) -> Any:
    """The overload of a random operator that takes the same arguments and `generator=`, if any."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in torch_ops.schema(overload).arguments if a.name != "generator"]

    packet = op.overloadpacket
    for overload in (op, *(getattr(packet, name) for name in packet.overloads())):
        takes_one = any(a.name == "generator" and a.kwarg_only for a in torch_ops.schema(overload).arguments)
        if takes_one and signature(overload) == signature(op):
            return overload
    return None
