"""Temporary changes to process-wide settings that stay correct when calls overlap in several threads.

Saving and restoring a setting around each call does not: the call that ends last restores the value that another set.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any


class SharedContext:
    """Enters `create_context()` for the first of all overlapping users, and exits it after the last one."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._user_count = 0
        self._context: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._user_count == 0:
                self._context = self._create_context()
                self._context.__enter__()
            self._user_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._context.__exit__(None, None, None)


class _ThreadPattern:
    """Replaces the message pattern of a warning filter, and matches every message of the thread that created it."""

    def __init__(self) -> None:
        self.thread_id: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread_id


@contextmanager
def ignore_thread_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore the warnings of `category` in the current thread. `warnings.catch_warnings` would affect all threads."""
    pattern = _ThreadPattern()
    entry = ("ignore", pattern, category, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        pattern.thread_id = None  # `catch_warnings` in another thread may have copied the entry
        with suppress(ValueError):  # `resetwarnings` has removed it
            filters.remove(entry)
