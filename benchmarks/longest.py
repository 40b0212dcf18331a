"""The longest sequence on which Llama 3.1 8B with LoRA trains within a card, eagerly and in bfloat16.

Every tensor byte counts: the weights, the optimizer's state, and the measured peak of a step.

    tests/cuda/null_runtime/run python -m benchmarks.longest 24 80
"""

import argparse
import functools
import gc
from unittest import mock

import peft
import torch
import transformers as hf

import fxstruct
from benchmarks.hand_tuned import HAND_TUNED, PEERS

GRAIN = 1024  # tokens
GIB = 2**30


def llama_with_lora():
    config = hf.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=2**21, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        model = peft.inject_adapter_in_model(peft.LoraConfig(r=16), hf.LlamaForCausalLM(config))
    return model.bfloat16().to_empty(device="cuda").train()


STACKS = {
    HAND_TUNED: lambda model: PEERS[HAND_TUNED](model, type(model.model.layers[0]), None),
    "fxstruct": lambda model: fxstruct.limit(model, "min"),
    "fxstruct, offload=True": lambda model: fxstruct.limit(model, "min", offload=True),
}


# Transformers reads the positions to learn that one sequence needs no mask. The null runtime has no values.
@mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
def total_bytes(stack, length):
    """Over two steps, so that the second has the optimizer's state."""
    model = llama_with_lora()
    run = stack(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.zeros(1, length, dtype=torch.long, device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        run(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def longest(measure, capacity):
    """Memory is nearly linear in the length, so two sizes aim at the answer and its neighbours settle it."""
    low, high = 16, 32
    for _ in range(2):
        slope = (measure(high) - measure(low)) / (high - low)
        aim = high + int((capacity - measure(high)) / slope)
        low, high = (high, aim) if aim != high else (low, high)
    while measure(high) > capacity:
        high -= 1
    while measure(high + 1) <= capacity:
        high += 1
    return high


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cards", nargs="+", type=int, help="in GiB")
    parser.add_argument("--stacks", nargs="+", choices=STACKS, default=list(STACKS))
    options = parser.parse_args()
    for name in options.stacks:

        @functools.cache
        def measure(grains, stack=STACKS[name]):
            return total_bytes(stack, grains * GRAIN)

        for card in options.cards:
            grains = longest(measure, card * GIB)
            print(
                f"{name:40} {card} GiB: {grains * GRAIN:8,} tokens in {measure(grains) / GIB:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()
