"""Tells whether a module has a given hook, which torch records only in private tables.

A flag of fp8plan's could not replace these checks: hooks are copied and pickled with their module, and the pickles of
earlier releases hold the hooks without any flag.
"""

from collections.abc import Callable
from typing import Any

from torch import nn


def has_forward_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Return whether `hook` was passed to `module.register_forward_pre_hook`."""
    return hook in module._forward_pre_hooks.values()


def has_state_dict_post_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Return whether `hook` was passed to `module.register_state_dict_post_hook`."""
    return hook in module._state_dict_hooks.values()


def has_load_state_dict_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """Return whether `hook` was passed to `module.register_load_state_dict_pre_hook`, which wraps it."""
    return any(getattr(wrapper, "hook", None) is hook for wrapper in module._load_state_dict_pre_hooks.values())
