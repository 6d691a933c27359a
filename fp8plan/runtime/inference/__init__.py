"""Fast paths for calls that use a key-value cache without gradients."""
