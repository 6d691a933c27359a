"""Policies: their schema, the loader for policy files, and the presets."""
