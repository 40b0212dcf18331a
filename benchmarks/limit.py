"""What `limit` costs in time on a language model, at budgets that the plain step already fits.

    python -m benchmarks.limit [--rounds N]

Times are of this process's CPU, over the plain step's in the same round, so run it on one thread.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers as hf

import fxstruct
from benchmarks.meter import MIB, peak_bytes, training_step

SHARES = (4.0, 1.05)  # of the plain step's peak


def workload():
    """Llama 3.2 1B with widths, vocabulary and length divided by 8, and few trained weights."""
    config = hf.LlamaConfig(
        vocab_size=16032, hidden_size=256, intermediate_size=1024, num_hidden_layers=8, num_attention_heads=4,
        num_key_value_heads=1, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = hf.LlamaForCausalLM(config).train()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name)
    ids = torch.randint(config.vocab_size, (1, 2048))
    return model, {"input_ids": ids, "labels": ids}


def seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.manual_seed(0)
    plain, batch = workload()
    base = training_step(plain, plain, batch)
    whole = peak_bytes(base)
    print(f"plain step: {whole / MIB:.0f} MiB\n\n| Budget | Peak | Time |\n|---|---|---|")
    for share in SHARES:
        model = fxstruct.limit(copy.deepcopy(plain), int(share * whole))
        step = training_step(model, model, batch)
        for _ in range(3):
            step()
        ratio = statistics.median(seconds(step) / seconds(base) for _ in range(rounds))
        print(
            f"| {share * whole / MIB:.0f} MiB | {peak_bytes(step) / MIB:.0f} MiB | {ratio:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
