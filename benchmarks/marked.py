"""Marked blocks through each entry point, beside stock per-block checkpointing in the same mode.

python -m benchmarks.marked llama gpt2 resnet
"""

import argparse
import functools

import torch
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks import meter, peers
from benchmarks.workloads import WORKLOADS


def stock(model, batch, block):
    for module in model.modules():
        if isinstance(module, block):
            module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
    return model


def backend(model, batch, block, compiler):
    return peers.compiled(fxstruct.mark(model, [block]), fxstruct.backend(compiler=compiler), dynamic=False)


# Each entry point, and the stock variant that it is held against.
VARIANTS = {
    "stock": (stock, None),
    "region": (lambda model, batch, block: fxstruct.mark(model, [block]), "stock"),
    "transform": (lambda model, batch, block: fxstruct.transform(model, (), batch, regions=[block]), "stock"),
    "stock, aot_eager": (lambda model, batch, block: peers.per_block(model, block, "aot_eager"), None),
    "backend, eager": (functools.partial(backend, compiler="eager"), "stock, aot_eager"),
    "stock, Inductor": (lambda model, batch, block: peers.per_block(model, block, "inductor"), None),
    "backend, Inductor": (functools.partial(backend, compiler="inductor"), "stock, Inductor"),
}


def compare(workload, names, rounds):
    steps, peaks = {}, {}
    for name in ("plain", *names):
        torch.manual_seed(0)
        model, batch, block = workload()
        run = model if name == "plain" else VARIANTS[name][0](model, batch, block)
        steps[name] = meter.training_step(model, run, batch)
        for _ in range(2):
            steps[name]()
        peaks[name] = meter.peak_bytes(steps[name])
    for name, peak in peaks.items():
        line = f"  {name:20} {peak / meter.MIB:8.1f} MiB"
        if peer := VARIANTS.get(name, (None, None))[1]:
            time = meter.time_ratios({key: steps[key] for key in (name, peer)}, peer, rounds)[name]
            line += f"   {peak / peaks[peer]:.2f}x the peak and {time:.2f}x the time of {peer}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["llama", "gpt2", "resnet"])
    parser.add_argument("--uncompiled", action="store_true", help="only regions and the transform")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    uncompiled = list(VARIANTS)[:3]
    for name in options.workloads:
        print(name, flush=True)
        compare(WORKLOADS[name], uncompiled if options.uncompiled else VARIANTS, options.rounds)
    print("llama at batch 1 and 8 tokens, where only overhead counts")
    compare(functools.partial(WORKLOADS["llama"], size=1, length=8), uncompiled, rounds=101)


if __name__ == "__main__":
    main()
