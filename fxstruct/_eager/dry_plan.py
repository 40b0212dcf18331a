"""What `limit` would plan, and the largest size that it would run, from steps on fake tensors."""

import dataclasses
from collections.abc import Callable, Mapping

import torch

from fxstruct._budget import Parsed
from fxstruct._config import DRY_MARGIN, DRY_STEPS, GUESSED_BUDGET, SIZE_HEADROOM
from fxstruct._eager.operator_trace import OperatorTrace
from fxstruct._eager.profile import EagerProfile
from fxstruct._eager.thresholds import Thresholds
from fxstruct._ir.cost import machine_of
from fxstruct._planner import tape_search
from fxstruct._report.formula import largest_size
from fxstruct._report.plan import Plan, infeasible
from fxstruct._runtime.monitor import Measurement


@dataclasses.dataclass(frozen=True)
class DryLimit:
    """`step` runs one on fakes, with some named sizes other than the example's."""

    step: Callable[[Mapping[str, int], Thresholds], tuple[OperatorTrace, Measurement]]
    sizes: Mapping[str, int]  # the example's
    device: torch.device
    host_bytes: int

    def _profile(self, sizes: Mapping[str, int], thresholds: Thresholds) -> EagerProfile:
        return EagerProfile(
            *self.step(sizes, thresholds), [()], self.device, thresholds, self.host_bytes, False
        )

    def plan(self, budget: Parsed) -> Plan:
        profile = self._profile({}, Thresholds.first(budget if isinstance(budget, int) else GUESSED_BUDGET))
        aim = (
            None
            if budget == "min"
            else int(budget * (profile.baseline_peak if isinstance(budget, float) else 1))
        )
        while (plan := profile.plan(1, aim)) is None:
            profile = self._profile({}, profile.thresholds_for((), aim))
        if aim is not None and plan.needs > aim:
            raise infeasible(plan.report, aim, plan.peak, self.device)
        return dataclasses.replace(plan.report, budget_bytes=aim)

    def largest(self, name: str, budget: Callable[[int], int]) -> int:
        """The largest size at which even the first step fits. `budget` is in bytes, for a size.

        A profile only scales in proportion, so each answer is checked by a step at that size. The search
        tiles every block, as a small example would not, and its last step is as `limit` would run it.
        """
        size = self.sizes[name]
        for _ in range(DRY_STEPS):
            thresholds, last = Thresholds.first(budget(size)), size
            # Scratch is not scaled down, so a size that is far too large leaves room for none.
            size = self._scaled(name, size, thresholds._replace(hidden=0), budget) or size // 4
            if not size or max(size, last) <= SIZE_HEADROOM * min(size, last):
                break
        return size and min(size, self._scaled(name, size, Thresholds.first(budget(size)), budget))

    def _scaled(self, name: str, size: int, thresholds: Thresholds, budget: Callable[[int], int]) -> int:
        """The largest size that fits by a profile at `size`, if blocks store only their results."""
        traced = self._profile({name: size}, thresholds).traced
        tape, trace = traced.tape, traced.trace
        in_blocks = (entry for entry in trace.entries if trace.sections[entry.section] and entry.repeatable)
        dropped = frozenset(b for e in in_blocks for b in e.writes).difference(
            tape.fixed, *tape.block_boundaries
        )
        machine = machine_of(self.device)._replace(host_bytes=self.host_bytes)

        def fits(other: int) -> bool:
            if (limit := machine.limit_of(int((1 - DRY_MARGIN) * budget(other)))) <= 0:
                return False
            return (
                tape_search.evaluate(traced.model(other / size).graph({}), dropped, limit, machine).peak
                <= limit
            )

        return largest_size(fits)
