"""How long planning takes, and how well a plan predicts.

python -m benchmarks.planning
"""

import argparse
import resource
import time

import torch
import transformers as hf
from torch.export import Dim

import fxstruct
from benchmarks import meter
from benchmarks.workloads import gpt2, llama, tokens


def seven_billion():
    """A 7B Llama on the meta device."""
    start = time.perf_counter()
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(use_cache=False)).bfloat16().train()
    print(fxstruct.explain(model, (), tokens(4, 32000, 2048), budget="24GiB"))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"explain took {time.perf_counter() - start:.0f} s, and the process peaked at {memory:.1f} GiB")


def depth():
    """The time that explain takes, against the number of layers. Its target is 30 s for 80."""
    for layers in (8, 80):
        with torch.device("meta"):
            model, batch, _ = llama(layers=layers)
        start = time.perf_counter()
        plan = fxstruct.explain(model, (), batch, budget=0.5)
        print(
            f"{layers} layers: {plan.planning_seconds:.1f} s planning, "
            f"{time.perf_counter() - start:.0f} s with tracing"
        )


def formula():
    """A formula traced at batch 4, against the allocator at batch 24."""
    model, batch, _ = llama(4)
    shapes = {name: {0: Dim("batch")} for name in batch}
    plan = fxstruct.explain(fxstruct.mark(model), (), batch, dynamic_shapes=shapes)
    step = meter.training_step(model, torch.compile(model, backend="fxstruct"), llama(24)[1])
    step()
    measured = meter.peak_bytes(step)
    print(plan.peak_formula)
    print(f"predicted {plan.peak_formula.subs('batch', 24)} bytes and measured {measured}")
    print(f"the largest batch within that is {plan.largest('batch', within=measured)}")


def graph_break():
    """Stock GPT-2, whose graph breaks before its loss, within 200 MiB as the batch grows."""
    model = gpt2()[0]
    model.loss_type = None
    run = torch.compile(model, backend="fxstruct", options={"budget": "200MiB"})
    for size in (4, 6, 8):
        step = meter.training_step(model, run, tokens(size, 2048))
        step()
        step()
        print(f"batch {size}: {meter.peak_bytes(step) / meter.MIB:.1f} MiB")


def picture():
    """The manual's picture."""
    model, batch, _ = llama()
    fxstruct.explain(model, (), batch, budget="150MiB").plot("docs/plan.png")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (seven_billion, depth, formula, graph_break, picture)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"default: {' '.join(parts)}")
    for name in parser.parse_args().parts:
        print(parts[name].__doc__, flush=True)
        torch.compiler.reset()
        parts[name]()
