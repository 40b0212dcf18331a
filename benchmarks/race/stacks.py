"""The stacks that people tune by hand, and fxstruct's one line."""

import functools
import importlib.util
import types

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.hand_tuned import head_and_loss, tile_mlps

HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None
BY_HAND = {  # fastest first
    "no checkpoint": {},
    "every 2nd block": {"every": 2},
    "every block": {"every": 1},
    "offloaded blocks": {"offload": True},
    "offloaded blocks, tiled MLP": {"offload": True, "mlp_tiles": 16},
}

side_stream = functools.cache(torch.cuda.Stream)


class Offloaded(torch.autograd.Function):
    """A checkpoint whose input waits in pinned memory. Both copies run beside the computation."""

    @staticmethod
    def forward(ctx, run, waiting, x):
        ctx.run, ctx.waiting, side = run, waiting, side_stream()
        host = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            waiting.append(host.copy_(x, non_blocking=True))
        output = run(x)
        torch.cuda.current_stream().wait_stream(side)
        return output

    @staticmethod
    def backward(ctx, grad):
        x, side = ctx.waiting.pop().to("cuda", non_blocking=True).requires_grad_(), side_stream()
        torch.cuda.current_stream().wait_stream(side)
        if ctx.waiting:
            ahead = torch.empty_like(x)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                ctx.waiting[-1] = ahead.copy_(ctx.waiting[-1], non_blocking=True)
        with torch.enable_grad():
            ctx.run(x).backward(grad)
        return None, None, x.grad


def apply_liger(model, **options):
    from liger_kernel.transformers import monkey_patch

    monkey_patch._apply_liger_kernel_to_instance(model, **options)


def fused_loss(hidden, weight, targets):
    """Liger's, in every race. Without Liger it is a chunked loss, which makes a slower peer."""
    if not HAS_LIGER:
        return head_and_loss(hidden, weight, targets)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)


def by_hand(model, race, every=0, offload=False, mlp_tiles=1):
    if race == "liger":
        apply_liger(model, fused_linear_cross_entropy=False)
    if offload:
        model.enable_input_require_grads()
    if mlp_tiles > 1:
        tile_mlps(model, mlp_tiles)
    waiting = []
    for number, layer in enumerate(model.model.layers):
        forward = torch.compile(layer.forward, dynamic=False) if race == "compiled" else layer.forward
        if offload:
            layer.forward = lambda x, f=forward, **kw: Offloaded.apply(functools.partial(f, **kw), waiting, x)
        elif every and number % every == 0:
            layer.forward = functools.partial(checkpoint, forward, use_reentrant=False)
        else:
            layer.forward = forward

    def run(input_ids, labels):
        hidden = model.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        return types.SimpleNamespace(loss=fused_loss(hidden, model.lm_head.weight, targets))

    return run


def limited(model, race, host_bytes):
    if race == "liger":
        apply_liger(model)
    return fxstruct.limit(model, offload=host_bytes, **({"compile": True} if race == "compiled" else {}))
