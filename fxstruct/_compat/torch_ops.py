"""Operators, and what their schemas leave out."""

import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from fxstruct._compat.lookup import on_first_use

__getattr__ = on_first_use(
    __name__,
    "operators",
    OpOverload="torch._ops:OpOverload",
    OpOverloadPacket="torch._ops:OpOverloadPacket",
    HigherOrderOperator="torch._ops:HigherOrderOperator",
    custom_ops="torch._library.custom_ops:OPDEFS",
    effect_of="torch._higher_order_ops.effects:_get_effect",
)
_this = sys.modules[__name__]

if TYPE_CHECKING:
    import torch._ops

    Operator = torch._ops.OpOverload[..., Any]
else:
    Operator = Callable[..., Any]

schema: Callable[[Any], Any] = operator.attrgetter("_schema")

_COMMUNICATION = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem", "fsdp")


entry_point: Callable[[Operator], Callable[..., Any]] = operator.attrgetter("_op")  # spares a Python frame


def name_of(op: Any) -> str:
    """That of an operator without its overload, of a function, or of a method."""
    packet = getattr(op, "overloadpacket", op)
    return str(getattr(packet, "__name__", packet))


def by_name(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, or their defaults, by their names in the operator's schema."""
    declared = schema(op).arguments if is_operator(op) else ()
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def is_composite(op: Operator) -> bool:
    """Autograd decomposes these, but a tensor subclass calls them from below autograd."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def overloads_like(op: Operator, packet: Any, but: str = "") -> list[Operator]:
    """The overloads of `packet` that take the same arguments as `op`, apart from one named `but`."""

    def signature(overload: Operator) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema(overload).arguments if a.name != but]

    overloads = (getattr(packet, name) for name in packet.overloads())
    return [overload for overload in overloads if signature(overload) == signature(op)]


def python_kernels(op: Operator) -> list[object]:
    """The function that `torch.library.custom_op` made `op` from, if it did."""
    definition = _this.custom_ops.get(op.name())
    return [] if definition is None else [definition._init_fn]


def is_operator(obj: object) -> bool:
    return isinstance(obj, (_this.OpOverload, _this.OpOverloadPacket))


def has_effects(op: Operator) -> bool:
    """Whether running `op` a second time could be seen from outside: collectives, prints, streams."""
    if op.namespace in (*_COMMUNICATION, "profiler", "streams") or op is torch.ops.aten.record_stream.default:
        return True
    return not op.__name__.startswith("_linalg") and _this.effect_of(op) is not None


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail unless `condition` holds, as a kernel's own check does: without waiting for a GPU."""
    torch.ops.aten._assert_async.msg(condition, message)
