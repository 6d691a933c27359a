"""Interceptors that let other libraries train a compiled model as planned. `patches.py` installs them."""
