"""The race outside language models."""
