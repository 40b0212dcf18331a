"""Measurements of fxstruct beside its peers. Nothing here is installed."""
