"""A training step as kernels, buffers, bytes and costs."""
