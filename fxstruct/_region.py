"""Released pickles name the class of a region here."""

from fxstruct._regions.label import Region

__all__ = ["Region"]
