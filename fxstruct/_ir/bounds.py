"""Arithmetic on sizes that may be symbolic, for rules about scratch memory. None of it adds a guard."""

import sympy

from fxstruct._sizes import Size


def larger(*sizes: Size) -> Size:
    return max(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Max(*sizes)


def smaller(*sizes: Size) -> Size:
    return min(sizes) if all(isinstance(size, int) for size in sizes) else sympy.Min(*sizes)


def at_least(size: Size, threshold: int) -> bool:
    """A symbolic size may always be."""
    return not isinstance(size, int) or size >= threshold


def rounded_up(size: Size, multiple: int) -> Size:
    """A symbolic size is left exact, to stay readable."""
    return size + -size % multiple if isinstance(size, int) else size
