"""The planner. `search.plan` takes a `StepGraph` and a budget, and gives a `MemoryPlan`, with no torch."""
