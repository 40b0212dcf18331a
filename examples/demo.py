"""Fine-tunes SmolLM2-135M for a few steps, plain and under `fxstruct.limit`, and compares the two.

The text is Python's language reference, which comes with Python. Every token is scored.
"""

import argparse
import gc
import os
import time
from pydoc_data.topics import topics

import torch
import transformers

import fxstruct

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keep the profiler quiet
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_peak(step):
    """The result of `step`, and the allocator's peak above what was live before it."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return step(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    return result, int(changes.cumsum(0).max())


def fine_tune(label, model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    peaks = []
    for number, ids in enumerate(batches, 1):

        def step(ids=ids):
            output = model(input_ids=ids, labels=ids, use_cache=False)
            output.loss.backward()
            return output.loss.item(), type(output).__name__

        start = time.perf_counter()
        (loss, kind), peak = with_peak(step)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        peaks.append(peak)
        print(f"{label}: step {number}, loss {loss:.4f}, {peak / 2**20:.0f} MiB, {seconds:.1f} s", flush=True)
    return label, kind, f"{loss:.4f}", f"{max(peaks) / 2**20:.0f} MiB", f"{seconds:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--budget", default="800MiB", help="for one step, with its 513 MiB of gradients")
    parser.add_argument("--steps", type=int, default=3, choices=range(1, 33), metavar="N")
    parser.add_argument("--tokens", type=int, default=1024, choices=range(16, 2049), metavar="N")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer("\n".join(topics.values()), return_tensors="pt").input_ids
    batches = ids.to(DEVICE).split(options.tokens, 1)[: options.steps]

    def load():
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        return model.to(DEVICE).train()

    plain = fine_tune("plain", load(), batches)
    model = fxstruct.limit(load(), options.budget)
    limited = fine_tune("fxstruct", model, batches)
    print(f"\n{fxstruct.plan_of(model)}\n")
    for row in zip(
        ("", "output type", "last loss", "measured peak", "last step"), plain, limited, strict=True
    ):
        print("{:14} {:26} {}".format(*row))


if __name__ == "__main__":
    main()
