"""A plan as text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from fxstruct._budget import format_bytes
from fxstruct._config import FLOOR_COPIES, FLOOR_SHARE, TABLE_ROWS
from fxstruct._ir.timeline import Allocation, Timeline, Use
from fxstruct._sizes import Dims, evaluator


def total_lines(bands: Mapping[str, int], step: int, update: int) -> list[str]:
    """Every tensor on the device, if the weights are known."""
    if "weights" not in bands:
        return []
    rows = [(name, format_bytes(size), "") for name, size in bands.items()]
    if "optimizer state" not in bands:
        rows.append(("optimizer state", "-", "none is counted"))
    rows.append(
        ("activations", format_bytes(step), "the step's peak, with its temporaries and new gradients")
    )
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
    groups = [(name or "(top level)", [name]) for name in names[:TABLE_ROWS]]
    groups += [("(others)", names[TABLE_ROWS:])] if names[TABLE_ROWS:] else []
    rows = [
        (label, *(format_bytes(sum(sizes[name] for name in members)) for sizes in (kept, recomputed)))
        for label, members in groups
    ]
    return table([("module", "kept", "recomputed"), *rows], "<>>")


def peak_lines(timeline: Timeline, dims: Dims) -> list[str]:
    """The largest tensors at the peak."""
    evaluate, live = evaluator(dims), timeline.at_peak(dims)
    alike = Counter(
        (evaluate(a.size), a.use, a.origin._replace(module=_group(a.origin.module)))
        for a in live
        if a.use is not Use.GRADIENT
    )
    rows = [
        (size * count, f"{count} x {format_bytes(size)}", f"{use.value}: {what}", module, source)
        for (size, use, (what, module, source)), count in alike.items()
    ]
    if gradients := sum(evaluate(a.size) for a in live if a.use is Use.GRADIENT):
        rows.append((gradients, format_bytes(gradients), "gradients", "", ""))
    largest = [row[1:] for row in sorted(rows, reverse=True)[:TABLE_ROWS]]
    return [
        *table([("at the peak", "tensor", "module", "source"), *largest], "><<<"),
        *_floor(timeline, dims, live),
    ]


def _floor(timeline: Timeline, dims: Dims, live: list[Allocation]) -> list[str]:
    """Say so if one tensor and its gradients make up most of the peak."""
    evaluate, peak = evaluator(dims), timeline.footprint(dims).peak
    size = max((evaluate(a.size) for a in live if a.use is not Use.GRADIENT), default=0)
    forward = [a for a in timeline.allocations if a.start <= timeline.boundary and evaluate(a.size) == size]
    copies = sum(evaluate(a.size) == size for a in live if a.use is not Use.GRADIENT)
    modules = {a.origin.module for a in forward}
    if len(modules) not in (1, 2) or copies > FLOOR_COPIES or copies * size < FLOOR_SHARE * peak:
        return []
    origin = min(forward, key=lambda allocation: allocation.start).origin
    return [
        "",
        f"One tensor sets the floor: the {format_bytes(size)} result of {origin.module or origin.what} "
        f"({origin.source}), with its gradient, is {copies * size / peak:.0%} of the peak. "
        "No recomputation can shrink it. Compute it in chunks, or use a smaller batch.",
    ]


def _group(module: str) -> str:
    """Like blocks share a row."""
    return re.sub(r"\b\d+\b", "*", module)


def table(rows: list[tuple[str, ...]], alignment: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True)
        ).rstrip()
        for row in rows
    ]


def labelled(label: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if index else label:13}{line}" for index, line in enumerate(lines)]
