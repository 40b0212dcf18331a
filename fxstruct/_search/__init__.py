"""The solver, free of torch: a problem in, a schedule out."""
