"""Will it fit? The longest sequence that a card can train on, found with no GPU and no weights.

    python examples/will_it_fit.py meta-llama/Llama-3.1-8B 24GB lora

It assumes bfloat16, fused AdamW, one batch for each update, expandable segments and no offloading.
"""

import argparse
import contextlib
import functools
import re
import sys

import peft
import torch
import transformers
from matplotlib.figure import Figure

import fxstruct

GIB = 2**30
CONTEXT_BYTES = int(1.25 * GIB)  # CUDA's own, and what libraries take as they load kernels
GAPS = 0.03  # of what the weights leave, lost between the allocator's blocks
NF4_BYTES = 0.5 + 4 / 64  # for each weight: four bits, and a float32 scale for each 64
TILE_SHARE, LARGEST_TILE = 0.25, 2 * GIB  # of its room, what a limit's first step gives to a tile
SHORTEST, SEARCH_STEPS = 128, 6
ADAMW = functools.partial(torch.optim.AdamW, fused=True)


def card_bytes(text):
    """A card that is sold as 24 GB has 24 GiB."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([mg])(?:i?b)?)?\s*", text, re.IGNORECASE)
    size = match and int(float(match[1]) * (2**20 if match[2] in ("m", "M") else GIB))
    if not size or not CONTEXT_BYTES < size <= 1024 * GIB:
        raise argparse.ArgumentTypeError(f"{text!r} is not a card's memory, such as 24GB, 23.5 or 24564MiB")
    return size


def count(text):
    match = re.fullmatch(r"\s*([1-9]\d*)\s*(k?)\s*", text, re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, such as 4096 or 4k")
    return int(match[1]) * (1024 if match[2] else 1)


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a causal language model's name, its folder, or its config.json")
    parser.add_argument("memory", type=card_bytes, help="the card's, such as 24GB")
    parser.add_argument("training", type=str.lower, choices=("full", "lora", "qlora"))
    parser.add_argument("--batch", type=count, default=1, help="sequences in a step")
    parser.add_argument("--rank", type=count, default=16, help="of the adapters")
    parser.add_argument("--tokens", type=count, default=4096, help="the length that the plot is for")
    parser.add_argument("--plot", default="will_it_fit.png", help="where to save the plot")
    return parser.parse_args(arguments)


def build(config, options, device="meta"):
    config.use_cache = False
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if options.training != "full":
            adapters = peft.LoraConfig(r=options.rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model.train()


def overcounted_bytes(model, training):
    """What `explain` counts and this job does not hold: an earlier batch's gradients, and 16-bit weights."""
    gradients = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    if training != "qlora":
        return gradients
    frozen = [layer.base_layer.weight for layer in model.modules() if hasattr(layer, "base_layer")]
    dequantized = max(weight.nbytes for weight in frozen)  # one at a time
    return gradients + int(sum(w.nbytes - NF4_BYTES * w.numel() for w in frozen)) - dequantized


def explain(model, batch, length, **options):
    ids = torch.zeros(batch, length, dtype=torch.long, device="meta")
    inputs = {"input_ids": ids, "labels": ids.clone()}
    return fxstruct.explain(model, (), inputs, optimizer=ADAMW, defer=True, **options)


def longest(model, batch, total):
    """Search for the length whose lowest peak fills what `total` leaves. Returns 0 if none fits."""
    low, length, previous = 0, 4096, (0, 0)
    for _ in range(SEARCH_STEPS):
        plan = explain(model, batch, length, budget="min")
        room = (1 - GAPS) * (total - plan.total_bytes + plan.peak_bytes)
        room -= min(TILE_SHARE * room, LARGEST_TILE)
        if plan.peak_bytes <= room:
            low = max(low, length)
            if plan.peak_bytes > 0.9 * room:
                break
        elif length == SHORTEST:
            break
        # Tiling starts at some length, so a longer step may even take less.
        slope = (plan.peak_bytes - previous[1]) / (length - previous[0])
        slope = slope if slope > 0 else plan.peak_bytes / length
        guess = min(length + (0.97 * room - plan.peak_bytes) / slope, 16 * length)
        previous, length = (length, plan.peak_bytes), max(1, int(guess // SHORTEST)) * SHORTEST
        if length in (low, previous[0]):
            break
    return low


def trade_offs(model, batch, length, points=3):
    """Plans from the lowest peak to the plain step's."""
    lowest, plain = explain(model, batch, length, budget="min"), explain(model, batch, length)
    ratio = plain.peak_bytes / lowest.peak_bytes
    budgets = (int(lowest.peak_bytes * ratio ** (n / (points + 1))) for n in range(1, points + 1))
    plans = [lowest, plain]
    for budget in budgets:
        with contextlib.suppress(fxstruct.BudgetError):  # too near the lowest to leave a margin
            plans.append(explain(model, batch, length, budget=budget))
    return sorted(plans, key=lambda plan: plan.peak_bytes), plain.work.base


def plot(model, options, length, overcounted):
    plans, plain_seconds = trade_offs(model, options.batch, length)
    memory = [(plan.total_bytes - overcounted + CONTEXT_BYTES) / GIB for plan in plans]
    times = [(plan.work.base + plan.work.extra) / plain_seconds for plan in plans]
    figure = Figure(figsize=(7, 3.8), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.plot(memory, times, marker="o", label=f"{options.batch} x {length:,} tokens")
    axes.axvline(options.memory / GIB, color="#c2321c", linestyle="--", label="this card")
    axes.set(xlabel="memory for the whole job (GiB)", ylabel="modelled step time (plain step = 1)")
    axes.legend(frameon=False)
    figure.savefig(options.plot)


def main(arguments=None):
    options = parse_options(arguments)
    try:
        config = transformers.AutoConfig.from_pretrained(options.model)
        model = build(config, options)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot make a causal language model from {options.model!r}: {str(error)[:400]}")
    overcounted = overcounted_bytes(model, options.training)
    card = f"{options.memory / GIB:.4g} GiB"
    if not (length := longest(model, options.batch, options.memory - CONTEXT_BYTES + overcounted)):
        least = (
            explain(model, options.batch, SHORTEST, budget="min").total_bytes - overcounted + CONTEXT_BYTES
        )
        sys.exit(f"It does not fit in {card}: even {SHORTEST} tokens need over {least / GIB:.1f} GiB.")
    print(f"The longest batch that fits in {card} is {options.batch} x {length:,} tokens.")
    if length > (positions := getattr(config.get_text_config(), "max_position_embeddings", length)):
        print(f"The model itself has {positions:,} positions.")
    plot(model, options, min(options.tokens, length, positions), overcounted)
    print(f"Saved step time against memory in {options.plot}.")
    return length


if __name__ == "__main__":
    main()
