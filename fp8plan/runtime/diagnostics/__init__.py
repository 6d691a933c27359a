"""Measurements of a model: `verify`, `check`, `monitor`, the benchmark and the graph dump."""
