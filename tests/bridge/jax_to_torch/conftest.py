import pytest


@pytest.fixture(autouse=True)
def _quickly(disposable_programs):
    """Compiling is nearly all that these tests do."""
