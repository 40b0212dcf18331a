"""Turning a torch-level call into terms, by running it on fake tensors.

The call is seen below autocast and below composite operators, so its terms hold its casts, and
`F.cross_entropy` arrives as a softmax, a lookup and a sum.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxstruct._compat import torch_fakes, torch_modes, torch_ops, torch_tensors
from fxstruct._sizes import expression
from fxstruct._tiling.decompositions import DECOMPOSITIONS, one_from_each_row
from fxstruct._tiling.rules import is_batched
from fxstruct._tiling.terms import Arguments, Term, detached, flat, leaf, mapped

aten = torch.ops.aten

_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def storage_of(tensor: Tensor) -> int:
    """Equal for the tensors that share memory."""
    is_dense = type(tensor) is torch_fakes.FakeTensor and tensor.layout is torch.strided
    return torch_tensors.storage_key(tensor) if is_dense else id(tensor)


class Lowering(torch_modes.TorchDispatchMode):
    """Records one call. `operands` gives the term of each fake that the call may read.

    `floats` gives one for each symbolic float, by its expression. With `by_batch`, the kernels that take a
    whole batch may be tiled along it.
    """

    def __init__(
        self,
        operands: Sequence[tuple[Tensor, Term]],
        floats: Mapping[object, Term] | None = None,
        by_batch: bool = False,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._floats, self._by_batch = floats or {}, by_batch
        self._has_grad = torch.is_grad_enabled()
        self._given = {id(tensor) for tensor, _ in operands}
        self._terms = {id(t): (t, term if self._has_grad else detached(term)) for t, term in operands}
        self._decomposing: set[object] = set()
        self.is_exact = True  # whether the terms say all that the call does
        self.written: list[Tensor] = []  # the operands whose memory it changes

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        caches_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a cached cast would have no term
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches_casts)

    def result(self, tensor: Tensor) -> Term:
        """The term of a tensor that the call returned or wrote."""
        term = self.term_of(tensor)
        is_custom = isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
        if is_custom and id(tensor) not in self._given:
            self.is_exact = False  # its backward is not its operators'
        if tensor.requires_grad and not term.requires_grad:
            self.is_exact = False
        return term if tensor.requires_grad else detached(term)

    def fake_of(self, term: Term) -> Tensor:
        """A new fake that stands for `term` in the call."""
        like = term.example
        fake = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
        self._terms[id(fake)] = fake, term
        return fake

    def term_of(self, tensor: Tensor) -> Term:
        if id(tensor) not in self._terms:
            self.is_exact = False
            return leaf(tensor)
        return self._terms[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        schema = torch_ops.schema(op)
        arguments = dict(zip((a.name for a in schema.arguments), args, strict=False)) | (kwargs or {})
        arguments = {name: tuple(v) if isinstance(v, (list, tuple)) else v for name, v in arguments.items()}
        if schema.is_mutable:
            self._write(op, arguments)
            return op(*args, **kwargs or {})
        result: Any = NotImplemented
        if op not in self._decomposing:
            self._decomposing.add(op)
            with self:
                if op in DECOMPOSITIONS:
                    result = DECOMPOSITIONS[op](**arguments)
                elif op is aten.index.Tensor and self._counts_rows(*args):
                    result = one_from_each_row(arguments["self"], arguments["indices"][1])
                elif op.namespace == "aten" and not op.__name__.startswith("upsample_"):  # those have kernels
                    # Composites reach here from decompositions, and in inference.
                    result = op.decompose(*args, **kwargs or {})
            self._decomposing.remove(op)
        if result is NotImplemented:
            result = op(*args, **kwargs or {})
            self._record(op, arguments, result)
        return result

    def _counts_rows(self, source: Tensor, indices: Sequence[Tensor | None]) -> bool:
        """Whether this is `matrix[arange(rows), columns]`, whose first index would differ in a tile."""
        terms = [self.term_of(t) for t in (source, *indices) if t is not None]
        if len(terms) != 3 or terms[0].rank != 2 or terms[2].example.dtype is not torch.int64:
            return False
        matrix, rows, columns = terms
        while rows.name == "detach":
            rows = rows.operands[0]
        counts = rows.name == "arange" and not rows.get("start") and rows.get("step") in (None, 1)
        return counts and rows.shape == columns.shape == matrix.shape[:1]

    def _record(self, op: Any, arguments: Arguments, result: object) -> None:
        """Give each result of `op` a term, or note that no term can describe the call."""
        parts = list(enumerate(result)) if isinstance(result, (list, tuple)) else [(None, result)]
        results = [(part, tensor) for part, tensor in parts if isinstance(tensor, Tensor)]
        if not results:
            self.is_exact &= op.namespace == "prim" or op.__name__.startswith(("sym_", "is_"))
            return
        if op in _ARITHMETIC and isinstance(other := arguments["other"], torch.SymFloat):
            first = arguments["self"]
            if isinstance(first, Tensor) and first.is_floating_point() and first.dim():  # it sets the type
                arguments = arguments | {"other": self._floats.get(other.node.expr, other)}
        if op.namespace != "aten" or not all(map(_fits_a_term, (*flat(arguments), *dict(results).values()))):
            self.is_exact = False
            return
        arguments = mapped(arguments, self._argument)
        reads_no_values = op.__name__.startswith("new_") or "_like" in op.__name__
        flows = op is not aten.detach.default and not reads_no_values
        flows &= any(isinstance(value, Term) and value.requires_grad for value in flat(arguments))
        batched = self._by_batch and is_batched(op.overloadpacket.__name__, arguments)
        for part, tensor in results:
            is_float = tensor.is_floating_point() or tensor.is_complex()
            self._terms[id(tensor)] = tensor, Term(tensor, op, arguments, part, flows and is_float, batched)

    def _argument(self, value: Any) -> object:
        return self.term_of(value) if isinstance(value, Tensor) else expression(value)

    def _write(self, op: Any, arguments: Arguments) -> None:
        """Give the target of an in-place operator a new term, if nothing else shares its memory."""
        names = [a.name for a in torch_ops.schema(op).arguments if a.alias_info and a.alias_info.is_write]
        targets = [t for t in flat({name: arguments.get(name) for name in names}) if isinstance(t, Tensor)]
        sharing = [
            tensor
            for tensor, term in self._terms.values()
            if any(storage_of(tensor) == storage_of(target) for target in targets)
            if id(tensor) in self._given or term.name != "detach"  # autograd's own, of a result it saves
        ]
        self.written += (tensor for tensor in sharing if id(tensor) in self._given)
        functional = _out_of_place(op)
        hidden = not self._has_grad and any(target.requires_grad for target in targets)
        if functional is None or names != ["self"] or len(sharing) != 1 or hidden:
            self.is_exact = False
            return
        with self:
            result = functional(**arguments).to(targets[0].dtype)
        self._terms[id(targets[0])] = targets[0], self.term_of(result)


def _fits_a_term(value: object) -> bool:
    """Whether a term can hold `value`: a dense fake or a size with known examples, or a constant."""
    if isinstance(value, Tensor):
        is_dense = type(value) is torch_fakes.FakeTensor and value.layout is torch.strided
        return is_dense and not value.is_nested and all(map(_fits_a_term, value.shape))
    if isinstance(value, torch.SymInt):
        return bool(value.node.has_hint())
    return not isinstance(value, (torch.SymFloat, torch.SymBool, torch.Generator))


@functools.cache
def _out_of_place(op: Any) -> Any:
    """The overload that takes the same arguments, and returns what `op` would write."""
    name = op.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if name.endswith("_") else None
    if packet is None or torch.Tag.inplace_view in op.tags:
        return None
    return next(iter(torch_ops.overloads_like(op, packet)), None)
