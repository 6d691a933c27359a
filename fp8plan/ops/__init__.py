"""The custom ops that run a planned matmul, both in eager mode and inside compiled graphs."""
