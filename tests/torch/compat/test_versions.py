"""A torch that lacks one of the names that purepen looks for, and no torch at all."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import purepen
from purepen._torch.compat import features
from tests.properties.modules import Attention
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result

pytestmark = pytest.mark.usefixtures("explicit_devices")

SOURCE = "".join(path.read_text() for path in Path(features.__file__).parents[1].rglob("*.py"))
NAMES = sorted(
    {*re.findall(r'find\(\s*"([\w.]+)"', SOURCE), *re.findall(r'"(\w+_backward)"', SOURCE)}
    | {"avg_pool2d_backward", "reflection_pad2d_backward", "utils.checkpoint.", "nn.modules.module."}
)


@pytest.fixture
def fresh_modules():
    ours = {name: module for name, module in sys.modules.items() if name.startswith("purepen")}
    for name in ours:
        del sys.modules[name]
    yield
    for name in [name for name in sys.modules if name.startswith("purepen")]:
        del sys.modules[name]
    sys.modules.update(ours)


def outcomes(library, device):
    """Of critics that reach every family of rules, the merged pass and a closed-over tensor."""
    torch.manual_seed(0)
    gain = torch.tensor(0.5, device=device, dtype=torch.float64, requires_grad=True)
    smooth = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2)),
        *(
            Attention(4, "mask", None),
            nn.GELU(),
            nn.Dropout(),
            nn.Flatten(),
            nn.LayerNorm(16),
            nn.Linear(16, 1),
        ),
    )
    linear = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 1))
    real, fake = torch.randn(2, 4, 3, 8, 8, device=device, dtype=torch.float64)
    found = []
    for critic in (Net(lambda net, x: net.body(x * gain), body=smooth), linear):
        critic.to(device, torch.float64)
        for method in ("batch", "vmap"):
            total, _ = library.critic_loss(critic, None, real, fake, kind="r1", method=method, key=0)
            found += [part.clone() for part in result(2 * total, [gain, *critic.parameters()])]
    return found


@pytest.mark.parametrize("missing", [*NAMES, ""])
def test_a_missing_name_changes_no_result(missing, device, request):
    """The empty name takes them all away."""
    expected = outcomes(purepen, device)
    request.getfixturevalue("fresh_modules")
    asking = importlib.import_module("purepen._torch.compat.features")
    asking.find = lambda path, fallback=None: fallback if missing in path else features.find(path, fallback)
    assert_same(outcomes(importlib.import_module("purepen"), device), expected)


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
