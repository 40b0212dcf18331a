"""A GPU's rates, timed with events on a step's own kernels and copies.

The latest measurement is kept on disk. A new one that is close to it takes its figures, so that a restart
finds its plans in the cache.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fxstruct._errors import OptionError
from fxstruct._planner.model.cost import Rates, assumed_rates, uses_tf32
from fxstruct._planner.model.operator_trace import OperatorTrace
from fxstruct._runtime import cache
from fxstruct._runtime.controller import CachedPlan
from fxstruct._tape.offload import Link, is_capturing

_MEASURED = "flops", "half_flops", "attention_flops", "bandwidth", "link"
_CLOSE = 1.1  # the ratio within which two rates count as one
_LONGEST_NOTHING = 1e-3  # seconds. A clock that takes more for no work is not trusted
_MOST_DOUBTS = 4  # such readings in a row, after which the link is taken to be slow again
_SHORTEST_KERNEL = 1e-5  # seconds, as assumed. Any less is mostly its launch
# An interval may also hold a wait for the host or a copy, or a kernel's loading, so the faster ones count.
_QUANTILE = 0.75
_BOUND_SHARE = 0.7  # of a kernel's time that one rate must explain, for the kernel to show that rate
_PROBE_BYTES = 16 * 2**20  # a copy that far outlasts its launch
_PINNED_PER_LOST_SECOND = 1e9  # bytes. Half of what a host pins in that time, since a run may soon end


def can_be_timed(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") and not is_capturing(device)


def measured_rates(trace: OperatorTrace, device: torch.device) -> Rates | None:
    """The rates of a profiling step's forward, which this waits for. None if they cannot be trusted."""
    if not trace.stamps or not can_be_timed(device):
        return None
    for event in trace.stamps:
        event.synchronize()
    seconds = list(map(_seconds, trace.stamps, trace.stamps[1:]))
    if not seconds or max(seconds) <= _CLOSE * min(seconds):  # a clock that tells no kernel from another
        return None
    assumed, samples = assumed_rates(device), defaultdict(list)
    for entry, taken in zip(trace.entries[1:], seconds, strict=False):
        effort = entry.effort
        name, amount = (effort.rate, effort.flops) if effort.flops else ("bandwidth", effort.moved)
        least = amount / getattr(assumed, name)
        is_known = entry.op is not None or effort.flops  # a Function need not move all that it is given
        is_bound = least > _BOUND_SHARE * effort.seconds(assumed) or (entry.loop and effort.flops)
        if is_known and is_bound and taken > 0 and least > _SHORTEST_KERNEL:
            samples[name].append(amount / taken)
    found = {name: float(np.quantile(rates, _QUANTILE)) for name, rates in samples.items()}
    return assumed._replace(**_remember(device, found)) if found else None


class LinkWatch:
    """One limit's link to the host, and its rate in the slower direction. Other GPUs may share it."""

    def __init__(self, device: torch.device, cap: int) -> None:
        self.link = Link(device, cap)
        self.rate: float | None = None
        self._streak, self._patience = 0, 2  # readings in a row that were faster, or if negative slower
        self._doubts = 0
        self._lost_seconds = 0.0  # by plans that did without more pinned memory
        self._kept: int | None = None  # the host bytes that plans needed when the rest was last unpinned

    def read(self) -> None:
        """Take in the copies that have ended. A slower link counts soon, and a faster one ever later."""
        if (rate := self._reading()) is None:
            return
        ratio = rate / self.rate if self.rate else 0
        if ratio > _CLOSE:
            self._streak = max(self._streak, 0) + 1
        else:
            self._streak = min(self._streak, 0) - 1 if ratio < 1 / _CLOSE else 0
        if ratio < 1 / 2 or not -2 < self._streak < self._patience:
            self._patience *= 2 if ratio > 1 else 1
            self.rate, self._streak = _remember(self.link.device, {"link": rate})["link"], 0

    def _reading(self) -> float | None:
        timings, ended = self.link.timings, []
        while timings and can_be_timed(self.link.device) and timings[0].end.query():
            ended.append(timings.popleft())
        if not ended:
            return None
        ways = filter(None, ([t for t in ended if t.is_outward is outward] for outward in (False, True)))
        paces = [sum(_seconds(t.start, t.end) for t in way) / sum(t.nbytes for t in way) for way in ways]
        is_trusted = min(paces) > 0 and min(_seconds(t.before, t.start) for t in ended) < _LONGEST_NOTHING
        self._doubts = 0 if is_trusted else self._doubts + 1
        if self._doubts >= _MOST_DOUBTS:
            self.rate = None
        return 1 / max(paces) if is_trusted else None

    def is_worth_pinning(self, nbytes: int) -> bool:
        """For a size that may not come again: whether doing without has by now cost more than pinning."""
        return nbytes <= max(self.link.pool.size, _PINNED_PER_LOST_SECOND * self._lost_seconds)

    def prepare(self, plan: CachedPlan | None, plans: Sequence[CachedPlan], budget: int | None) -> None:
        """Before a step: unpin what no plan needs, and time a copy unless the step will make its own."""
        if not can_be_timed(self.link.device):
            return
        self._lost_seconds += plan.lost_seconds if plan else 0
        needed = max((each.host_bytes or _PROBE_BYTES for each in plans), default=0) if plan else None
        if needed is not None and needed != self._kept:
            self.link.unpin_beyond(needed)
        self._kept = needed
        if plan is None or (plan in plans and not plan.host_bytes):
            self._probe(min(_PROBE_BYTES, (budget or 4 * _PROBE_BYTES) // 4 + 1))

    def _probe(self, nbytes: int) -> None:
        """The computation does not wait for it."""
        if self.link.make_room(nbytes):
            host = self.link.host_pieces(nbytes)
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.link.device)
            pieces = buffer.split_with_sizes([len(piece) for piece in host])
            self.link.copy(host, pieces)
            self.link.copy(pieces, host)
            buffer.record_stream(self.link.side)


def _seconds(start: torch.Event, end: torch.Event) -> float:
    return start.elapsed_time(end) / 1000


def _key(device: torch.device) -> object:
    card = torch.get_device_module(device).get_device_properties(device)
    return card.name, str(card.uuid), uses_tf32()


def _remember(device: torch.device, found: dict[str, float]) -> dict[str, float]:
    """Return the figures to plan by: those on disk if all are close, or else `found`, which replace them."""
    known = cache.load(_key(device)) or {}
    if not all(1 / _CLOSE < known.get(name, 0) / rate < _CLOSE for name, rate in found.items()):
        cache.store(_key(device), known := known | {name: float(f"{r:.3g}") for name, r in found.items()})
    return {name: known[name] for name in found}


def rates_to_explain(device: torch.device, given: Mapping[str, float]) -> tuple[Rates, str]:
    """The rates for a step that does not run, and where they came from."""
    if not isinstance(given, Mapping) or not all(
        name in _MEASURED and isinstance(rate, int | float) and rate > 0 for name, rate in given.items()
    ):
        raise OptionError(f"rates= maps any of {', '.join(_MEASURED)} to a number above 0, not {given!r}.")
    has_gpu = device.type in ("cuda", "xpu") and torch.get_device_module(device).is_available()
    known = (has_gpu and cache.load(_key(device))) or {}
    source = (
        "as last measured on this GPU" if known else "as assumed, since no limit has measured this device"
    )
    if given:
        source = f"{', '.join(given)} as given, and the rest {source}"
    return assumed_rates(device)._replace(**{**known, **given}), source


def describe(rates: Rates, offloads: bool, source: str) -> str:
    link = f", link {rates.link / 1e9:.1f} GB/s" if offloads else ""
    products = f"{rates.half_flops / 1e12:.3g} TFLOP/s in 16 bits, {rates.flops / 1e12:.3g} in 32"
    return f"{products}, memory {rates.bandwidth / 1e9:.0f} GB/s{link}: {source}"
