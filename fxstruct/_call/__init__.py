"""Calling a function as a region, in eager mode or under whichever tracer is active."""
