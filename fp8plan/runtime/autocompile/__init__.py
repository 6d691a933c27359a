"""Compiles the model that an unmodified script trains, for `fp8plan run`."""
