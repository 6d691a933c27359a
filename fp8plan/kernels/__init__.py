"""Triton kernels, each with a PyTorch reference that serves as its CPU implementation and as its test oracle.

Only the modules named `*_triton` and `*_launch`, and `launching`, import Triton. `dispatch` loads them on first use.
"""
