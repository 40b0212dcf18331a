"""Peak memory and step time of a language model, for fxstruct and for stacks tuned by hand.

fxstruct gets the unmodified model, and each chunked peer's measured peak as its budget. `--compiler none`
is eager mode, where fxstruct is `limit`. On CUDA the model has its real size and is in bfloat16.

    python -m benchmarks.language adapters --out results/
"""

import argparse
import functools
import json
import platform
import sys
from pathlib import Path

import torch

import fxstruct
from benchmarks import meter
from benchmarks.hand_tuned import BASE, CHUNKED, HAND_TUNED, PEERS, USUAL, WORKLOADS
from benchmarks.peers import compiled

PEER_BACKEND = {"inductor": "inductor", "eager": "aot_eager_decomp_partition", "none": None}
NOISE, DUEL_ROUNDS = 0.05, 15
CPU_SCALE = 8


def with_fxstruct(model, block, compiler, budget):
    if compiler == "none":
        return fxstruct.limit(model, budget)
    return compiled(model, fxstruct.backend(budget=budget, compiler=compiler, defer=True), dynamic=False)


def compare(workload, compiler, device, rounds, peers_only):
    """A row for each peer and each budget, and the targets that are missed."""
    steps, rows, misses = {}, {}, []

    def add(name, make):
        torch.manual_seed(0)
        with torch.device(device):
            model, batch, block = workload(CPU_SCALE if device == "cpu" else 1)
        model = model if device == "cpu" else model.bfloat16()
        step = meter.training_step(model, make(model, block), batch)
        step(), step()
        rows[name] = {"peak": meter.peak_bytes(step, device)}
        print(f"  {name:52} {rows[name]['peak'] / meter.MIB:9.1f} MiB", flush=True)
        if rounds:
            steps[name] = step

    for name, peer in PEERS.items():
        add(name, functools.partial(peer, backend=PEER_BACKEND[compiler]))
    rivals = [CHUNKED, USUAL] if compiler == "none" else [CHUNKED, USUAL, HAND_TUNED]
    lowest = 1.02 * rows[USUAL]["peak"] if compiler == "none" else 0.9 * rows[HAND_TUNED]["peak"]
    budgets = {name: rows[name]["peak"] for name in rivals} | {"min": "min"}
    for name, budget in {} if peers_only else budgets.items():
        ours = f"fxstruct at {name}"
        try:
            add(ours, functools.partial(with_fxstruct, compiler=compiler, budget=budget))
        except fxstruct.BudgetError as error:
            misses.append(f"{ours}: the lowest peak is {error.lowest_peak_bytes / meter.MIB:.1f} MiB")
            continue
        if rows[ours]["peak"] > (lowest if budget == "min" else budget):
            misses.append(f"{ours}: its peak is too high")
    return rows, misses + (list(timed(rows, steps, rounds, device)) if rounds else [])


def timed(rows, steps, rounds, device):
    """Adds times to `rows`, and yields where fxstruct is slower than its peer."""
    for name, ratio in meter.time_ratios(steps, BASE, rounds, device).items():
        rows[name]["time"] = round(ratio, 3)
        print(f"  {name:52} {ratio:9.2f}x time", flush=True)
    for name in PEERS:
        ours = f"fxstruct at {name}"
        if ours in rows and rows[ours]["time"] > (1 - NOISE) * rows[name]["time"]:  # time the pair for longer
            pair = {key: steps[key] for key in (ours, name)}
            ratio = rows[ours]["duel"] = round(meter.time_ratios(pair, name, DUEL_ROUNDS, device)[ours], 3)
            print(f"  {ours} takes {ratio:.2f}x the peer's time", flush=True)
            if ratio > 1 + NOISE:
                yield f"{ours}: slower than the peer"


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4 * len(results), 3.9), dpi=120, layout="constrained")
    for axes, (title, result) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True
    ):
        points = {name: (row["peak"] / meter.MIB, row["time"]) for name, row in result["rows"].items()}
        ours = sorted(point for name, point in points.items() if name not in PEERS)
        axes.plot(*zip(*ours, strict=True), "o-", color="#1769c2", markersize=4, label="fxstruct")
        for name, marker in zip(PEERS, "*sDPv", strict=True):
            axes.plot(*points[name], marker, color="#555b63", markerfacecolor="none", label=name)
        axes.set(xlabel="measured peak (MiB)", ylabel="step time / no checkpoint", xlim=(0, None))
        axes.set_title(f"{title} ({result['hardware']})", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--compiler", choices=PEER_BACKEND, default="inductor")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures peaks only")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("build"), help="the folder for figures and the plot")
    options = vars(parser.parse_args())
    folder, device, compiler = options.pop("out"), options["device"], options["compiler"]
    folder.mkdir(parents=True, exist_ok=True)
    figures = folder / f"language-{device}-{compiler}.json"
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else cpu
    results, missed = {}, []
    for name in options.pop("workloads") or WORKLOADS:
        print(name, flush=True)
        torch.compiler.reset()
        rows, misses = compare(WORKLOADS[name], **options)
        results[name] = {"torch": torch.__version__, "hardware": hardware, "compiler": compiler, "rows": rows}
        figures.write_text(json.dumps(results, indent=1) + "\n")
        missed += [f"{name}: {miss}" for miss in misses]
    if options["rounds"] and not options["peers_only"]:
        draw(results, figures.with_suffix(".png"))
    print(*missed, f"{len(missed)} targets missed", sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
