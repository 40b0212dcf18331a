"""Drawing memory over a step."""

import os

import numpy as np

from fxstruct._budget import format_bytes
from fxstruct._errors import Error

Curve = tuple[np.ndarray, int]  # bytes at each step, and the step between forward and backward


def draw(path: str | os.PathLike[str], before: Curve, after: Curve, budget: int | None) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Error("Plan.plot needs matplotlib. Install it with: pip install matplotlib") from error

    top = max(int(before[0].max()), int(after[0].max()), budget or 0, 1)
    unit, scale = ("GiB", 2**30) if top >= 2**31 else ("MiB", 2**20) if top >= 2**21 else ("KiB", 2**10)
    figure = Figure(figsize=(8, 3.6), dpi=130, layout="constrained")  # no pyplot, so no global state
    axes = figure.subplots()
    for (memory, boundary), label, color in (
        (before, "nothing recomputed", "#8a8f98"),
        (after, "this plan", "#1769c2"),
    ):
        # Both curves share one axis, although the plan's backward has more kernels.
        progress = np.concatenate(
            [np.linspace(0, 1, boundary + 1), np.linspace(1, 3, len(memory) - boundary)[1:]]
        )
        axes.fill_between(progress, memory / scale, color=color, alpha=0.2, linewidth=0)
        axes.plot(
            progress, memory / scale, color=color, linewidth=1, label=f"{label}: {format_bytes(memory.max())}"
        )
    if budget is not None:
        axes.axhline(
            budget / scale,
            color="#c2321c",
            linestyle="--",
            linewidth=1,
            label=f"budget: {format_bytes(budget)}",
        )
    axes.axvline(1, color="black", linewidth=0.5, alpha=0.4)
    axes.set_xticks([0.5, 2], ["forward", "backward"])
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 3), ylim=(0, 1.08 * top / scale), ylabel=f"memory in use ({unit})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path)
