"""A plan as text, and as a plot."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fxstruct._budget import format_bytes
from fxstruct._config import MOST_LISTED
from fxstruct._errors import Error
from fxstruct._planner.report.timeline import Timeline
from fxstruct._sizes import Dims, evaluator

Curve = tuple[np.ndarray, int]  # bytes at each step, and the step between forward and backward

_BAND_COLORS = ("#4d5560", "#d9922e", "#4f9d69", "#9a7bc4")


def total_lines(bands: Mapping[str, int], step: int, update: int) -> list[str]:
    """Every tensor on the device, if the weights are known."""
    if "weights" not in bands:
        return []
    rows = [(name, format_bytes(size), "") for name, size in bands.items()]
    if "optimizer state" not in bands:
        rows.append(("optimizer state", "-", "none is counted"))
    remark = "the step's peak, with its temporaries and new gradients"
    rows.append(("activations", format_bytes(step), remark))
    if update > step:
        rows.append(("optimizer's step", format_bytes(update), "in place of those; fused=True needs none"))
    total = format_bytes(sum(bands.values()) + max(step, update))
    return ["", *table([("on the device", "", ""), *rows, ("total", total, "")], "<><")]


def module_lines(timeline: Timeline, dims: Dims, recomputed_bytes: Mapping[str, int]) -> list[str]:
    """What each kind of module keeps and recomputes."""
    evaluate = evaluator(dims)
    kept: Counter[str] = Counter()
    recomputed: Counter[str] = Counter()
    for allocation in timeline.allocations:
        if allocation.start <= timeline.boundary <= allocation.end:
            kept[_group(allocation.origin.module)] += evaluate(allocation.size)
    for module, size in recomputed_bytes.items():
        recomputed[_group(module)] += size
    names = [name for name, _ in (kept + recomputed).most_common()]
    groups = [(name or "(top level)", [name]) for name in names[:MOST_LISTED]]
    groups += [("(others)", names[MOST_LISTED:])] if names[MOST_LISTED:] else []
    rows = [
        (label, *(format_bytes(sum(sizes[name] for name in members)) for sizes in (kept, recomputed)))
        for label, members in groups
    ]
    return table([("module", "kept", "recomputed"), *rows], "<>>")


def peak_lines(timeline: Timeline, dims: Dims) -> list[str]:
    """The largest tensors at the peak."""
    evaluate, live = evaluator(dims), timeline.at_peak(dims)
    alike = Counter(
        (evaluate(a.size), a.use, a.origin._replace(module=_group(a.origin.module))) for a in live
    )
    rows = [
        (size * count, f"{count} x {format_bytes(size)}", f"{use.value}: {what}", module, source)
        for (size, use, (what, module, source)), count in alike.items()
    ]
    largest = [row[1:] for row in sorted(rows, reverse=True)[:MOST_LISTED]]
    return table([("at the peak", "tensor", "module", "source"), *largest], "><<<")


def _group(module: str) -> str:
    """Like blocks share a row."""
    return re.sub(r"\b\d+\b", "*", module)


def table(rows: list[tuple[str, ...]], alignment: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{side}{width}}}" for side, width in zip(alignment, widths, strict=True))
    return [line.format(*row).rstrip() for row in rows]


def labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if index else label:13}{line}" for index, line in enumerate(lines)]


def draw(
    path: str | os.PathLike[str], before: Curve, after: Curve, budget: int | None, bands: Mapping[str, int]
) -> None:
    """`bands` are the bytes that last through the whole step. The curves and the budget stand on them."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("Plan.plot needs matplotlib. Install it with: pip install matplotlib") from error

    top = sum(bands.values()) + max(int(before[0].max()), int(after[0].max()), budget or 0, 1)
    unit, scale = ("GiB", 2**30) if top >= 2**31 else ("MiB", 2**20) if top >= 2**21 else ("KiB", 2**10)
    figure = Figure(figsize=(8, 3.6), dpi=130, layout="constrained")  # no pyplot, so no global state
    axes = figure.subplots()
    floor = 0.0
    for (name, size), color in zip(bands.items(), _BAND_COLORS, strict=False):
        label = f"{name}: {format_bytes(size)}"
        axes.axhspan(floor, floor + size / scale, color=color, alpha=0.6, linewidth=0, label=label)
        floor += size / scale
    curves = (before, "nothing recomputed", "#8a8f98"), (after, "this plan", "#1769c2")
    for (memory, boundary), name, color in curves:
        # Both curves share one axis, although the plan's backward has more kernels.
        backward = np.linspace(1, 3, len(memory) - boundary)[1:]
        progress, height = np.concatenate([np.linspace(0, 1, boundary + 1), backward]), floor + memory / scale
        axes.fill_between(progress, floor, height, color=color, alpha=0.2, linewidth=0)
        label = f"{'step, ' if bands else ''}{name}: {format_bytes(memory.max())}"
        axes.plot(progress, height, color=color, linewidth=1, label=label)
    if budget is not None:
        label = f"{'total' if bands else 'budget'}: {format_bytes(budget + sum(bands.values()))}"
        axes.axhline(floor + budget / scale, color="#c2321c", linestyle="--", linewidth=1, label=label)
    axes.axvline(1, color="black", linewidth=0.5, alpha=0.4)
    axes.set_xticks([0.5, 2], ["forward", "backward"])
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 3), ylim=(0, 1.08 * top / scale), ylabel=f"memory in use ({unit})")
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], frameon=False, loc="outside right upper", fontsize=9)
    figure.savefig(path)
