"""Released pickles name the class of a keep policy here."""

from fxstruct._regions.policy import KeptOps

__all__ = ["KeptOps"]
