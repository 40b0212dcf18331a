"""Padded batches of chat-like lengths under Trainer, against checkpointing with a fused loss.

    tests/cuda/null_runtime/run .venv-cuda/bin/python -m benchmarks.chat

Llama 3.1 8B trains LoRA on an RTX 4090, by the modelled clock. The whole run counts, its start included.
Both stacks have torch's eager kernels, and Transformers' and PEFT's defaults.
"""

import argparse
import gc
import random
import sys
import tempfile
from unittest import mock

import null_clock
import peft
import torch
import transformers as hf

import fxstruct
from benchmarks.race.jobs import USUAL, config_of
from benchmarks.race.running import GIB
from benchmarks.race.stacks import apply_liger

JOB = USUAL["lora_4k_4090"]
LEAST_LEAD, MOST_PROFILES = 1.1, 5


def chat_lengths(count):
    """The longer of two log-normal draws: about 1,400 tokens, cut at 4,096."""
    draw = random.Random(0).lognormvariate
    return [min(4096, int(max(draw(6.9, 0.7), draw(6.9, 0.7)))) for _ in range(count)]


def build():
    config = config_of(JOB)
    config.use_cache = True
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cuda").train()
    with torch.device("cuda"):
        lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, lora)


def by_hand(model):
    model.gradient_checkpointing_enable()
    apply_liger(model.get_base_model(), rope=False, rms_norm=False, swiglu=False)
    return model


def train(model, lengths, after_batch=lambda: None):
    """The modelled seconds of all batches. Each has two rows, and four make an update."""

    def collate(rows):
        ids = torch.zeros(2, rows[0], dtype=torch.long)
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}

    class Trainer(hf.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(lengths, collate_fn=collate)

        def training_step(self, *args, **kwargs):
            losses, run = [], super().training_step
            seconds.append(card.seconds(lambda: losses.append(run(*args, **kwargs))))
            after_batch()
            return losses[0]

    seconds, quiet = [], {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        null_clock.running(null_clock.Rates(*JOB.card.rates)) as card,
    ):
        settings = hf.TrainingArguments(
            folder, bf16=True, gradient_accumulation_steps=4, num_train_epochs=1, **quiet
        )
        Trainer(model, settings, train_dataset=lengths).train()
    return sum(seconds)


# The null runtime has no values, so these say what Transformers would read: padding, and no packing.
@mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda positions: None)
@mock.patch("transformers.masking_utils.fast_all", lambda mask: False)
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=200)
    lengths, profiled = chat_lengths(parser.parse_args().batches), []
    torch.cuda.set_per_process_memory_fraction(JOB.card.memory * GIB / torch.cuda.mem_get_info()[1])
    model = fxstruct.limit(build(), offload=JOB.card.host * GIB)
    ours = train(model, lengths, lambda: profiled.append(fxstruct.plan_of(model).is_profiling))
    print(f"fxstruct: {2 * sum(lengths) / ours:,.0f} tokens/s, {sum(profiled)} profiling steps", flush=True)
    model = None
    gc.collect()
    torch.cuda.empty_cache()
    theirs = train(by_hand(build()), lengths)
    print(f"by hand: {2 * sum(lengths) / theirs:,.0f} tokens/s\n{theirs / ours:.2f} times the peer's speed")
    return theirs / ours < LEAST_LEAD or sum(profiled) > MOST_PROFILES


if __name__ == "__main__":
    sys.exit(main())
