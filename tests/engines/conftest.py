import pytest

from tests.engines.ranks import RankPool


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """Send all quick tests that need ranks to one xdist worker, so that each pool of ranks is started only once."""
    for item in items:
        is_quick = not item.get_closest_marker("full") and not item.get_closest_marker("gpu")
        if is_quick and "run_on_ranks" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(scope="session")
def run_on_ranks():
    """`run_on_ranks(world_size, function, **arguments)` calls `function` on every rank, and returns their results.

    `function` must be defined at the top level of a module. The argument `device`, if any, also selects the backend.
    A tuple as `world_size` gives the ranks of each node.
    """
    pools = {}

    def run_function(world_size, function, **arguments):
        key = (world_size, arguments.get("device", "cpu"))
        if key not in pools or not pools[key].is_running():
            pools[key] = RankPool(*key)
        return pools[key].run_function(function, **arguments)

    yield run_function
    for pool in pools.values():
        if pool.is_running():
            pool.close()
