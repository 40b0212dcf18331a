"""Fine-tunes distilgpt2 for a few steps, plain and through the fxstruct backend, and compares them."""

import argparse
import gc
import os
import shutil
import statistics
import time

import torch
import transformers

import fxstruct

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keep the profiler quiet
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = "distilbert/distilgpt2"
TEXT = (
    "Backward needs the activations that forward made. Keeping them all is fast and takes memory. "
    "Recomputing them is slower and takes little. A good plan recomputes the cheap ones first. "
)
TRAINED_TOKENS = 32  # as in instruction tuning, only the end of each sequence is scored


def peak_bytes(step):
    """The allocator's peak during `step`, above what was live before it."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()
    )


def fine_tune(label, prepare, batch, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
    )
    model.to(DEVICE).train().loss_type = "ForCausalLM"
    model.transformer.wte.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    run, seconds = prepare(model), []
    for step in range(1, steps + 1):
        print(f"{label}: step {step} of {steps} ... ", end="", flush=True)
        start = time.perf_counter()
        output = run(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss, kind = output.loss.item(), type(output).__name__
        seconds.append(time.perf_counter() - start)
        print(f"loss {loss:.4f} in {seconds[-1]:.1f} s", flush=True)
    del output
    peak = peak_bytes(lambda: run(**batch).loss.backward())
    return label, kind, f"{loss:.4f}", f"{peak / 2**20:.0f} MiB", f"{statistics.median(seconds[1:]):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, choices=range(2, 101), metavar="N")
    parser.add_argument("--tokens", type=int, default=256, choices=range(64, 1025), metavar="N")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    compiler = "inductor"
    if not shutil.which(os.environ.get("CXX", "g++")) and not shutil.which(os.environ.get("CXX", "clang++")):
        print("No C++ compiler was found, so the backend uses its eager compiler and not Inductor.")
        compiler = "eager"
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT * 120, return_tensors="pt").input_ids
    ids = ids[0, : 4 * options.tokens].view(4, -1).to(DEVICE)
    batch = {
        "input_ids": ids[:, :-1],
        "labels": ids[:, -TRAINED_TOKENS - 1 : -1],
        "logits_to_keep": TRAINED_TOKENS,
        "use_cache": False,
    }

    def through_fxstruct(model):
        print(f"The first step compiles with {compiler}, which can take a few minutes.")
        return torch.compile(fxstruct.mark(model), backend="fxstruct", options={"compiler": compiler})

    plain = fine_tune("plain", lambda model: model, batch, options.steps)
    ours = fine_tune("fxstruct", through_fxstruct, batch, options.steps)
    print()
    for row in zip(("", "output type", "last loss", "peak memory", "step time"), plain, ours, strict=True):
        print("{:12} {:36} {}".format(*row))


if __name__ == "__main__":
    main()
