import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.collector import Collector  # noqa: E402
from support.models import write_checkpoint  # noqa: E402
from support.stack import Stack  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# With `-n 2`, the unit tests run while five vLLMs load, and the rehearsal waits for that to end. The longest follow.
ORDER = ("test_real_engines", "unit", "test_rehearsal", "test_fleet", "test_mixed_host", "cluster")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: ORDER.index(item.path.stem if item.path.stem in ORDER else item.path.parent.name))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a folder with the metadata of a model in some format."""
    return lambda *args, **changes: write_checkpoint(tmp_path_factory.mktemp("checkpoint"), *args, **changes)


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.close()


@pytest.fixture
def stack():
    """Starts a gateway with replicas, and without Ray."""
    started = []
    yield lambda **options: started.append(Stack(**options)) or started[-1]
    for each in started:
        each.close()
