"""Compiling planned graphs with Inductor, and reading back what it allocates."""
