"""Runs a plan under FSDP2. The private names of FSDP2 are used only in this package."""
