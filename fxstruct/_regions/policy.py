"""The keep policy: whether a result is recomputed, saved or offloaded.

`keep=`, `keep()` and torch's selective policies are all read here, and answer with a `SavePolicy`.
"""

import enum
import inspect
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import fx, nn
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from fxstruct._compat import torch_ops
from fxstruct._regions.operators import COMPOSITES, MATMULS, is_attention, library_kind
from fxstruct._regions.selectors import Selector, as_list

Choice = Selector | Callable[..., Any]
Choices = Choice | Iterable[Choice] | None
Contexts = tuple[AbstractContextManager[object], AbstractContextManager[object]]


class SavePolicy(enum.IntEnum):
    """What becomes of a result that backward needs. Where two policies differ, the later member wins."""

    RECOMPUTE = 0
    SAVE = 1
    OFFLOAD = 2  # saved, in host memory; where nothing can offload, it is saved in place


# Asked with an operator, its arguments, its keywords and its result.
Policy = Callable[[torch_ops.Operator, tuple[object, ...], dict[str, object], object], SavePolicy]

_SAVE_POLICIES: dict[object, SavePolicy] = {
    True: SavePolicy.SAVE,
    CheckpointPolicy.MUST_SAVE: SavePolicy.SAVE,
    CheckpointPolicy.PREFER_SAVE: SavePolicy.SAVE,
    CheckpointPolicy.MUST_CPU_OFFLOAD: SavePolicy.OFFLOAD,
    CheckpointPolicy.PREFER_CPU_OFFLOAD: SavePolicy.OFFLOAD,
}
_SHOWS_OUTPUT = "op_output" in inspect.signature(SelectiveCheckpointContext).parameters


def save_node(node: fx.Node) -> None:
    """Have torch's partitioner save a node of a joint graph."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def save_everything(*call: object) -> SavePolicy:
    return SavePolicy.SAVE


def from_selective(policy_fn: Callable[..., object]) -> Policy:
    """A policy for `create_selective_checkpoint_contexts`, as a `Policy`."""

    def policy(op: object, args: tuple[object, ...], kwargs: dict[str, object], result: object) -> SavePolicy:
        shown = {"op_output": result} if _SHOWS_OUTPUT else {}
        context = SelectiveCheckpointContext(is_recompute=False, **shown)
        return _SAVE_POLICIES.get(policy_fn(context, op, *args, **kwargs), SavePolicy.RECOMPUTE)

    return policy


def combine(outer: Policy | None, inner: Policy | None) -> Policy | None:
    """Return a policy that keeps whatever either of two keeps."""
    if outer is None or inner is save_everything:
        return inner
    if inner is None or outer is save_everything:
        return outer
    return lambda *call: max(outer(*call), inner(*call))


class KeptOps:
    """The `Policy` that `keep=` describes. It holds names rather than operators, so that it pickles."""

    _by_token: ClassVar["weakref.WeakValueDictionary[str, KeptOps]"] = weakref.WeakValueDictionary()
    token: str
    names: frozenset[str]
    predicates: tuple[Callable[..., Any], ...]

    def __new__(cls, names: frozenset[str], predicates: tuple[Callable[..., Any], ...]) -> "KeptOps":
        # Dynamo can pass only constants into a graph, and compiled graphs are cached by them.
        token = " ".join([*sorted(names), *(f"{os.getpid()}:{id(predicate)}" for predicate in predicates)])
        self = cls._by_token.setdefault(token, super().__new__(cls))
        self.token, self.names, self.predicates = token, names, predicates
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptOps, (self.names, self.predicates)

    @classmethod
    def from_token(cls, token: str) -> "KeptOps":
        """In another process the predicates are gone, and only the names are kept."""
        return cls._by_token.get(token) or cls(frozenset(token.split()), ())

    def __call__(self, op: torch_ops.Operator, *call: object) -> SavePolicy:
        return SavePolicy.SAVE if torch_ops.is_operator(op) and self._names(op) else SavePolicy.RECOMPUTE

    def _names(self, op: torch_ops.Operator) -> bool:
        name = op.overloadpacket.__name__
        return (
            name in self.names
            or op.__name__ in self.names
            or ("matmul" in self.names and name in MATMULS)
            or ("attention" in self.names and is_attention(name))
            or library_kind(op) in self.names
            or any(predicate(op) for predicate in self.predicates)
        )


def split_choices(choices: Choices) -> tuple[KeptOps | None, list[Selector]]:
    """`keep=` as a predicate on operators, and the selectors of submodules."""
    if choices is None:
        return None, []
    names, predicates, submodules = set(), [], []
    for choice in as_list([choices] if torch_ops.is_operator(choices) else choices):
        if isinstance(choice, str) and choice in ("matmul", "attention"):
            names.add(choice)
        elif torch_ops.is_operator(choice) or _is_torch_function(choice):
            names.add(COMPOSITES.get(choice.__name__.partition(".")[0], choice.__name__))
        elif callable(choice) and not isinstance(choice, (type, nn.Module)):
            predicates.append(choice)
        else:
            submodules.append(choice)
    return KeptOps(frozenset(names), tuple(predicates)), submodules


def _is_torch_function(choice: Any) -> bool:
    """`torch.mm` stands for its operator, and is not a predicate."""
    module = getattr(choice, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and hasattr(torch.ops.aten, getattr(choice, "__name__", "-"))
