"""Forecasts of the memory, time and communication of a training step under a plan."""
