"""Running one stack on one job."""

import bisect
import gc
import math
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import fxstruct
from benchmarks.fields.jobs import JOBS
from benchmarks.race import running

SWITCHES = "enable_gradient_checkpointing", "set_grad_checkpointing"


def by_hand(model, job, compile):
    switch = next((getattr(model, name) for name in SWITCHES if hasattr(model, name)), None)
    for block in (module for module in model.modules() if type(module).__name__.endswith(job.block)):
        run = torch.compile(block.forward, dynamic=False) if compile else block.forward
        block.forward = run if switch else partial(checkpoint, run, use_reentrant=False)
    if switch:
        switch()


def limited(model, job, compile):
    fxstruct.limit(model, offload=running.host_bytes(job), compile=compile)


def measure(job, stack, compile):
    torch.cuda.set_per_process_memory_fraction(job.card.memory * running.GIB / torch.cuda.mem_get_info()[1])
    with torch.device("meta"):
        model, loss = job.build(job.size)
    stack(model.to_empty(device="cuda").train(), job, compile)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def step():
        torch.autocast("cuda", torch.bfloat16, enabled=job.autocast)(loss)().backward()
        optimizer.step()
        optimizer.zero_grad()

    clock = running.by_modelled_clock if running.is_simulated() else running.by_real_clock
    return clock(job, step, running.FIRST_STEPS if stack is limited else 1)


def seconds(job, stack, compile):
    """Of a step, or infinity if there is none."""
    try:
        found = measure(job, stack, compile)
        text = ", ".join(f"{key} {found[key]:.3f}" for key in ("seconds", "host") if key in found)
    except RuntimeError as error:  # no memory, or a second derivative of a peer's compiled block
        found, text = {"seconds": math.inf}, str(error)[:60]
    print(f"  {job.size:6} {'compiled, ' * compile + stack.__name__:20} {text}", flush=True)
    torch.compiler.reset()
    while gc.collect():  # one cycle may hold another
        pass
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    return found["seconds"]


def largest(job, stack, compile):
    def fails(size):
        return seconds(job._replace(size=size), stack, compile) == math.inf

    return [0, *job.sizes][bisect.bisect(job.sizes, False, key=fails)]


def lead(name, options):
    """fxstruct's speed over the peer's, or its largest size over the peer's."""
    job = JOBS[name]
    if options.largest:
        return largest(job, limited, options.compile) / max(1, largest(job, by_hand, options.compile))
    theirs = min(seconds(job, by_hand, compile) for compile in {False, options.compile})
    return theirs / seconds(job, limited, options.compile)
