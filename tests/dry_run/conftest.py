from tests.planning.conftest import device  # noqa: F401
