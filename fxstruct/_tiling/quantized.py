"""The dense matrix that a quantized weight multiplies by."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxstruct._compat import torch_modes, torch_tensors
from fxstruct._structure import tensors_in

# Beside views, the operators that are linear in one operand and treat each of its rows alike.
_LINEAR = frozenset({
    "mm", "matmul", "linear", "mul", "_to_copy", "clone", "_unsafe_view", "_weight_int8pack_mm",
    "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu",
})  # fmt: skip


def dense_weight(weight: Tensor, rows: Tensor) -> Tensor | None:
    """Return a plain tensor that `F.linear` treats as it does `weight`, a tensor subclass.

    It is the product with an identity matrix. None says that the subclass does more to `rows` than multiply
    them, as one that quantizes activations does.
    """
    identity = torch.eye(rows.shape[-1], dtype=rows.dtype, device=rows.device)
    with torch.no_grad(), _Linearity(identity) as linearity:
        product = F.linear(identity, weight)
    return product.t() if linearity.holds and linearity.depends(product) else None


class _Linearity(torch_modes.TorchDispatchMode):
    """Follows one tensor through a call, and notes whether only linear operators read it."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dependent = {torch_tensors.storage_key(source): source}
        self.holds = True

    def depends(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) is Tensor and torch_tensors.is_ordinary(tensor)
        return is_plain and torch_tensors.storage_key(tensor) in self._dependent

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(map(torch_tensors.defines_dispatch, types)):
            return NotImplemented  # the operators on its parts come back here
        result = op(*args, **kwargs or {})
        if count := sum(map(self.depends, tensors_in([*args, *(kwargs or {}).values()]))):
            is_linear = count == 1 and (op.is_view or op.overloadpacket.__name__ in _LINEAR)
            self.holds &= is_linear and type(result) is Tensor and result.is_floating_point()
            if self.holds:
                self._dependent[torch_tensors.storage_key(result)] = result
        return result
