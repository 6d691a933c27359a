"""Wrappers around the private torch APIs that the runtime uses outside the distributed engines."""
