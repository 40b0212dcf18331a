"""Steps on fake tensors, which size a first step and give `explain` its plan."""
