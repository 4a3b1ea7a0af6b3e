import gc
import warnings
from unittest import mock

import jax
import pytest
from jax._src import compiler

from tests import compiling


@pytest.fixture(autouse=True)
def _expected_warnings(explicit_devices):
    """Generated critics earn the first two, and Inductor the third. Any other is still an error."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The critic uses batch norm in training mode")
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel lengths")
        warnings.filterwarnings("ignore", "The recursion limit will not be reset")
        yield


@pytest.fixture(autouse=True, scope="module")
def _disposable_programs():
    """Compile with little effort, and drop the programs afterwards: no other example will use them.

    JAX's public switch, XLA_FLAGS, would apply to every other test as well.
    """
    options_for, quick = compiler.get_compile_options, compiling.quick_options()

    def quick_options(*args, env_options_overrides=None, **kwargs):
        overrides = {**(env_options_overrides or {}), **quick}
        return options_for(*args, env_options_overrides=overrides, **kwargs)

    with mock.patch.object(compiler, "get_compile_options", quick_options):
        yield
    jax.clear_caches()
    gc.collect()
