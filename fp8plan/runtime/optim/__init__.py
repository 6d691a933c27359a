"""Intercepts torch's optimizers, and steps, saves and loads their state in the planned formats."""
