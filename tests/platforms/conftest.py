import pytest


@pytest.fixture(autouse=True)
def _as_users_place_tensors(explicit_devices):
    pass
