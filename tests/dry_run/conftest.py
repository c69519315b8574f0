import pytest

from tests.planning.conftest import device  # noqa: F401


@pytest.fixture(autouse=True)
def _quick(frozen_heap):
    pass
