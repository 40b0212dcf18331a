"""Budgets as people write them."""

import math
import numbers
import re
from fractions import Fraction
from typing import Literal

from fxstruct._errors import OptionError

Budget = int | float | str  # bytes, a share of the peak without checkpointing, a size, or "min"
Parsed = int | float | Literal["min"]

_UNITS = {"b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}
_SIZE = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]+)\s*", re.ASCII)
_FORMS = 'bytes as an int, a size such as "6GiB" or "500 MB", a share in (0, 1] as a float, or "min"'


def parse_budget(budget: object) -> Parsed:
    if isinstance(budget, str):
        text = " ".join(budget.split()).lower()
        if text == "min":
            return "min"
        match = _SIZE.fullmatch(text)
        if match and match[2] in _UNITS and (size := int(Fraction(match[1]) * _UNITS[match[2]])):
            return size
    elif isinstance(budget, numbers.Integral):
        if not isinstance(budget, bool) and int(budget) > 0:
            return int(budget)
    elif isinstance(budget, numbers.Real) and 0 < float(budget) <= 1:
        return float(budget)
    raise OptionError(f"{budget!r} is not a budget. Give {_FORMS}.")


def parse_bytes(size: object) -> int:
    parsed = parse_budget(size)
    if not isinstance(parsed, int):
        raise OptionError(f'{size!r} is not a number of bytes. Give an int, or a size such as "24GiB".')
    return parsed


def format_bytes(size: float) -> str:
    power = min(4, int(math.log(max(abs(size), 1), 1024)))
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{int(size)} B"


def parse_offload(offload: object) -> bool | int:
    try:
        return offload if isinstance(offload, bool) else parse_bytes(offload)
    except OptionError:
        raise OptionError(
            f'offload= is True or False, or the most host memory to pin, such as "48GiB", not {offload!r}.'
        ) from None
