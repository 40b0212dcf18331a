"""`keep`: storing one value of a region."""

from typing import TypeVar

from fxstruct._call import calling
from fxstruct._regions.policy import KeptOps

__all__ = ["KeptOps", "keep"]  # released pickles name KeptOps here

T = TypeVar("T")


def keep(tensor: T) -> T:
    """Inside a region, store `tensor` for backward instead of recomputing it.

        hidden = fxstruct.keep(self.expensive(x))

    Args:
        tensor: A tensor, or any structure of tensors.

    Returns:
        `tensor`. Outside a region nothing else happens.
    """
    return calling.keep(tensor)
