"""Redirects a model's autocast regions to the CPU while it is traced.

A model's autocast regions, such as one that keeps a layer in fp32, name the GPU. They would have no effect on the fake
model, which is on the CPU. torch has no hook for this, so three methods of `torch.autocast` are patched while any
thread is tracing. In all other threads, the patched methods only call the originals.
"""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fp8plan.global_settings import SharedContext


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_redirecting = False
        self.open_regions: dict[torch.autocast, list[torch.autocast]] = defaultdict(list)
        """For each region that this thread has entered: the CPU copies that were entered in its place."""


_thread_state = _ThreadState()


def _redirect_init(original_fn: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original_fn)
    def init_region(region: torch.autocast, device_type: str, *args: Any, **kwargs: Any) -> None:
        if not _thread_state.is_redirecting:
            original_fn(region, device_type, *args, **kwargs)
            return
        original_fn(region, "cpu", *args, **kwargs)  # torch disables a CUDA region on a machine without a GPU
        region.device = device_type

    return init_region


def _redirect_enter(original_fn: Callable[..., torch.autocast]) -> Callable[..., torch.autocast]:
    @functools.wraps(original_fn)
    def enter_region(region: torch.autocast) -> torch.autocast:
        if not _thread_state.is_redirecting:
            return original_fn(region)
        # A decorator's region predates the trace and is shared with other threads, so it must not be modified.
        cpu_region = copy.copy(region)
        cpu_region.device = "cpu"
        original_fn(cpu_region)
        _thread_state.open_regions[region].append(cpu_region)
        return region

    return enter_region


def _redirect_exit(original_fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original_fn)
    def exit_region(region: torch.autocast, *exc_info: Any) -> Any:
        cpu_regions = _thread_state.open_regions.get(region)
        return original_fn(cpu_regions.pop() if cpu_regions else region, *exc_info)

    return exit_region


@contextmanager
def _patch_autocast() -> Iterator[None]:
    original_methods = {name: getattr(torch.autocast, name) for name in _METHOD_REDIRECTS}
    for name, redirect_method in _METHOD_REDIRECTS.items():
        setattr(torch.autocast, name, redirect_method(original_methods[name]))
    try:
        yield
    finally:
        for name, original_fn in original_methods.items():
            setattr(torch.autocast, name, original_fn)


_METHOD_REDIRECTS: dict[str, Callable[..., Any]] = {
    "__init__": _redirect_init,
    "__enter__": _redirect_enter,
    "__exit__": _redirect_exit,
}
_autocast_patch = SharedContext(_patch_autocast)


@contextmanager
def redirect_autocast_to_cpu() -> Iterator[None]:
    """Make every `torch.autocast` region that the current thread enters apply to the CPU, whatever device it names."""
    was_redirecting = _thread_state.is_redirecting
    with _autocast_patch:
        _thread_state.is_redirecting = True
        try:
            yield
        finally:
            _thread_state.is_redirecting = was_redirecting
            if not was_redirecting:
                _thread_state.open_regions.clear()
