"""All that needs a real GPU, most important first, in under ten minutes and with nothing to install.

    python -m tests.cuda.on_gpu

Each part writes its own log as it runs, so a part that runs out of time still leaves its results.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def parts(out):
    """The name, the share of the time and the arguments to Python of each."""
    workers = min(8, (os.cpu_count() or 1) // 2)
    has_workers = workers > 1 and importlib.util.find_spec("xdist")
    spread = ["-n", str(workers), "--dist", "loadgroup"] if has_workers else []
    tests = ["-m", "pytest", "-v", "-p", "no:cacheprovider", *spread]
    race = ["-m", "benchmarks.race", "--out", str(out / "race.json")]
    job = "lora_4k_4090" if torch.cuda.get_device_properties().total_memory < 78 * 2**30 else "full_3b_h100"
    return [
        ("rates", 1, ["-m", "benchmarks.rates"]),
        ("values", 7, [*tests, "-m", "cuda", "--continue-on-collection-errors", "tests"]),
        ("race-eager", 4, [*race, job, "--races", "eager", "liger"]),
        ("memory", 2, [*tests, "-m", "cuda_memory", "-k", "not whole_card", "tests/cuda"]),
        ("race-compiled", 5, [*race, job, "--races", "compiled"]),
    ]


def run(arguments, log, seconds, environment):
    with log.open("w") as stream:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            env=environment,
            stdout=stream,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # with its workers, which hold the device's memory
                process.wait()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", "gpu-results")))
    parser.add_argument("--seconds", type=float, default=560, help="for all the parts together")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU. `make gpu-rehearsal` runs this on the null runtime.")
    options.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    remaining, verdicts = parts(options.out.resolve()), []
    with (options.out / "summary.txt").open("w") as summary:

        def report(line):
            for stream in (sys.stdout, summary):
                print(line, file=stream, flush=True)

        report(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        while remaining:  # time that one part leaves goes to the later ones
            start, shares = time.monotonic(), sum(share for _, share, _ in remaining)
            name, share, arguments = remaining.pop(0)
            log = options.out / f"{name}.log"
            verdicts.append(run(arguments, log, (deadline - start) * share / shares, environment))
            report(f"{name}: {verdicts[-1]} after {time.monotonic() - start:.0f} s, see {log}")
            if name.startswith(("rates", "race")):
                report(log.read_text())
    return set(verdicts) != {"passed"}


if __name__ == "__main__":
    sys.exit(main())
