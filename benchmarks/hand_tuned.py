"""Language models in their real proportions, and the stacks that their users assemble by hand.

A real vocabulary is 30 to 170 times the hidden size, and one long sequence leaves no batch to shrink.
"""

import functools
import types

import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

from benchmarks.peers import compiled

BASE, CHUNKED, USUAL = "no checkpoint", "chunked loss", "every block, chunked loss"
HAND_TUNED = "every block, chunked loss, tiled MLP"
LOSS_CHUNKS, MLP_TILES = 16, 4


def full(scale):
    """Llama 3.2 1B on 16,384 tokens, with widths, vocabulary and length divided by `scale`."""
    config = hf.LlamaConfig(
        vocab_size=128256 // scale,
        hidden_size=2048 // scale,
        intermediate_size=8192 // scale,
        num_hidden_layers=16 if scale == 1 else 8,
        num_attention_heads=32 // scale,
        num_key_value_heads=8 // scale,
        max_position_embeddings=16384,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config).train()
    ids = torch.randint(config.vocab_size, (1, 16384 // scale))
    return model, {"input_ids": ids, "labels": ids.clone()}, type(model.model.layers[0])


def adapters(scale):
    """The same with few trained weights, as under LoRA, so that gradients do not set the floor."""
    model, batch, block = full(scale)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name)
    return model, batch, block


WORKLOADS = {"full": full, "adapters": adapters}


def entered(model, backend):
    return model if backend is None else compiled(model, backend, dynamic=False)


def checkpoint_blocks(model, block):
    for module in model.modules():
        if isinstance(module, block):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


class TiledMLP(torch.nn.Module):
    def __init__(self, mlp, count):
        super().__init__()
        self.mlp, self.count = mlp, count

    def forward(self, x):
        tiles = x.chunk(self.count, 1)
        return torch.cat([checkpoint(self.mlp, rows, use_reentrant=False) for rows in tiles], 1)


def tile_mlps(model, count=MLP_TILES):
    for layer in model.model.layers:
        layer.mlp = TiledMLP(layer.mlp, count)


def head_and_loss(hidden, weight, targets):
    """torch's own fused loss, which finds its gradients during forward. 2.11 has none."""
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=len(hidden) // LOSS_CHUNKS)
        return F.linear_cross_entropy(hidden, weight, targets, options=options)

    def part(rows, wanted):
        return F.cross_entropy(F.linear(rows, weight).float(), wanted, reduction="sum")

    chunks = zip(hidden.chunk(LOSS_CHUNKS), targets.chunk(LOSS_CHUNKS), strict=True)
    return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks) / (targets != -100).sum()


def chunked_loss(model, block, backend, blocks=True, mlps=False):
    if mlps:
        tile_mlps(model)
    if blocks:
        checkpoint_blocks(model, block)
    body = entered(model.model, backend)

    def run(input_ids, labels):
        hidden = body(input_ids=input_ids).last_hidden_state.flatten(0, 1)
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        return types.SimpleNamespace(loss=head_and_loss(hidden, model.lm_head.weight, targets))

    return run


def every_block(model, block, backend):
    checkpoint_blocks(model, block)
    return entered(model, backend)


PEERS = {
    BASE: lambda model, block, backend: entered(model, backend),
    "every block": every_block,
    CHUNKED: functools.partial(chunked_loss, blocks=False),
    USUAL: chunked_loss,
    HAND_TUNED: functools.partial(chunked_loss, mlps=True),
}
