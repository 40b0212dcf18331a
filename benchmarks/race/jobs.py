"""The models, batches and cards of the race."""

from typing import NamedTuple

import peft
import torch
import transformers as hf


class Card(NamedTuple):
    rates: str  # their name in the modelled clock
    capability: str
    memory: int  # GiB, beside the context
    host: int  # GiB that may be pinned


H100, RTX4090 = Card("H100", "9.0", 78, 200), Card("RTX4090", "8.9", 23, 48)


class Job(NamedTuple):
    title: str
    sizes: dict
    lora: bool
    rows: int
    length: int
    card: Card


LLAMA_3B = {
    "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24,
    "tie_word_embeddings": True,
}  # fmt: skip
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
USUAL = {
    "lora_4k_4090": Job("8B LoRA, 4K tokens, RTX 4090", LLAMA_8B, True, 2, 2048, RTX4090),
    "lora_16k_4090": Job("8B LoRA, 16K, RTX 4090", LLAMA_8B, True, 1, 16384, RTX4090),
    "lora_32k_h100": Job("8B LoRA, 32K, H100", LLAMA_8B, True, 8, 4096, H100),
    "lora_128k_h100": Job("8B LoRA, 128K, H100", LLAMA_8B, True, 1, 131072, H100),
    "full_3b_h100": Job("3B full, 32K, H100", LLAMA_3B, False, 8, 4096, H100),
    "full_8b_h100": Job("8B full, 8K, H100", LLAMA_8B, False, 2, 4096, H100),
}
LONG = {
    "lora_48k_4090": Job("8B LoRA, 48K, RTX 4090", LLAMA_8B, True, 1, 49152, RTX4090),
    "lora_80k_4090": Job("8B LoRA, 80K, RTX 4090", LLAMA_8B, True, 1, 80_000, RTX4090),
    "lora_500k_h100": Job("8B LoRA, 500K, H100", LLAMA_8B, True, 1, 500_000, H100),
    "lora_700k_h100": Job("8B LoRA, 700K, H100", LLAMA_8B, True, 1, 700_000, H100),
}
JOBS = USUAL | LONG
VOCABULARY = 128256


def config_of(job):
    usual = {"num_key_value_heads": 8, "max_position_embeddings": 2**21, "use_cache": False}
    return hf.LlamaConfig(vocab_size=VOCABULARY, **usual, **job.sizes)


def build(job):
    """The job's model in bfloat16, with random weights."""
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config_of(job))
        if job.lora:
            model = peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    model.bfloat16().to_empty(device="cuda").train().tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.normal_(tensor, float(tensor.dim() == 1), 0.02)
    return model
