"""Whether training under a plan ends where fp32-state training does."""
