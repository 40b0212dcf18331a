"""Which operators' results a region stores instead of recomputing."""

import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch
from torch import nn

from fxstruct._compat import torch_ops
from fxstruct._regions.selectors import Selector, as_list

Choice = Selector | Callable[..., Any]
Choices = Choice | Iterable[Choice] | None

KEEP_BASE_KEY = "fxstruct.keep_base"  # in the metadata of a node that was passed to keep()

MATMULS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_scaled_mm", "_grouped_mm"})
# These are decomposed before a region sees them.
_COMPOSITES = {
    "linear": "matmul",
    "matmul": "matmul",
    "scaled_dot_product_attention": "attention",
    "conv1d": "convolution",
    "conv2d": "convolution",
    "conv3d": "convolution",
}


def is_attention(name: str) -> bool:
    return name.startswith(("_scaled_dot_product", "_flash_attention", "_efficient_attention"))


class KeptOps:
    """A predicate on ATen operators. It holds names rather than operators, so that it pickles."""

    _by_token: ClassVar["weakref.WeakValueDictionary[str, KeptOps]"] = weakref.WeakValueDictionary()

    def __new__(cls, names: frozenset[str], predicates: tuple[Callable[..., Any], ...]) -> "KeptOps":
        # Dynamo can pass only constants into a graph, and compiled graphs are cached by them.
        token = " ".join([*sorted(names), *(f"{os.getpid()}:{id(predicate)}" for predicate in predicates)])
        return cls._by_token.setdefault(token, super().__new__(cls))._fill(token, names, predicates)

    def _fill(
        self, token: str, names: frozenset[str], predicates: tuple[Callable[..., Any], ...]
    ) -> "KeptOps":
        self.token, self.names, self.predicates = token, names, predicates
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptOps, (self.names, self.predicates)

    @classmethod
    def from_token(cls, token: str) -> "KeptOps":
        return cls._by_token[token]

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> bool:
        name = op.overloadpacket.__name__
        return (
            name in self.names
            or op.__name__ in self.names
            or ("matmul" in self.names and name in MATMULS)
            or ("attention" in self.names and is_attention(name))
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
            names.add(_COMPOSITES.get(choice.__name__.partition(".")[0], choice.__name__))
        elif callable(choice) and not isinstance(choice, (type, nn.Module)):
            predicates.append(choice)
        else:
            submodules.append(choice)
    return KeptOps(frozenset(names), tuple(predicates)), submodules


def _is_torch_function(choice: Any) -> bool:
    """`torch.mm` stands for its operator, and is not a predicate."""
    module = getattr(choice, "__module__", None) or ""
    return module.partition(".")[0] == "torch" and hasattr(torch.ops.aten, getattr(choice, "__name__", "-"))
