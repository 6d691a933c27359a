"""Applies a plan to a model and runs it. `api.compile` is the entry point."""

from fp8plan.versions import warn_if_untested

warn_if_untested("torch")
warn_if_untested("triton")
