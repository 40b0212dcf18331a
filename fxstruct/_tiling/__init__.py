"""Running a chain of operators on slices of one dimension, so that its wide values are never whole."""
