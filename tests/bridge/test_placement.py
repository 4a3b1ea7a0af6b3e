"""Which device the work lands on when data crosses between the frameworks."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from purepen._bridge import dlpack
from purepen._bridge.jax_to_torch import interpreter
from purepen._jax import arrays

pytestmark = pytest.mark.usefixtures("explicit_devices")

TWO_HOSTS = """
import jax, jax.numpy as jnp, torch, purepen

jax.config.update("jax_num_cpu_devices", 2)
default = jax.devices()[1]
jax.config.update("jax_default_device", default)
for w in (jnp.ones(3), jax.device_put(jnp.ones(3), default)):
    print(purepen.penalty(lambda w, x: jnp.tanh(x @ w), w, torch.randn(4, 3), kind="r1").device == default)
"""


def test_a_cpu_batch_goes_to_the_jax_critic():
    """A second host device stands for the GPU."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    assert (
        subprocess.check_output([sys.executable, "-c", TWO_HOSTS], env=environment).split() == [b"True"] * 2
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_cpu_batch_arrives_as_a_copy_in_its_own_dtype(dtype):
    x = torch.arange(6.0, dtype=getattr(torch, dtype)).view(3, 2).T
    array = arrays.convert("real", x, None)
    x.zero_()
    np.testing.assert_array_equal(array, jnp.arange(6.0, dtype=dtype).reshape(3, 2).T, strict=True)
    assert array.device == jnp.zeros(()).device


def test_the_oracle_takes_the_cpu_tensors_that_torch_does(device):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    x, gain, weight = torch.randn(4, 3, device=device), *(torch.tensor(2.0, requires_grad=True) for _ in "gw")

    def gradients(backend):
        def critic(net, x):
            return net(x[:, torch.tensor([2, 0, 1])] * gain)

        value = purepen.penalty(critic, net, x, kind="r1", weight=weight, backend=backend)
        return torch.autograd.grad(value, [gain, weight, *net.parameters()], allow_unused=True)

    assert_close(gradients("jax"), gradients("torch"))


def test_a_jax_without_cuda_is_named_with_its_install_command(monkeypatch):
    def no_such_backend(platform):
        raise RuntimeError(f"Unknown backend: {platform}")

    monkeypatch.setattr(jax, "devices", no_such_backend)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(ValueError, match=r'on a GPU.*pip install "purepen\[cuda12\]"'):
        purepen.penalty(nn.Linear(3, 1), None, torch.ones(2, 3), kind="r1", backend="jax")


@pytest.mark.parametrize(("chosen", "seen"), [(None, ["false"]), ("true", [])])
def test_the_oracle_starts_jax_without_preallocation_unless_told(chosen, seen, monkeypatch):
    name, found = "XLA_PYTHON_CLIENT_PREALLOCATE", []
    monkeypatch.setenv(name, chosen) if chosen else monkeypatch.delenv(name)
    monkeypatch.setattr(jax, "devices", lambda: found.append(os.environ[name]))
    dlpack.start_jax.__wrapped__()
    assert (found, os.environ.get(name)) == (seen, chosen)


def test_compiled_code_has_no_float64_unless_the_call_does(device, monkeypatch):
    """MPS has none."""
    dtypes = set()

    def uncompiled(graph, examples, options):
        dtypes.update(example.dtype for example in examples)
        return graph

    monkeypatch.setattr("purepen._torch.compat.dynamo.inductor", uncompiled)
    x = torch.randn(5, 7, device=device)
    purepen.penalty(nn.Linear(7, 1).to(device), None, x, kind="dragan", weight=3.0, key=1, compile=True)
    assert dtypes == {torch.float32, torch.int64}


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_torch_works_on_a_jax_critics_device(wrap, device, monkeypatch):
    used, run = set(), interpreter._Interpreter.run
    monkeypatch.setattr(
        interpreter._Interpreter, "run", lambda self, *args: used.add(self.device) or run(self, *args)
    )

    def r1(w):
        return purepen.penalty(lambda w, x: x @ w, w, jnp.ones((2, 2)), kind="r1", backend="torch")

    assert wrap(jax.grad(r1))(jnp.array([3.0, 4.0])).tolist() == [6, 8]
    assert used == {device}
