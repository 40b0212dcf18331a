"""The stacks that people tune by hand, and fxstruct's one line.

A stack checkpoints its first blocks. Inside those it may save attention's results, as axolotl does, and
some products too, as torchtitan does. What it saves may wait in pinned memory.
"""

import collections
import functools
import importlib.util
import types
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fxstruct
from benchmarks.hand_tuned import head_and_loss, tile_mlps

HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None
MLP_TILES = 16


class Recipe(NamedTuple):
    share: float = 1  # of the blocks that are checkpointed
    saves: str = ""  # "attention"; "narrow", with the products that do not widen; or "products", with all
    offloads: bool = False
    tiles: bool = False

    def __str__(self):
        words = [f"{self.share:.0%} checkpointed", self.saves and f"saves {self.saves}"]
        return ", ".join(filter(None, [*words, self.offloads and "offloads", self.tiles and "tiled MLP"]))


SAVES = ("products", "narrow", "attention", "")
LADDERS = [  # each from the fastest to the smallest, so only its first recipe that fits can win
    [Recipe(quarters / 4) for quarters in range(5)],
    [Recipe(1, saves) for saves in SAVES[:-1]],
    *([Recipe(0.75, saves, True), Recipe(1, saves, True)] for saves in SAVES),
    [Recipe(1, "attention", True, True), Recipe(1, "", True, True)],
]


class Parcel:
    """A saved tensor that is on the device, in pinned memory, or on its way between them."""

    def __init__(self, tensor, side, block):
        self.side, self.block, self.on_device = side, block, tensor.detach()
        self.on_host = torch.empty_like(tensor, device="cpu", pin_memory=True, requires_grad=False)
        self.move(self.on_device, self.on_host)

    def move(self, source, target):
        self.side.wait_stream(torch.cuda.current_stream())
        with self.side:
            target.copy_(source, non_blocking=True)
        self.moved = self.side.record_event()

    def send_for(self):
        if self.on_device is None and self.on_host is not None:
            self.on_device = torch.empty_like(self.on_host, device="cuda")
            self.move(self.on_host, self.on_device)

    def take(self):
        self.moved.wait()
        tensor, self.on_device = self.on_device, None
        return tensor


class Shelf:
    """With `overlaps`, a block's parcels travel while its neighbour computes, in both directions."""

    def __init__(self, model, overlaps):
        self.side, self.overlaps, self.parcels = torch.cuda.Stream(), overlaps, {}
        self.weights = {weight.untyped_storage()._cdata for weight in model.parameters()}

    def run(self, block, forward, x, **kwargs):
        self.block, self.least_bytes, self.parcels[block] = block, x.nbytes // 5, []
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            output = forward(x, **kwargs)
        for parcel in self.parcels.get(block - self.overlaps, ()):
            parcel.take()
        return output

    def pack(self, tensor):
        if tensor.nbytes < self.least_bytes or tensor.untyped_storage()._cdata in self.weights:
            return tensor.detach()
        self.parcels[self.block].append(parcel := Parcel(tensor, self.side, self.block))
        return parcel

    def unpack(self, saved):
        if not isinstance(saved, Parcel):
            return saved
        for parcel in (saved, *(self.parcels.get(saved.block - 1, ()) if self.overlaps else ())):
            parcel.send_for()
        tensor, saved.on_host = saved.take(), None
        return tensor


class Chosen(TorchDispatchMode):
    """Hands the calls that are saved to `handle`. In eager mode, torch's own policies cannot offload."""

    def __init__(self, is_saved, handle):
        super().__init__()
        self.is_saved, self.handle = is_saved, handle

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call = functools.partial(op, *args, **(kwargs or {}))
        return self.handle(call) if self.is_saved(op, *args) else call()


def eager_contexts(is_saved, shelf):
    results = collections.deque()

    def keep(call):
        results.append(tree_map_only(torch.Tensor, shelf.pack if shelf else torch.detach, result := call()))
        return result

    def reuse(call):
        return tree_map_only(Parcel, lambda parcel: shelf.unpack(parcel), results.popleft())

    return Chosen(is_saved, keep), Chosen(is_saved, reuse)


def contexts_for(recipe, hidden, is_compiled, shelf):
    def is_saved(op, *args):
        if op is not torch.ops.aten.mm.default:
            return "scaled_dot_product" in op.__name__
        inner, width = args[1].shape
        return inner >= hidden and {"products": True, "narrow": width <= hidden}.get(recipe.saves, False)

    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if is_saved(op, *args) else CheckpointPolicy.PREFER_RECOMPUTE

    if is_compiled:
        return functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(eager_contexts, is_saved, shelf)


def apply_liger(model, **options):
    from liger_kernel.transformers import monkey_patch

    monkey_patch._apply_liger_kernel_to_instance(model, **options)


def fused_loss(hidden, weight, targets):
    """Liger's, in every race. Without Liger it is a chunked loss, which makes a slower peer."""
    if not HAS_LIGER:
        return head_and_loss(hidden, weight, targets)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(weight, hidden, targets)


def by_hand(model, race, recipe):
    if race == "liger":
        apply_liger(model, fused_linear_cross_entropy=False)
    if recipe.tiles:
        tile_mlps(model, MLP_TILES)
    layers, shelf = model.model.layers, Shelf(model, not recipe.tiles) if recipe.offloads else None
    contexts = contexts_for(recipe, model.config.hidden_size, race == "compiled", shelf)
    plain, options = type(layers[0]).forward, {"context_fn": contexts} if recipe.saves else {}

    def checkpointed(layer, x, **kwargs):
        return checkpoint(plain, layer, x, use_reentrant=False, **options, **kwargs)

    compiled = functools.cache(functools.partial(torch.compile, dynamic=False, fullgraph=True))
    for number, layer in enumerate(layers):
        is_checkpointed = number < recipe.share * len(layers)
        forward = checkpointed if is_checkpointed else plain
        layer.forward = functools.partial(compiled(forward) if race == "compiled" else forward, layer)
        if shelf and is_checkpointed:
            layer.forward = functools.partial(shelf.run, number, layer.forward)

    # Otherwise a side effect in a block would break the graph at its checkpoint.
    @torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    def run(input_ids, labels):
        hidden = model.model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        return types.SimpleNamespace(loss=fused_loss(hidden, model.lm_head.weight, targets))

    return run


def limited(model, race, host_bytes):
    if race == "liger":
        apply_liger(model)
    return fxstruct.limit(model, offload=host_bytes, compile=race == "compiled")
