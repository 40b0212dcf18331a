"""Drawing memory over a step."""

import os
from collections.abc import Mapping

import numpy as np

from fxstruct._budget import format_bytes
from fxstruct._errors import Error

Curve = tuple[np.ndarray, int]  # bytes at each step, and the step between forward and backward

_BAND_COLORS = ("#4d5560", "#d9922e", "#4f9d69", "#9a7bc4")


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
    for (memory, boundary), name, color in (
        (before, "nothing recomputed", "#8a8f98"),
        (after, "this plan", "#1769c2"),
    ):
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
