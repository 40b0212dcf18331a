"""What the recorder must know about an operator, worked out once for each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_flags, torch_ops
from fxstruct._compat.torch_ops import Operator
from fxstruct._regions.operators import (
    MATMULS,
    UNDECLARED_WRITES,
    WRITES_ANY_ARGUMENT,
    Repeats,
    how_it_repeats,
    is_attention,
    selects,
)
from fxstruct._structure import tensors_in
from fxstruct._tape.held import RESIZES

aten = torch.ops.aten
_ODD_VIEWS = ("_conj", "_neg_view", "_nested_view_from_buffer")
# Like the element-wise operators, these call no library whose settings could matter.
_NO_LIBRARY = ("_to_copy", "cat", "mean", "sum", "_softmax", "_log_softmax", "scalar_tensor", "embedding")
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "floor_divide", "heaviside")
# On a GPU these add with atomics, so their last bits differ from run to run.
_NONDETERMINISTIC = (
    "index_add", "index_put", "_index_put_impl", "index_reduce", "scatter", "scatter_add", "scatter_reduce",
    "put", "cumsum", "bincount", "histc",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, slots=True)
class Facts:
    operator: Operator  # keeps its id taken
    run: Callable[..., Any]
    is_view: bool = False  # or a query of metadata
    is_odd_view: bool = False  # its result says more than a storage and a geometry do
    may_copy: bool = False  # a view by its schema, such as `to`, that has not been decomposed yet
    has_effects: bool = False
    writes_unseen: bool = False  # it may write any argument
    repeats: Repeats = Repeats.NEVER
    on_trial: bool = False  # nothing is known of it, but a second run could do no harm
    writes: tuple[tuple[int, str], ...] = ()  # the position and name of each argument that it may write
    only_writes: bool = False  # it returns nothing new
    dropout: tuple[int, str] | None = None  # the argument without which it draws nothing
    flags: str = torch_flags.FOR_ANY
    is_simple: bool = False  # one ordinary result from ordinary operands, and nothing else to know
    selects: bool = False
    rounds: bool | None = None  # with None, the types of its results say
    nondeterministic: bool = False


KNOWN: dict[int, Facts] = {}  # by id, since an operator's hash runs Python


def facts_of(op: Operator) -> Facts:
    return KNOWN.get(id(op)) or KNOWN.setdefault(id(op), _work_out(op))


def _work_out(op: Operator) -> Facts:
    if not isinstance(op, torch_ops.OpOverload):  # a higher-order operator, whose body may do anything
        unseen = "mutation" in op.__name__
        return Facts(op, op, has_effects=True, writes_unseen=unseen, selects=True, nondeterministic=True)
    if op.namespace == "fxstruct":  # a fused kernel
        exactness, choice = op.__name__.removeprefix("fused.").split("_")
        facts = Facts(op, torch_ops.entry_point(op), repeats=Repeats.ALWAYS, rounds=choice != "smooth")
        return dataclasses.replace(facts, selects=choice == "selects", nondeterministic=exactness != "exact")
    schema, packet = torch_ops.schema(op), op.overloadpacket
    name, ours = packet.__name__.removesuffix("_"), op.namespace in ("aten", "prims", "prim")
    undeclared = UNDECLARED_WRITES.get(packet.__name__, ())
    places = {argument.name: (position, argument.name) for position, argument in enumerate(schema.arguments)}
    writes = tuple(places[a.name] for a in schema.arguments if a.is_write or a.name in undeclared)
    reshapes = torch.Tag.inplace_view in op.tags and packet not in RESIZES
    view = op.is_view or reshapes or packet is aten._unsafe_view or op.namespace == "prim"
    may_copy = op.is_view and torch_ops.is_composite(op)
    repeats = how_it_repeats(op)
    # `set_` may resize the storage that it is given.
    effects = torch_ops.has_effects(op) or packet is aten.set_ or not (ours or schema.returns or writes)
    flags = torch_flags.FOR_PRODUCTS if name in MATMULS else torch_flags.FOR_ANY
    if torch.Tag.pointwise in op.tags or name in _NO_LIBRARY:
        flags = torch_flags.FOR_ELEMENT_WISE
    return Facts(
        op,
        torch_ops.entry_point(op),
        is_view=view and not (may_copy or effects or name in _ODD_VIEWS),
        is_odd_view=name in _ODD_VIEWS,
        may_copy=may_copy,
        has_effects=effects,
        writes_unseen=op.namespace in WRITES_ANY_ARGUMENT,
        repeats=repeats,
        on_trial=repeats is Repeats.NEVER
        and not writes
        and torch.Tag.nondeterministic_bitwise not in op.tags,
        writes=() if reshapes else writes,
        only_writes=bool(writes) and all(result.alias_info for result in schema.returns),
        dropout=places.get("dropout_p") if is_attention(name) else None,
        flags=flags,
        is_simple=op.namespace == "aten"
        and flags != torch_flags.FOR_ANY
        and repeats is Repeats.ALWAYS
        and not (view or effects or writes or selects(op) or name in _NONDETERMINISTIC)
        and [str(result.type) for result in schema.returns] == ["Tensor"]
        and not any(
            "Tensor" in str(a.type) and (a.kwarg_only or "List" in str(a.type)) for a in schema.arguments
        ),
        selects=selects(op),
        rounds=name in _ROUNDINGS or None,
        nondeterministic=not ours
        or name in _NONDETERMINISTIC
        or torch.Tag.nondeterministic_bitwise in op.tags,
    )


def _argument(place: tuple[int, str], args: Sequence[object], kwargs: dict[str, object]) -> object:
    position, name = place
    return args[position] if position < len(args) else kwargs.get(name)


def draws(facts: Facts, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether this call of a random operator draws. Attention does so only for its dropout."""
    return facts.dropout is None or bool(_argument(facts.dropout, args, kwargs))


def written_tensors(facts: Facts, args: Sequence[object], kwargs: dict[str, object]) -> list[Tensor]:
    return tensors_in([_argument(place, args, kwargs) for place in facts.writes])


def decides(facts: Facts, operands: list[Tensor], results: list[Tensor]) -> bool:
    """Whether the call turned real numbers into a discrete choice, which one last bit could flip."""
    if (discrete := facts.rounds) is None:
        discrete = not all(t.is_floating_point() or t.is_complex() for t in results)
    # Where pooling's indices flip, the gradient moves between equal elements. They are large, too.
    return (
        discrete
        and any(operand.is_floating_point() for operand in operands)
        and (facts.selects or facts.repeats is Repeats.ALWAYS)
        and "pool" not in facts.operator.__name__
    )
