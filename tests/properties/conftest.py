import warnings

import pytest


@pytest.fixture(autouse=True)
def _expected_warnings(explicit_devices, disposable_programs):
    """Generated critics earn the first two, and Inductor the third. Any other is still an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The critic uses batch norm in training mode")
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel lengths")
        warnings.filterwarnings("ignore", "The recursion limit will not be reset")
        yield
