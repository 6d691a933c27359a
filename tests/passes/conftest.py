import functools

import pytest

from tests.passes.support import record_graphs, record_training_step


@pytest.fixture
def graphs():
    """The forward and backward graphs with a cast that the test compiles, in order, after the passes."""
    with record_graphs() as recorded_graphs:
        yield recorded_graphs


@pytest.fixture(scope="session")
def get_training_step():
    """`record_training_step` with a cache, so that each model is compiled once for each preset and device.

    Tests must not modify the result. Mark them with `shares_training_steps`.
    """
    return functools.cache(record_training_step)
