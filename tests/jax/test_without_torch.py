"""A machine that has JAX and no torch."""

import subprocess
import sys

WITHOUT_TORCH = """
from importlib.machinery import PathFinder
find_spec = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else find_spec(name, *rest)

import jax, jax.numpy as jnp, purepen
from purepen._cli import main

critic, w, x = lambda w, x: jnp.tanh(x @ w), jnp.ones(2), jnp.ones((4, 2))
purepen.value_and_grad(critic, w, x, -x, compile=True)
purepen.per_sample_grads(critic, w, x, -x, chunk_size=2)
purepen.path_length(critic, w, x, 0.0)
jax.jit(jax.grad(lambda w: purepen.critic_loss(critic, w, x, -x, key=0)[0]))(w)
commands = ["demo --backend jax --steps 1", "demo", "check model.py:critic --shape 2,2"]
print([main(command.split()) for command in commands])
"""


def test_jax_users_need_no_torch(tmp_path):
    (tmp_path / "model.py").write_text(
        "import jax.numpy as jnp\ncritic = lambda w, x: jnp.tanh(x @ w), jnp.ones(2)\n"
    )
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[0, 2, 0]\n"), done.stderr
    assert done.stderr.count("needs torch, which is not installed") == 1
