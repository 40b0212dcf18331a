"""Running one stack on one job: by the modelled clock on the null runtime, and by a real one on a GPU."""

import contextlib
import functools
import gc
import importlib
import time
import warnings
from unittest import mock

import psutil
import torch
from transformers.models.llama import modeling_llama

import fxstruct
from benchmarks.race import results, stacks
from benchmarks.race.jobs import JOBS, PEERS, VOCABULARY, build

GIB = 2**30
FIRST_STEPS = 5  # they profile, plan and compile. A peer needs one


def is_simulated():
    return torch.cuda.get_device_name().startswith("NULL")


def host_bytes(job):
    """What may be pinned. A real host may have less than the job's."""
    wanted = job.card.host * GIB
    return wanted if is_simulated() else min(wanted, psutil.virtual_memory().total // 2)


def by_modelled_clock(job, step, first_steps):
    """The slower of the modelled GPU and the real host sets the pace. The host is timed with no model."""
    clock = importlib.import_module("null_clock")
    with clock.running(clock.Rates(*job.card.rates)) as card:
        began = time.process_time()
        first = sum(card.seconds(step) for _ in range(first_steps))
        began = time.process_time() - began
        torch.cuda.reset_peak_memory_stats()
        device = card.seconds(step)
    with clock.unbuilt():
        host = min(timed(step, time.process_time) for _ in range(2))
    busiest = {kernel: round(seconds, 4) for kernel, seconds in card.busy.most_common(6)}
    start = {"start": first - first_steps * device, "host's start": began}
    return {"seconds": max(device, host), "device": device, "host": host, "busiest": busiest, **start}


def by_real_clock(job, step, first_steps):
    first = timed(step, time.perf_counter, first_steps)
    torch.cuda.reset_peak_memory_stats()
    seconds = min(timed(step, time.perf_counter) for _ in range(2))
    return {"seconds": seconds, "start": first - first_steps * seconds}


def timed(step, clock, count=1):
    torch.cuda.synchronize()
    start = clock()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return clock() - start


def measure(job, stack, build):
    model = build(job)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    run, ids = stack(model), torch.randint(VOCABULARY, (job.rows, job.length), device="cuda")

    def step():
        run(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    figures = (by_modelled_clock if is_simulated() else by_real_clock)(
        job, step, FIRST_STEPS if run is model else 1
    )
    pinned = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    if pinned > host_bytes(job):
        return {"fault": f"pinned {pinned / GIB:.0f} GiB of the host"}
    speed = job.rows * job.length / figures["seconds"]
    return {
        "tokens_per_second": speed,
        "peak": torch.cuda.max_memory_allocated(),
        "pinned": pinned,
        "rates": fxstruct.plan_of(model).rates if run is model else None,
        **figures,
    }


def attempt(job, name, stack, is_capped=True, build=build):
    """The figures of a stack, or its fault. It leaves the process as it found it."""
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(job.card.memory * GIB / total if is_capped else 1.0)
    with contextlib.ExitStack() as contexts:
        said = contexts.enter_context(warnings.catch_warnings(record=True))
        contexts.callback(vars(modeling_llama).update, dict(vars(modeling_llama)))  # Liger patches it
        # Transformers reads the positions to learn that no mask is needed. The null runtime has no values.
        contexts.enter_context(mock.patch("transformers.masking_utils.find_packed_sequence_indices", _none))
        try:
            run = measure(job, stack, build)
        except torch.OutOfMemoryError:
            run = {"fault": "out of memory"}
        except fxstruct.Error as error:
            run = {"fault": f"{type(error).__name__}: {error}"}
    run |= {"stack": name, "warnings": [str(w.message) for w in said if "fxstruct" in str(w.category)]}
    del said
    torch.compiler.reset()
    # Autograd's thread may still hold a backward that failed, and with it the model, until it runs another.
    torch.ones((), device="cuda", requires_grad=True).neg().backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    return run


def _none(positions):
    return None


def run_job(name, options):
    """Run the races of one job, and add each result to the file as it comes."""
    job = JOBS[name]
    if torch.cuda.mem_get_info()[1] < job.card.memory * GIB:
        print(f"  skipped: it needs a GPU of {job.card.memory} GiB", flush=True)
        return
    setting = {
        "clock": "modelled" if is_simulated() else "measured",
        "hardware": "a simulated CUDA runtime" if is_simulated() else torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "peers' loss": "Liger's" if stacks.HAS_LIGER else "chunked",
    }

    def run(race, stack_name, stack, **keywords):
        found = attempt(job, stack_name, stack, **keywords)
        print(results.describe(race, found, options.verbose), flush=True)
        return found

    def by_hand(race, recipe, **keywords):
        return run(race, str(recipe), functools.partial(stacks.by_hand, race=race, recipe=recipe), **keywords)

    @functools.cache
    def find_peer(race):
        runs = [] if options.search else [by_hand(race, PEERS.get((name, race), PEERS[name]))]
        if options.search or ("fault" in runs[0] and not is_simulated()):
            for ladder in stacks.LADDERS:
                for recipe in ladder:
                    runs.append(by_hand(race, recipe))
                    if "fault" not in runs[-1]:
                        break
        best = max(runs, key=lambda found: found.get("tokens_per_second", 0))
        results.add(options.out, setting, name, race, "peer", best)

    available = [race for race in results.RIVALS if stacks.HAS_LIGER or race != "liger"]
    for race in options.races:
        if race not in available:
            print(f"  {race}: skipped, since liger-kernel is not installed", flush=True)
            continue
        for rival in () if options.alone else results.RIVALS[race]:
            if rival in available:
                find_peer(rival)
        add = functools.partial(results.add, options.out, setting, name, race)
        if options.bound:
            add("bound", by_hand(race, stacks.Recipe(0), is_capped=False))
        add(
            "fxstruct",
            run(race, "fxstruct", functools.partial(stacks.limited, race=race, host_bytes=host_bytes(job))),
        )
