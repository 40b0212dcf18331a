"""The first three steps of a new process with warm caches, beside stock torch.compile.

python -m benchmarks.restart
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types

import torch
from torch import nn

import fxstruct
from benchmarks import meter, workloads

TARGET = 2.0


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(12))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return types.SimpleNamespace(loss=self.blocks(x).square().mean())


MODELS = {
    "mlp": lambda: (Perceptron(), {"x": torch.randn(1024, 64)}),
    "llama": lambda: workloads.llama(2, layers=4, width=128, length=128)[:2],
}


def first_steps(name, entry):
    """Prints the wall and the processor seconds of three steps."""
    model, batch = MODELS[name]()
    backend = fxstruct.backend(budget=0.6) if entry == "fxstruct" else "inductor"
    wall, processor = time.perf_counter(), time.process_time()
    step = meter.training_step(model, torch.compile(model, backend=backend), batch)
    for _ in range(3):
        step()
    print(time.perf_counter() - wall, time.process_time() - processor)


def launch(name, entry, folder):
    command = [sys.executable, "-m", "benchmarks.restart", name, "--one", entry]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [float(seconds) for seconds in output.split()[-2:]]


def compare(name, rounds, folder):
    entries = ("stock", "fxstruct")
    cold = [launch(name, entry, folder)[0] for entry in entries]
    warm = [[launch(name, entry, folder) for entry in entries] for _ in range(rounds)]
    seconds = [statistics.median(pair[index][0] for pair in warm) for index in range(2)]
    wall, processor = (statistics.median(ours[i] / stock[i] for stock, ours in warm) for i in range(2))
    print(
        f"{name}: cold {cold[0]:.0f} s stock and {cold[1]:.0f} s fxstruct; warm {seconds[0]:.1f} s and "
        f"{seconds[1]:.1f} s, a ratio of {wall:.2f} ({processor:.2f} in processor time)",
        flush=True,
    )
    return wall <= TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", help="a folder to keep the caches in; by default they start empty")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        sys.exit(first_steps(options.models[0], options.one))
    with tempfile.TemporaryDirectory() as empty:
        met = [compare(name, options.rounds, options.cache or empty) for name in options.models]
    sys.exit(not all(met))
