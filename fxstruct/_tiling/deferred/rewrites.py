"""Calls that cannot be tiled as they are, each written as equal calls that can.

A rewrite may read real values, which a dry run on fakes cannot. It gets `call`, which makes a call with its
wide results deferred, and then the original arguments. It returns NotImplemented, before any side effect, for
a call that it does not apply to.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxstruct._compat import torch_modes, torch_ops, torch_tensors
from fxstruct._regions.label import Region
from fxstruct._regions.policy import split_choices
from fxstruct._tape import calling
from fxstruct._tiling.deferred.whole import STATE, state_of
from fxstruct._tiling.products import dense_weight

Call = Callable[..., Any]


def rewritten(call: Call, function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the result of `function` by its rewrite, or NotImplemented."""
    if (rewrite := _REWRITES.get(function)) is None:
        return NotImplemented
    try:
        _signature(rewrite).bind(call, *args, **kwargs)
    except TypeError:  # the call itself will say what is wrong
        return NotImplemented
    return rewrite(call, *args, **kwargs)


_signature = functools.cache(inspect.signature)


def _masked_rows(call: Call, self: Tensor, index: Any) -> Any:
    """A boolean mask over leading dimensions, as integers. The plain call waits for their number too."""
    mask, *rest = index if type(index) is tuple and index else (index,)
    if type(self) is Tensor or type(mask) is not Tensor or mask.dtype is not torch.bool:
        return NotImplemented
    if not 0 < mask.dim() < self.dim():
        return NotImplemented
    if mask.shape != self.shape[: mask.dim()] or not all(i is ... or type(i) is slice for i in rest):
        return NotImplemented
    return call(Tensor.__getitem__, self, (*mask.nonzero(as_tuple=True), *rest))


def _dropout(call: Call, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Draw the whole mask as the plain call does, and hold it as one byte for each element."""
    if not (training is True and type(p) is float and 0 < p < 1 and input.is_floating_point()):
        return NotImplemented
    if input.device.type not in ("cpu", "cuda") or not input.is_contiguous() or not input.numel():
        return NotImplemented
    if input.is_cuda and not inplace:  # which number an element draws depends on the dtype
        unread = torch.empty(input.shape, dtype=input.dtype, device=input.device)
        mask, scale = torch.native_dropout(unread, p, True)[1], 1 / (1 - p)
        del unread
    else:
        mask = torch.empty(input.shape, dtype=torch.bool, device=input.device).bernoulli_(1 - p)
        scale = _rounded_scale(p, input.dtype)
    return call(_drop, input, mask, scale, inplace)


@functools.cache
def _rounded_scale(p: float, dtype: torch.dtype) -> float:
    with torch_modes.no_modes():  # every later step gets this number
        return torch.ones((), dtype=dtype, device="cpu").div(1 - p).item()


def _drop(values: Tensor, mask: Tensor, scale: float, inplace: bool) -> Tensor:
    return values.mul_(mask).mul_(scale) if inplace else values * mask * scale


def _ctc_loss(
    call: Call,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The same loss over a few classes for each utterance: its blank, its labels, and all others as one."""
    lengths = torch.as_tensor(target_lengths)
    if log_probs.dim() != 3 or lengths.shape != log_probs.shape[1:2] or not targets.numel():
        return NotImplemented
    longest, device = int(lengths.max()), log_probs.device
    fits = targets.shape[0] == len(lengths) and targets.shape[-1] >= longest and targets.dim() == 2
    is_valid = int(lengths.sum()) == len(targets) if targets.dim() == 1 else fits
    if not is_valid or not 0 <= blank < log_probs.shape[2] or 2 * (longest + 2) > log_probs.shape[2]:
        return NotImplemented
    lengths, labels = lengths.to(device).unsqueeze(1), targets.to(device, torch.int64)
    places = torch.arange(longest + 1, device=device)
    if labels.dim() == 1:
        labels = labels[(lengths.cumsum(0) - lengths + places[:-1]).clamp(max=len(labels) - 1)]
    classes = F.pad(labels[:, :longest].masked_fill(places[:-1] >= lengths, blank), (1, 0), value=blank)
    first = (classes.unsqueeze(2) == classes.unsqueeze(1)).byte().argmax(2)  # of each class's places
    is_listed = torch.zeros(log_probs.shape[1:], dtype=torch.bool, device=device).scatter(1, classes, True)
    listed, others = call(_by_class, log_probs, classes, is_listed)
    few = torch.cat([listed.masked_fill(first != places, -torch.inf), others], 2)
    return F.ctc_loss(few, first[:, 1:], input_lengths, target_lengths, 0, reduction, zero_infinity)


def _by_class(log_probs: Tensor, classes: Tensor, is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """The other classes do not change the loss, but torch's backward gives them a gradient."""
    others = log_probs.masked_fill(is_listed, -torch.inf).logsumexp(2, keepdim=True)
    return log_probs.gather(2, classes.expand(log_probs.shape[0], -1, -1)), others


def _linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """A frozen quantized weight is made dense once, for all tiles."""
    if not torch_tensors.defines_dispatch(type(weight)) or hasattr(weight, "_fxstruct_opaque"):
        return NotImplemented
    if type(input) is not Tensor or weight.requires_grad or (dense := dense_weight(weight, input)) is None:
        return NotImplemented
    return call(F.linear, input, dense, bias)


def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Attention in tiles of queries, each with its rows of a deferred mask. Dropout would draw otherwise."""
    if dropout_p or is_causal or STATE not in getattr(attn_mask, "__dict__", ()):
        return NotImplemented
    if query.dim() != 4 or attn_mask.shape[-2:-1] != query.shape[2:3] or type(query) is not type(value):
        return NotImplemented
    room = min(query.nbytes, state_of(attn_mask).expr.policy.wide_bytes - 1)
    rows = max(1, room * query.size(2) // (attn_mask.numel() * max(query.itemsize, attn_mask.itemsize)))
    if 2 * rows > query.size(2):
        return NotImplemented

    def attend(part: Tensor, start: int) -> Tensor:
        mask = attn_mask.narrow(-2, start, part.size(2)).clone()
        return F.scaled_dot_product_attention(part, key, value, mask, **options)

    # A replay through attention would bring back every tile's mask at once.
    region = Region("a tile of queries", split_choices("attention")[0])
    parts = enumerate(query.split(rows, 2))
    results = [calling.call(region, attend, (part, number * rows), {}) for number, part in parts]
    if results[0].is_contiguous():
        return torch.cat(results, 2)
    return torch.cat([result.transpose(1, 2) for result in results], 1).transpose(1, 2)  # as a kernel lays it


def _factory(function: Call, call: Call, *args: Any, device: Any = None, **options: Any) -> Any:
    """A dry run knows neither the default device nor the current one."""
    return call(function, *args, device=torch.empty(0, device=device).device, **options)


def _one_hot(call: Call, tensor: Tensor, num_classes: int = -1) -> Any:
    """On fakes it is a comparison, which checks no label."""
    if type(tensor) is not Tensor or tensor.dtype is not torch.int64 or num_classes < 1:
        return NotImplemented
    in_range = ((tensor >= 0) & (tensor < num_classes)).all()
    torch_ops.assert_on_device(in_range, "Class values must be non-negative and smaller than num_classes.")
    return call(F.one_hot, tensor, num_classes)


def _fill_diagonal(call: Call, self: Tensor, fill_value: Any) -> Any:
    is_plain = self.dim() == 2 and type(fill_value) in (int, float, bool)
    return call(_mask_diagonal, self, fill_value) if is_plain else NotImplemented


def _mask_diagonal(matrix: Tensor, value: float) -> Tensor:
    return matrix.masked_fill_(torch.eye(*matrix.shape, dtype=torch.bool, device=matrix.device), value)


_REWRITES: dict[object, Call] = {
    Tensor.__getitem__: _masked_rows,
    Tensor.fill_diagonal_: _fill_diagonal,
    F.dropout: _dropout,
    torch.dropout: lambda call, input, p, train: _dropout(call, input, p, train),
    F.ctc_loss: _ctc_loss,
    F.linear: _linear,
    F.one_hot: _one_hot,
    F.scaled_dot_product_attention: _attention,
    **{function: functools.partial(_factory, function) for function in (torch.eye, torch.ones, torch.full)},
}
