"""A peak as a formula in the dynamic dimensions."""

import bisect
import itertools
from collections.abc import Callable

import sympy

from fxstruct._config import FORMULA_ACCURACY
from fxstruct._ir.timeline import Timeline
from fxstruct._sizes import Dims, Size, evaluator


def formula_of(timeline: Timeline, example: Dims) -> sympy.Expr:
    """Return the peak in terms of the dynamic sizes: the maximum of its formulas at several scales."""
    # The step at which memory peaks moves as sizes change, so several sizes each offer one.
    scales = itertools.product((0, 1, 4, 32, 4096), repeat=min(len(example), 3))
    probes = [
        {symbol: max(1, size * scale[min(i, 2)]) for i, (symbol, size) in enumerate(example.items())}
        for scale in scales
    ]
    peaks = [(dims, timeline.footprint(dims).peak) for dims in (example, *probes)]
    terms: list[sympy.Expr] = []
    for dims, peak in peaks:
        if all(evaluator(dims)(term) < FORMULA_ACCURACY * peak for term in terms):
            terms.append(timeline.formula_at_peak(dims))
    named = [sympy.expand(_in_plain_sympy(term)) for term in terms]
    return sympy.Max(*named, evaluate=False) if len(named) > 1 else named[0]


def largest_size(fits: Callable[[int], bool]) -> int:
    """The largest size that `fits`, or 0."""
    return bisect.bisect(range(1, 2**31 + 1), False, key=lambda size: not fits(size))


def _in_plain_sympy(expression: Size) -> Size:
    """Replace torch's own sympy functions, so that the formula can be solved and lambdified."""
    if not expression.args:
        return expression
    args = [_in_plain_sympy(arg) for arg in expression.args]
    name = type(expression).__name__
    if name in ("FloorDiv", "CleanDiv"):
        return sympy.floor(args[0] / args[1])
    known = {"Max": sympy.Max, "Min": sympy.Min, "Mod": sympy.Mod, "PythonMod": sympy.Mod}
    return known.get(name, expression.func)(*args)
