"""Peak memory against step time, for fxstruct and its peers.

Each peer's measured peak becomes a budget for fxstruct, and all steps are then timed in turns.

    python -m benchmarks.frontier llama gpt2 --out results/
"""

import argparse
import json
import platform
import sys
from pathlib import Path

import torch

import fxstruct
from benchmarks import meter
from benchmarks.peers import PEERS, compiled
from benchmarks.workloads import GPU_WORKLOADS, WORKLOADS

BASE, BLOCKS = "no checkpoint", "checkpoint every block"
FEW_PEERS = (BASE, BLOCKS, "activation_memory_budget=0.5")
PEER_BACKEND = {"inductor": "inductor", "eager": "aot_eager_decomp_partition"}
NOISE, DUEL_ROUNDS = 0.03, 30


def measure(workload, peers, compiler, device, rounds):
    """One row for each peer and each budget, and the targets that are missed."""
    steps, rows = {}, {}

    def add(name, make):
        torch.manual_seed(0)
        model, batch, block = workload()
        batch = {key: tensor.to(device) for key, tensor in batch.items()}
        steps[name] = meter.training_step(model.to(device), make(model, block), batch)
        for _ in range(2):  # some models set an attribute in their first step, and compile again
            steps[name]()
        rows[name] = {"peak": meter.peak_bytes(steps[name], device)}
        print(f"  {name:44} {rows[name]['peak'] / meter.MIB:8.1f} MiB", file=sys.stderr, flush=True)

    for name in peers:
        add(name, lambda model, block, name=name: PEERS[name](model, block, PEER_BACKEND[compiler]))
    budgets = {name: rows[name]["peak"] for name in peers}
    misses = []
    for name, budget in (budgets | {"half": rows[BASE]["peak"] // 2, "min": "min"}).items():
        backend, ours = fxstruct.backend(budget=budget, compiler=compiler, tile=False), f"fxstruct at {name}"
        try:
            add(ours, lambda model, _, backend=backend: compiled(model, backend, dynamic=False))
        except fxstruct.BudgetError as error:
            del steps[ours]
            misses.append(f"{ours}: the lowest peak is {error.lowest_peak_bytes / meter.MIB:.1f} MiB")
            continue
        rows[ours] |= {"budget": budget, "planned": backend.plans[-1].peak_bytes}
    for name, ratio in meter.time_ratios(steps, BASE, rounds, device).items():
        rows[name]["time"] = round(ratio, 3)
    return rows, misses + list(missed_targets(rows, steps, device))


def missed_targets(rows, steps, device):
    for ours, row in rows.items():
        if "budget" not in row:
            continue
        name = ours.removeprefix("fxstruct at ")
        if abs(row["planned"] / row["peak"] - 1) > 0.05:
            yield f"{ours}: planned {row['planned']} bytes and measured {row['peak']}"
        if name == "min":
            if row["peak"] > 0.85 * rows[BLOCKS]["peak"]:
                yield f"{ours}: {row['peak'] / rows[BLOCKS]['peak']:.2f} of per-block checkpointing's peak"
            continue
        if row["peak"] > row["budget"]:
            yield f"{ours}: over budget"
        other, limit = (BASE, 1.10) if name == "half" else (name, 1.0)
        if row["time"] / rows[other]["time"] >= limit - 0.10:  # too close to call from the table
            pair = {key: steps[key] for key in (ours, other)}
            row["duel"] = round(meter.time_ratios(pair, other, DUEL_ROUNDS, device)[ours], 3)
            if row["duel"] > limit + NOISE:
                yield f"{ours}: {row['duel']:.2f} times the time of {other}"


def draw(results, path):
    from matplotlib.figure import Figure

    columns = min(3, len(results))
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(4 * columns, 3.1 * lines + 0.7), dpi=120, layout="constrained")
    panels = figure.subplots(lines, columns, squeeze=False).flatten()
    markers = dict(zip(PEERS, "*sDPvvv", strict=True))
    for axes, (name, result) in zip(panels, results.items(), strict=False):
        points = {key: (row["peak"] / meter.MIB, row["time"]) for key, row in result["rows"].items()}
        ours = sorted(point for key, point in points.items() if key not in PEERS)
        axes.plot(*zip(*ours, strict=True), "o-", color="#1769c2", markersize=4, label="fxstruct")
        for key in filter(points.__contains__, PEERS):
            axes.plot(
                *points[key],
                markers[key],
                color="#555b63",
                markerfacecolor="none",
                label=key.partition("=")[0],
            )
        axes.set(title=name, xlabel="measured peak (MiB)", ylabel="step time / no checkpoint", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels[len(results) :]:
        axes.set_visible(False)
    legend = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=columns + 1, frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--compiler", choices=PEER_BACKEND, default="inductor")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--few-peers", action="store_true", help=f"only {', '.join(FEW_PEERS)}")
    parser.add_argument(
        "--out", type=Path, default=Path("build"), help="the folder for the figures and the plot"
    )
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    options.out.mkdir(parents=True, exist_ok=True)
    figures = options.out / f"frontier-{options.device}.json"
    missed = []
    for name in options.workloads or WORKLOADS:
        print(name, flush=True)
        torch.compiler.reset()
        workload, peers = (
            (GPU_WORKLOADS if on_gpu else WORKLOADS)[name],
            FEW_PEERS if options.few_peers else PEERS,
        )
        rows, misses = measure(workload, peers, options.compiler, options.device, options.rounds)
        for key, row in rows.items():
            duel = f"  ({row['duel']:.2f}x in the longer run)" if "duel" in row else ""
            print(f"  {key:44} {row['peak'] / meter.MIB:8.1f} MiB {row['time']:6.2f}x time{duel}", flush=True)
        hardware = (
            torch.cuda.get_device_name()
            if on_gpu
            else f"{platform.machine()}, {torch.get_num_threads()} threads"
        )
        results = json.loads(figures.read_text()) if figures.exists() else {}
        results[name] = {
            "torch": torch.__version__,
            "hardware": hardware,
            "compiler": options.compiler,
            "rows": rows,
        }
        results = {key: results[key] for key in WORKLOADS if key in results}
        figures.write_text(json.dumps(results, indent=1) + "\n")
        draw(results, figures.with_suffix(".png"))
        missed += [f"{name}: {miss}" for miss in misses]
    print(*missed, f"{len(missed)} targets missed", sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
