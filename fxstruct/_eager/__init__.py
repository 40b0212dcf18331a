"""One model's budget: knowing a step, sharing the bytes out, and the latest plan."""
