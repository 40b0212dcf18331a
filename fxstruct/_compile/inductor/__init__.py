"""Compiling planned graphs with Inductor, so that the plan survives it."""
