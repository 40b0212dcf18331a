"""Fine-tuning jobs at full size on one GPU, against the fastest stacks that people tune by hand.

    tests/cuda/null_runtime/run .venv-cuda/bin/python -m benchmarks.race    # by the modelled clock
    python -m benchmarks.race full_3b_h100 --races compiled                 # on a GPU, by a real one

Each stack runs whole steps, AdamW included, with the allocator capped at the size of the job's card. One that
runs out of memory in any step is out. There are three races, by whose kernels run: torch's eager ones,
Liger's, or Inductor's. The peer is the fastest stack that fits, and the compiled race is against Liger's too.
fxstruct is told only how much host memory it may pin. Results are added to a file, and drawn beside it.
"""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

from benchmarks.race import results
from benchmarks.race.jobs import JOBS, LONG, LONGEST, MACHINES, USUAL
from benchmarks.race.running import run_job

SETS = {"usual": list(USUAL), "machines": list(MACHINES), "long": list(LONG), "longest": list(LONGEST)}


def run_apart(name, options):
    """In a process of its own, since the simulated card and the allocator's settings are read only once."""
    environment = {"NULL_CAPABILITY": JOBS[name].card.capability}
    if name in LONG | LONGEST:  # as people who train on such lengths do
        environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    process = multiprocessing.get_context("spawn").Process(target=run_job, args=(name, options))
    with mock.patch.dict(os.environ, environment):
        process.start()
    process.join()
    return process.exitcode == 0


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", help=" ".join(f"{key}: {' '.join(SETS[key])}." for key in SETS))
    parser.add_argument("--races", nargs="+", choices=results.RIVALS, default=list(results.RIVALS))
    parser.add_argument("--alone", action="store_true", help="run no peer, and keep those in the file")
    parser.add_argument("--search", action="store_true", help="try every kind of peer, not the known best")
    parser.add_argument("--bound", action="store_true", help="also run with no checkpoint and no cap")
    parser.add_argument(
        "--draw", action="store_true", help="run nothing, and only report what is in the file"
    )
    parser.add_argument("--out", type=Path, default=Path("build/race.json"), help="default: %(default)s")
    parser.add_argument("-v", "--verbose", action="store_true", help="say where the modelled time goes")
    options = parser.parse_args()
    names = [name for word in options.jobs or ["usual"] for name in SETS.get(word, [word])]
    if unknown := set(names) - JOBS.keys():
        parser.error(f"no such job: {' '.join(unknown)}")
    missed = []
    for name in () if options.draw else names:
        print(name, flush=True)
        if not run_apart(name, options):
            missed.append(f"{name}: crashed")
    found = results.load(options.out)
    if any(results.speeds(found, race) for race in results.RIVALS):
        print(results.table(found))
        results.draw(found, options.out.with_suffix(".png"))
    missed += results.misses(found, names, options.races)
    print(*missed, f"{len(missed)} targets missed", sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
