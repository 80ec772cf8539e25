import pytest

from tests.feed import stores


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """2,003 rows of 4 KiB in 21 shards: a block is 16 rows."""
    return stores.write(tmp_path_factory.mktemp("feed") / "store", 2003, width=1024)


@pytest.fixture(params=["exact", "blocked", "sequential"])
def order(request):
    """Options for each order. The blocked one takes several windows over `store`."""
    return {
        "exact": {"order": "exact"},
        "blocked": {"order": "blocked", "memory_budget": 5_000_000},
        "sequential": {"shuffle": False},
    }[request.param]
