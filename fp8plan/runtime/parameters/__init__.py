"""The storage of weights and optimizer state, and the metadata attached to parameters and modules."""
