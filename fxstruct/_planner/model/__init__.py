"""The model of a step: its operators, their bytes and their costs, from a profile."""
