"""A torch that lacks one of the names that purepen looks for, and no torch at all."""

import contextlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from purepen._torch.compat import features, patches
from tests.properties.modules import Attention
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result
from tests.torch.functions.test_callbacks import Accumulating

pytestmark = pytest.mark.filterwarnings("ignore:The critic uses batch norm")

PACKAGE = Path(features.__file__).parents[2]
SOURCE = "".join(path.read_text() for path in PACKAGE.glob("_torch/**/*.py"))
WITHOUT_FALLBACK = re.compile(
    # A critic cannot use what its torch lacks: an op that has a rule, checkpoints, TorchScript or FSDP2.
    r"_pack|_pad|_C._nn|_fake_quantize|_weight_norm|_nested|_cudnn|utils|_disable_dynamo|autograd.function|jit"
    # These serve only a GPU, an interrupt, the compiler, or a doctest.
    r"|distributed|backends|_C._functorch.pop|_C._get_dispatch_mode|_C._TorchDispatch|linalg"
    + ("" if patches.APPLY_IS_NATIVE else "|_C._is_fwd_grad_enabled")
)
NAMES = sorted(
    {name for name in re.findall(r'find\(\s*"([\w.]+)"', SOURCE) if not WITHOUT_FALLBACK.match(name)}
    | {*re.findall(r'"(\w+_backward)"', SOURCE)}
)


@contextlib.contextmanager
def imported_without(missing, used):
    """A second purepen, whose every rule pays, on a torch that lacks the names with `missing` in them."""

    def find(path, fallback=None):
        if missing not in path:
            return features.find(path, fallback)
        is_function = inspect.isfunction(fallback) or fallback is contextlib.nullcontext
        return (lambda *args: used.add(path) or fallback(*args)) if is_function else fallback

    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("purepen")}
    try:
        importlib.import_module("purepen._torch.compat.features").find = find
        importlib.import_module("purepen._torch.arrays").SMALL = 8
        importlib.import_module("purepen._torch.call")
        yield importlib.import_module("purepen")
    finally:
        for name in [name for name in sys.modules if name.startswith("purepen")]:
            del sys.modules[name]
        sys.modules.update(ours)


@contextlib.contextmanager
def noting_steps():
    """Which of the package's bytecodes run."""
    steps, before = set(), sys.gettrace()

    def note(frame, event, arg):
        if frame.f_code.co_filename.startswith(str(PACKAGE)):
            frame.f_trace_opcodes = True
            steps.add((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
            return note
        return None

    inspect.currentframe().f_trace_opcodes = True  # Python 3.12 needs that before `settrace`
    sys.settrace(note)
    try:
        yield steps
    finally:
        sys.settrace(before)


def sampled(net, x):
    with torch.no_grad():
        scale = x.abs().amax((1, 2, 3), keepdim=True)
    grid = (x / scale)[:, :2].tanh().movedim(1, -1)
    flat = F.grid_sample(net.norm(x), grid, align_corners=True)
    deep = F.grid_sample(x[:, None], torch.cat([grid, grid[..., :1]], -1)[:, None], align_corners=True)
    long = x.repeat(1, 1, 12, 1).view(len(x), 1, -1, 8)
    attended = F.scaled_dot_product_attention(long, long, long).mean((1, 2, 3))
    return net.head(F.softplus(flat + deep[:, 0]).softmax(1).flatten(1))[:, 0] * attended


def outcomes(library, device):
    """Of critics that reach every family of rules, the merged pass, state, closures and an error."""
    torch.manual_seed(0)
    gain = torch.tensor(0.5, device=device, dtype=torch.float64, requires_grad=True)
    smooth = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(2)),
        *(Attention(4, "mask", None), nn.GELU("tanh"), nn.Dropout(), nn.Flatten(), nn.LayerNorm(16)),
        nn.Linear(16, 1),
    )
    linear = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 1))
    linear.register_buffer("table", torch.ones(16))
    stateful = Net(sampled, norm=nn.BatchNorm2d(3), head=nn.Linear(192, 1))
    real, fake = torch.randn(2, 4, 3, 8, 8, device=device, dtype=torch.float64)
    found = []
    for critic in (Net(lambda net, x: net.body(x * gain), body=smooth), linear, stateful):
        critic.to(device, torch.float64)
        for method in ("batch", "vmap"):
            total, _ = library.critic_loss(critic, None, real, fake, kind="r1", method=method, key=0)
            found += [
                part.clone() for part in (*result(2 * total, [gain, *critic.parameters()]), *critic.buffers())
            ]
    found.append(torch.func.grad(lambda x: library.penalty(linear, None, x, kind="r1", detach=False))(real))
    with pytest.raises(ValueError, match=r"Accumulating|Function"):
        library.penalty(lambda _, x: Accumulating.apply(x, linear), None, real, kind="r1")
    found.append(
        library.value_and_grad(lambda D, x: checkpoint(D, x, use_reentrant=False), linear, real, kind="r1")
    )
    return found


def run_without(missing, device):
    with imported_without(missing, used := set()) as library, noting_steps() as steps:
        return outcomes(library, device), steps | used


@pytest.fixture(scope="module")
def with_every_name(device):
    importlib.import_module("torch._dynamo")  # which the first run would load, and so differ from the others
    return run_without("no name", device)


def test_a_name_that_nothing_uses_changes_no_step(with_every_name, device):
    assert run_without("no other name", device)[1] == with_every_name[1]


@pytest.mark.parametrize("missing", NAMES)
def test_a_missing_name_is_done_without_and_changes_no_result(missing, with_every_name, device):
    found, steps = run_without(missing, device)
    assert steps != with_every_name[1], "the critics never reach this name"
    assert_same(found, with_every_name[0])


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
