"""The models, batches and cards of the race."""

from typing import NamedTuple

import peft
import torch
import transformers as hf

from benchmarks.race.stacks import Recipe


class Card(NamedTuple):
    rates: tuple  # FLOP/s in 16 bits, in 32 and in attention; bytes a second in memory, and over the link
    capability: str
    memory: int  # GiB, beside the context
    host: int  # GiB that may be pinned

    def linked_at(self, rate):
        return self._replace(rates=(*self.rates[:-1], rate))


H100 = Card((6.8e14, 5e13, 3.3e14, 2.55e12, 5e10), "9.0", 78, 200)
RTX4090 = Card((1.55e14, 5.5e13, 1.45e14, 8.8e11, 2.4e10), "8.9", 23, 48)
CARDS = {
    "H100": H100,
    "RTX 4090": RTX4090,
    "RTX 3090": Card((6.8e13, 2.4e13, 6.2e13, 8.2e11, 2.4e10), "8.6", 23, 16),
    "RTX 4090 on x4": RTX4090.linked_at(6e9),
    # With every GPU of the node copying.
    "H100 in a node": H100.linked_at(3e10)._replace(host=100),
    "A100 in a node": Card((2.5e14, 1.8e13, 2e14, 1.7e12, 6e9), "8.0", 39, 64),
}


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
LONGEST = {  # these fit only with compiled blocks
    "lora_110k_4090": Job("8B LoRA, 110K, RTX 4090", LLAMA_8B, True, 1, 110_000, RTX4090),
    "lora_850k_h100": Job("8B LoRA, 850K, H100", LLAMA_8B, True, 1, 850_000, H100),
}
MACHINES = {
    name: Job(f"8B LoRA, {rows * length // 1024}K, {card}", LLAMA_8B, True, rows, length, CARDS[card])
    for name, rows, length, card in [
        ("lora_32k_h100_node", 8, 4096, "H100 in a node"),
        ("lora_16k_a100_node", 4, 4096, "A100 in a node"),
        ("lora_4k_4090_x4", 2, 2048, "RTX 4090 on x4"),
        ("lora_8k_3090", 2, 4096, "RTX 3090"),
    ]
}
JOBS = USUAL | MACHINES | LONG | LONGEST
# By the modelled clock, the fastest recipe that fits. --search looks for it again.
PEERS = {
    "lora_4k_4090": Recipe(0.75, "products", True),
    "lora_16k_4090": Recipe(1, "narrow", True),
    "lora_32k_h100": Recipe(0.75, "narrow", True),
    "lora_128k_h100": Recipe(1, "narrow", True),
    "full_3b_h100": Recipe(0.5),
    ("full_3b_h100", "eager"): Recipe(0.75, "attention", True),
    ("full_3b_h100", "compiled"): Recipe(1, "products"),
    "full_8b_h100": Recipe(1, "products"),
    "lora_32k_h100_node": Recipe(1, "narrow"),
    "lora_16k_a100_node": Recipe(0.75, "", True),
    ("lora_16k_a100_node", "eager"): Recipe(1, "attention"),
    "lora_4k_4090_x4": Recipe(1, "narrow"),
    "lora_8k_3090": Recipe(1, "narrow", True),
    **dict.fromkeys(LONG | LONGEST, Recipe(1, "", True, True)),
    "lora_48k_4090": Recipe(1, "attention", True, True),
}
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
