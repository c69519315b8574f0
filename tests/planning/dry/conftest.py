import pytest


@pytest.fixture(autouse=True)
def _quick(frozen_heap):
    pass
