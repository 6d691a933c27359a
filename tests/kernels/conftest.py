"""Speeds up Triton's interpreter, whose own overhead would take most of the time of the kernel tests."""

import pytest


@pytest.fixture(autouse=True)
def _fast_interpreter(request, monkeypatch):
    if "kernel_device" in request.fixturenames and request.getfixturevalue("kernel_device") == "cpu":
        interpreter = pytest.importorskip("triton.runtime.interpreter")
        _patch_generic_reduce(interpreter, monkeypatch)
        _skip_repeated_language_patches(interpreter, monkeypatch)


def _patch_generic_reduce(interpreter, monkeypatch):
    """Call the combine function of `tl.reduce` on halves of a tile, not once for each element."""
    original_reduce = interpreter.ReduceOps.generic_reduce

    def reduce_by_halves(self, inputs):
        if len(inputs) > 1 or self.axis is not None or self.keep_dims:
            return original_reduce(self, inputs)
        (tile,) = inputs
        values = tile.handle.data.flatten()
        while len(values) > 1:  # the size of a tile is a power of two
            halves = [self.to_tensor(half, tile.dtype) for half in values.reshape(2, -1)]
            values = self.combine_fn.fn(*halves).handle.data
        return [self.to_tensor(values[0], tile.dtype)]

    monkeypatch.setattr(interpreter.ReduceOps, "generic_reduce", reduce_by_halves)


def _skip_repeated_language_patches(interpreter, monkeypatch):
    """Patch `triton.language` on the first call of a device function from each module, not on every call."""
    original_call = interpreter.InterpretedFunction.__call__
    patched_modules = set()

    def call_device_function(self, *args, **kwargs):
        if self.fn.__module__ in patched_modules:
            return self.rewrite()(*args, **kwargs)
        patched_modules.add(self.fn.__module__)
        return original_call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)
