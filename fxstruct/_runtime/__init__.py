"""Running steps under a budget: the controller, the monitor and the executor."""
