"""The solver, free of torch: a graph in, a schedule out."""
