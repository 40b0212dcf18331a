"""The rates that a limit measures on this GPU, beside those by which the race is modelled.

python -m benchmarks.rates
"""

import contextlib
import importlib

import torch
from torch import nn

import fxstruct
from benchmarks.race.jobs import CARDS, H100
from benchmarks.race.running import is_simulated


def measured():
    with torch.device("cuda"):
        layer = nn.TransformerEncoderLayer(2048, 16, 8192, dropout=0, batch_first=True, dtype=torch.bfloat16)
        model, x = nn.TransformerEncoder(layer, 6), torch.randn(4, 2048, 2048, dtype=torch.bfloat16)
    fxstruct.limit(model, "2GiB", offload="2GiB", defer=False)
    for _ in range(4):
        model(x).sum().backward()
        model.zero_grad()
        torch.cuda.synchronize()
    return fxstruct.plan_of(model).rates


def main():
    clock = importlib.import_module("null_clock") if is_simulated() else None
    with clock.running(clock.Rates(*H100.rates)) if clock else contextlib.nullcontext():
        print(f"{torch.cuda.get_device_name():15} {measured()}")
    for name, card in CARDS.items():
        half, single, _, memory, link = card.rates
        products = f"{half / 1e12:.3g} TFLOP/s in 16 bits, {single / 1e12:.3g} in 32"
        print(
            f"{name:15} {products}, memory {memory / 1e9:.0f} GB/s, link {link / 1e9:.1f} GB/s: as modelled"
        )


if __name__ == "__main__":
    main()
