"""What the recipes share: their options, a model, and a short training loop on random tokens."""

import argparse

import peft
import torch
import transformers

import fxstruct

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
BUDGET = None if HAS_GPU else "20MiB"  # with no number, a limit is the whole GPU


def parse_options(description, tokens=512):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", help="a name or a folder; by default, a tiny random Llama")
    parser.add_argument("--tokens", type=int, default=tokens)
    parser.add_argument("--steps", type=int, default=3)
    return parser.parse_args()


def load(name, **settings):
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE, **settings)
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=4096, num_hidden_layers=4, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    model.config.use_cache = False
    return model.train()


def with_lora(model):
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def train(model, options):
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], fused=True
    )
    for step in range(options.steps):
        ids = torch.randint(model.config.vocab_size, (1, options.tokens), device=DEVICE)
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    print(fxstruct.plan_of(model))
