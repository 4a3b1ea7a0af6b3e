"""What can be checked of the GPU path without a GPU.

A `meta` tensor has no numbers, so reading one on the host raises, where on a GPU it would only be slow.
"""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import purepen
from purepen._bridge.dlpack import to_jax
from purepen._core.kinds import KINDS
from tests.properties.modules import Attention

pytestmark = pytest.mark.usefixtures("explicit_devices")
META = torch.device("meta")


class StaysOnMeta(TorchDispatchMode):
    """Notes each op that reads or makes a tensor elsewhere. Meta kernels let some of those pass."""

    def __init__(self):
        super().__init__()
        self.strays = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in jax.tree.leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.is_meta for tensor in tensors):
            self.strays.append(op)
        return result


@pytest.fixture
def critic():
    """One layer for each family of derivative rules."""
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"), nn.LeakyReLU(0.2, inplace=True), nn.Dropout()),
        *(nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2), Attention(4, "mask", None), nn.GELU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 1)),
    ).to(META)


@pytest.fixture
def x():
    return torch.empty(4, 3, 16, 16, device=META)


def assert_stays_on_meta(call):
    with StaysOnMeta() as mode:
        results = [leaf for leaf in jax.tree.leaves(call()) if isinstance(leaf, torch.Tensor)]
        if results[0].requires_grad:
            results[0].sum().backward()
    assert not mode.strays
    assert all(result.is_meta for result in results)


FUNCTIONS = (purepen.penalty, purepen.value_and_grad, purepen.critic_loss, purepen.per_sample_grads)
REFUSED = {(purepen.per_sample_grads, "max-gp"), (purepen.per_sample_grads, "dragan")}
CALLS = [(f, kind) for f in FUNCTIONS for kind in KINDS if (f, kind) not in REFUSED]


@pytest.mark.parametrize(("function", "kind"), CALLS)
def test_every_kind_stays_on_the_device(critic, x, function, kind):
    assert_stays_on_meta(lambda: function(critic, None, x, x, kind=kind))


OPTIONS = {
    "key": {"key": 7},
    "key on the device": {"key": torch.empty((), dtype=torch.int64, device=META)},
    "key for noise": {"key": 7, "kind": "dragan"},
    "vmap": {"method": "vmap"},
    "chunks": {"chunk_size": 3},
    "coupled chunks": {"chunk_size": 3, "kind": "max-gp"},
    "none": {"reduction": "none"},
    "alpha": {"alpha": torch.empty(4, device=META)},
    "mask": {"mask": torch.empty(16, 16, device=META)},
    "weight": {"weight": torch.empty((), device=META)},
    "attached": {"detach": False},
    "pack": {"kind": purepen.Kind(pack=2, axes=1, eps=1e-12, power=1.5)},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("function", [purepen.penalty, purepen.critic_loss])
def test_every_option_stays_on_the_device(critic, x, function, option):
    assert_stays_on_meta(lambda: function(critic, None, x, x, **OPTIONS[option]))


@pytest.mark.parametrize("loss", ["wasserstein", "logistic", "hinge", "least-squares", "relativistic"])
def test_the_merged_pass_stays_on_the_device(x, loss):
    critic = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 1)).to(META)
    assert_stays_on_meta(lambda: purepen.critic_loss(critic, None, x, x, kind="r1+r2", loss=loss))


def test_float16_is_scaled_on_the_device(critic, x):
    critic, x = critic.half(), x.half()
    assert_stays_on_meta(lambda: purepen.critic_loss(critic, None, x, x, kind="r1"))


def test_input_gradients_stay_on_the_device(critic, x):
    assert_stays_on_meta(lambda: purepen.input_gradients(critic, None, x))


@pytest.mark.parametrize("running_mean", [0.0, torch.empty((), device=META)])
def test_path_length_stays_on_the_device(critic, x, running_mean):
    assert_stays_on_meta(lambda: purepen.path_length(critic[:5], None, x, running_mean))


LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "sliced": lambda t: t[::2, 1:, ::2],
    "size-1 axis": lambda t: t[:, 1:2].transpose(0, 1),
    "one element": lambda t: t[1:2, 1:2, 1:2],
    "expanded": lambda t: t[:, :1].expand(4, 5, 6),
    "unaligned": lambda t: t.flatten()[1:61].view(4, 3, 5),
}


def cubic(scale, x):
    return scale * (x**3).reshape(len(x), -1).sum(1)


@pytest.fixture(params=LAYOUTS)
def laid_out(request, device):
    return LAYOUTS[request.param](torch.randn(4, 3, 6, dtype=torch.float64, device=device))


def assert_is_the_cubics_gradient(gradient, x):
    np.testing.assert_allclose(gradient, 6 * x.cpu().numpy() ** 2, rtol=1e-14, strict=True)


def test_the_oracle_takes_any_layout(laid_out):
    gradient = purepen.input_gradients(cubic, laid_out.new_tensor(2), laid_out, backend="jax")
    assert gradient.device == laid_out.device
    assert_is_the_cubics_gradient(gradient.cpu(), laid_out)


def test_the_oracle_gives_jax_aligned_memory(laid_out, monkeypatch):
    """JAX copies an unaligned buffer on a CPU, but on a GPU it takes it, and XLA then refuses to run."""
    offered, from_dlpack = [], jax.dlpack.from_dlpack
    monkeypatch.setattr(jax.dlpack, "from_dlpack", lambda t: offered.append(t.data_ptr()) or from_dlpack(t))
    to_jax(laid_out)
    assert [address % 16 for address in offered] == [0]


@pytest.mark.usefixtures("x64")
def test_a_jax_critic_takes_torch_data_of_any_layout(laid_out):
    gradient = purepen.input_gradients(cubic, jnp.asarray(2.0), laid_out)
    assert isinstance(gradient, jax.Array)
    assert_is_the_cubics_gradient(gradient, laid_out)


@pytest.mark.usefixtures("x64")
def test_a_torch_critic_takes_jax_data_of_any_layout(laid_out):
    data = jnp.asarray(laid_out.cpu().numpy().T).T
    gradient = purepen.input_gradients(cubic, laid_out.new_tensor(2), data)
    assert gradient.device == laid_out.device
    assert_is_the_cubics_gradient(gradient.cpu(), laid_out)


def test_both_frameworks_use_the_suites_device(device):
    assert jnp.zeros(()).device.platform == {"cpu": "cpu", "cuda": "gpu"}[device.type]


def test_the_cuda_flag_fails_without_a_gpu():
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "--device", "cuda", "--collect-only", __file__],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "--device cuda needs a GPU in both frameworks" in run.stderr
