"""One of 64 FSDP2 ranks that train Llama 3.1 70B in full, on one sequence of 32,768 tokens each.

    tests/cuda/null_runtime/run .venv-cuda/bin/python -m benchmarks.sharded

The process group is fake, so communication takes no time, but FSDP's buffers are allocated and copied.
A step includes AdamW's. Weights, gradients and state are bfloat16, as in the race. With --mixed they are
sharded in float32, which takes PYTORCH_ALLOC_CONF=expandable_segments:True.
"""

import argparse
import functools
import types

import torch
import torch.distributed as dist
import transformers as hf
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import fxstruct
from benchmarks.race import results, stacks
from benchmarks.race.jobs import H100, Job, config_of
from benchmarks.race.running import GIB, attempt

RANKS = 64
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
HOST = 64 * GIB  # for each of a machine's eight ranks


def build(job, dtype):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config_of(job)).to(dtype)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=dtype))
    return model.to_empty(device="cuda").train()


def checkpointed(model, fused_loss=False, tiles=False):
    body = stacks.by_hand(model, "eager", stacks.Recipe(tiles=tiles))
    if fused_loss:  # in the root's forward, where FSDP has gathered the head
        model.forward = lambda **batch: {"loss": body(**batch).loss}
        return lambda **batch: types.SimpleNamespace(**model(**batch))
    return model


STACKS = {
    "every block": checkpointed,
    "every block, fused loss": functools.partial(checkpointed, fused_loss=True),
    "every block, fused loss, tiled MLP": functools.partial(checkpointed, fused_loss=True, tiles=True),
    "limit": fxstruct.limit,
    "limit, offload": functools.partial(fxstruct.limit, offload=HOST),
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stacks", nargs="*", default=STACKS, help="; ".join(STACKS))
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--mixed", action="store_true", help="shard and reduce in float32")
    options = parser.parse_args()
    sharded = functools.partial(build, dtype=torch.float32 if options.mixed else torch.bfloat16)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    job = Job("70B full, FSDP2", LLAMA_70B, False, 1, options.tokens, H100)
    for name in options.stacks:
        print(
            results.describe("eager", attempt(job, name, STACKS[name], build=sharded), verbose=True),
            flush=True,
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
