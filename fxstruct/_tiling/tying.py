"""One gradient buffer for a weight that is both an embedding and a tiled head.

Left to autograd, the embedding makes a second gradient of the weight's size, and their sum is a third.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxstruct._tiling.reading import NodeCall
from fxstruct._tiling.terms import Term


def lookup_in(call: NodeCall) -> Term | None:
    """The lookup in a trained weight that `call` is, if it is nothing else."""
    if len(call.makes) != 1 or (term := call.makes[0]).name != "embedding" or not term.requires_grad:
        return None
    is_plain = not term.get("sparse") and not term.get("scale_grad_by_freq")
    is_smaller = term.elements < term.operands[0].elements
    return term if is_plain and is_smaller and term.operands[0].op is None else None


def look_up_and_pass_on(weight: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """The rows, and the weight for later readers. The rows' gradient is added into theirs."""
    return _PassingLookup.apply(weight, ids, padding)  # type: ignore[no-any-return,no-untyped-call]


class _PassingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding = padding
        return F.embedding(ids, weight), weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, rows: Tensor, total: Tensor) -> tuple[Tensor, None, None]:
        ids, rows = ctx.saved_tensors[0].reshape(-1).long(), rows.reshape(-1, rows.shape[-1])
        # Repeats of an id are first summed into one of their rows, as exactly as an embedding sums them.
        # The others add zeros, so neither 16 bits nor the order of atomic additions can change the result.
        count = ids.shape[0]
        chosen = ids.new_zeros(total.shape[0]).scatter(0, ids, torch.arange(count, device=ids.device))[ids]
        summed = torch.ops.aten.embedding_dense_backward(rows, chosen, count, -1, False)
        if ctx.padding >= 0:
            summed = summed.masked_fill((ids == ctx.padding).unsqueeze(1), 0)
        return total.index_add(0, ids, summed), None, None
