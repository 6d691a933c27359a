"""Model analysis, the planner and its forecasts, and the plan that they produce."""
