"""Applies a plan to a model's modules by wrapping their `forward` methods."""
