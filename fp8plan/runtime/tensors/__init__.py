"""Tensor subclasses: FP8 gradients, sparse embedding gradients and lazy logits."""
