"""Traces a model's forward pass into an FX graph."""

from fp8plan.versions import warn_if_untested

warn_if_untested("torch")
