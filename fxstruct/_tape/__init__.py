"""The tape: run the Python once, record its operators, and replay them in backward."""
