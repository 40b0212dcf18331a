"""The planner, free of torch. `planner.plan` takes a `StepGraph` and a budget, and gives a `MemoryPlan`."""
