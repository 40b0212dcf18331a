"""The explicit transform: one run of a model, written down as an FX graph of its torch calls."""
