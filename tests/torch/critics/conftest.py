import jax
import pytest


@pytest.fixture(autouse=True)
def _compile_quickly():
    """These critics are tiny and run once, so optimising them would take longer than all the rest."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
