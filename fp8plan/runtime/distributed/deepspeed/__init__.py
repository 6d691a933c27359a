"""Runs a plan under DeepSpeed ZeRO. The private names of DeepSpeed are used only in this package."""

from fp8plan.versions import warn_if_untested

warn_if_untested("deepspeed")
