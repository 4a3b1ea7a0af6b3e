"""Promise 6: nothing is imported that the call does not use."""

import subprocess
import sys

import pytest

TORCH_CALL = """
import torch
critic = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
purepen.critic_loss(critic, None, torch.ones(4, 2), torch.zeros(4, 2), key=0, chunk_size=2)[0].backward()
"""
JAX_CALL = """
import jax.numpy as jnp
purepen.critic_loss(lambda w, x: x @ w, jnp.ones(2), jnp.ones((4, 2)), jnp.zeros((4, 2)), chunk_size=2)
"""


@pytest.mark.parametrize(
    ("call", "loaded"), [("", ""), (TORCH_CALL, "torch"), (JAX_CALL, "jax")], ids=["import", "torch", "jax"]
)
def test_only_the_framework_in_use_is_loaded(call, loaded):
    script = f"import sys, purepen\n{call}\nprint(*({{'torch', 'jax', 'torch._dynamo'}} & set(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == loaded
