"""Jobs that are not language models, against the checkpointing that each field uses.

    tests/cuda/null_runtime/run .venv-cuda/bin/python -m benchmarks.fields

The peer has the library's own checkpointing, or one checkpoint around each block where it has none. With
`--compile` it may compile its blocks too. Steps are timed as in `benchmarks.race`.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import sys

from benchmarks.fields.jobs import JOBS
from benchmarks.fields.running import lead

SLOWEST = 0.99  # of the peer's speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=f"default: {' '.join(JOBS)}")
    parser.add_argument("--compile", action="store_true", help="compile the blocks")
    parser.add_argument("--largest", action="store_true", help="race for size, in the jobs that have sizes")
    options, leads = parser.parse_args(), []
    for name in (name for name in options.jobs if JOBS[name].sizes or not options.largest):
        print(name, flush=True)
        os.environ["NULL_CAPABILITY"] = JOBS[name].card.capability  # a process reads it once
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            leads.append(pool.submit(lead, name, options).result())
        print(f"  {leads[-1]:.2f} times the peer's", flush=True)
    mean = statistics.geometric_mean(leads) if all(leads) else 0
    print(f"geometric mean {mean:.2f}, worst {min(leads):.2f}")
    return min(leads) < SLOWEST


if __name__ == "__main__":
    sys.exit(main())
