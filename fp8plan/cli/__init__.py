"""The `fp8plan` command."""
