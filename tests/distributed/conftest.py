import pytest

from tests.distributed.harness import Pair


@pytest.fixture(scope="session")
def pair():
    ranks = Pair()
    yield ranks
    ranks.close()
