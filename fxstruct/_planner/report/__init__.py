"""A plan as data, as text and as a plot."""
