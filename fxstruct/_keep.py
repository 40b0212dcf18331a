"""`keep`: storing one value of a region."""

from typing import TypeVar

from fxstruct._call import calling
from fxstruct._regions.policy import KeptOps

__all__ = ["KeptOps", "keep"]  # released pickles name KeptOps here

T = TypeVar("T")


def keep(tensor: T) -> T:
    """Inside a region, store `tensor` for backward instead of recomputing it. Returns `tensor`.

        hidden = fxstruct.keep(self.expensive(x))

    It accepts any structure of tensors. Outside a region it does nothing.
    """
    return calling.keep(tensor)
