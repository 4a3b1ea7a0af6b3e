import pytest


@pytest.fixture(autouse=True)
def _dispose(disposable_programs):
    """Each test compiles programs of its own."""
