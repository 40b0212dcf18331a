"""The host's time for one eager step of Llama 3.2 1B on 512 tokens, beside stock checkpointing.

    tests/cuda/null_runtime/run .venv-cuda/bin/python -m benchmarks.host

No kernel runs on the null runtime, so this is the time in which a real GPU must be fed.
"""

import torch

import fxstruct
from benchmarks import meter
from benchmarks.hand_tuned import checkpoint_blocks, full

TOKENS = 512
TOOLS = {
    "no checkpoint": lambda model, block: None,
    "stock": checkpoint_blocks,
    "fxstruct.mark": lambda model, block: fxstruct.mark(model),
}


def main():
    steps = {}
    for name, prepare in TOOLS.items():
        with torch.device("cuda"):
            model, batch, block = full(1)
        prepare(model.bfloat16(), block)
        steps[name] = meter.training_step(model, model, {key: ids[:, :TOKENS] for key, ids in batch.items()})
        for _ in range(3):
            steps[name]()
    for name, ratio in meter.time_ratios(steps, "stock", 21, "cuda").items():
        print(f"{name:16} {ratio:.2f}")


if __name__ == "__main__":
    main()
