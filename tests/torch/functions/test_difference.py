"""`second_derivative="difference"` estimates that of the kernels that have none, to 1%, or refuses."""

import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

import purepen
from tests.kernels import opaque
from tests.torch.checkpoint.test_checkpoints import Cube, Once
from tests.torch.critics.checks import unchanged
from tests.torch.critics.harness import around, result

DIFFERENCE = {"second_derivative": "difference"}


def error(found, expected):
    ours, theirs = (torch.cat([part.flatten().double() for part in side]) for side in (found, expected))
    return (ours - theirs).norm() / theirs.norm()


def gradients(make, x, call=purepen.penalty, **options):
    torch.manual_seed(0)
    critic = make().to(x.dtype)
    with unchanged(critic, only_state=True):
        value = call(critic, None, x, x.flip(0).sin(), key=0, **options)
    weights = torch.linspace(1, 2, value.numel()).view(value.shape)
    return result((value * weights).sum(), critic.parameters())


def once(x):
    """Not `Once.apply` held by name, which some versions of torch hide."""
    return Once.apply(x)


def critic_loss(*args, **options):
    return purepen.critic_loss(*args, loss="logistic", **options)[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "r1+r2", "call": critic_loss},
        {"kind": "max-gp"},
        {"kind": purepen.Kind(pack=2)},
        {"reduction": "none"},
        {"chunk_size": 4},
        {"mask": torch.tensor([1.0, 0, 1, 1])},
        {"compile": True},
    ],
    ids="-".join,
)
@pytest.mark.usefixtures("graphs")
def test_a_kernel_with_one_derivative(options):
    x = torch.randn(6, 4)
    found = gradients(lambda: around(once), x, **options, **DIFFERENCE)
    expected = gradients(lambda: around(Cube.apply), x, **options | {"compile": False})
    torch.testing.assert_close(found[0], expected[0])
    assert error(found[1:], expected[1:]) < 1e-3


def test_the_error_for_such_a_kernel_recommends_it():
    with pytest.raises(ValueError, match='second_derivative="difference"'):
        gradients(lambda: around(Once.apply), torch.randn(6, 4))


def off_by(make, x, **options):
    """`make` takes what to do with the op that is to have no second derivative."""
    found = gradients(lambda: make(opaque), x, **options, **DIFFERENCE)
    return error(found[1:], gradients(lambda: make(lambda op: op), x, **options)[1:])


@pytest.mark.parametrize(("dtype", "bound"), [(None, 1e-3), (torch.bfloat16, 0.03), (torch.float16, 0.03)])
def test_attention_in_each_precision(dtype, bound, device):
    def make(attend):
        def mixed(h, qkv):
            return attend(*qkv(h).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)

        return lambda: around(mixed, width=32, qkv=nn.Linear(4, 96))

    x, kernel = 3 * torch.randn(8, 64, 4), F.scaled_dot_product_attention
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        found = gradients(make(opaque(kernel)), x, kind="r1", **DIFFERENCE)
    assert error(found[1:], gradients(make(kernel), x, kind="r1")[1:]) < bound


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 100)])
def test_the_step_follows_the_scale_of_the_kernels_input(scale, offset):
    def make(hide):
        kernel = hide(lambda h: ((h - offset) / scale).sin())
        return around(lambda h: kernel(h * scale + offset))

    assert off_by(make, torch.randn(64, 4), kind="r1") < 1e-3


@pytest.mark.parametrize("sharpness", [0.1, 100])
def test_the_step_follows_the_kernels_curvature(sharpness):
    assert (
        off_by(lambda hide: around(hide(lambda h: (sharpness * h).sin())), torch.randn(64, 4), kind="r1")
        < 1e-3
    )


@pytest.mark.parametrize("x", [torch.zeros(3, 4), torch.ones(3, 4)], ids=["zeros", "ones"])
def test_constant_data(x):
    assert off_by(lambda hide: around(hide(torch.sin)), x, kind="r1") < 1e-3


def test_a_zero_gradient_gives_zeros():
    kernel = opaque(torch.sin)
    found = gradients(lambda: around(lambda h: 0 * kernel(h)), torch.randn(3, 4), kind="r1", **DIFFERENCE)
    assert not any(part.any() for part in found)


def from_numpy(kernel):
    rng = np.random.default_rng(0)
    return around(lambda h: kernel(h * rng.random()))


def clipped(kernel, h, a):
    with torch.no_grad():
        a.weight.clamp_(-0.2, 0.2)
    return kernel(a(h))


def hooked(kernel, h):
    h.register_hook(lambda g: 2 * g)
    return kernel(h)


BESIDE = {
    "ReLUs": lambda kernel: around(lambda h: F.relu(kernel(F.leaky_relu(h)) - 0.1).abs()),
    "a weight that is overwritten": lambda kernel: around(
        functools.partial(clipped, kernel), a=nn.Linear(4, 4)
    ),
    "dropout": lambda kernel: around(lambda h: kernel(F.dropout(h, 0.5))),
    "NumPy": from_numpy,
    "a hook": lambda kernel: around(functools.partial(hooked, kernel)),
    "batch norm": lambda kernel: around(lambda h, norm: kernel(norm(h)), norm=nn.BatchNorm1d(4)),
    "spectral norm": lambda kernel: around(
        lambda h, a: kernel(a(h)), a=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    ),
    "a checkpoint": lambda kernel: around(
        lambda h: checkpoint(lambda h: kernel(F.dropout(h).relu()), h, use_reentrant=True)
    ),
}


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("name", BESIDE)
def test_the_rest_of_the_critic_stays_exact(name):
    assert off_by(lambda hide: BESIDE[name](hide(torch.sin)), torch.randn(6, 4, dtype=torch.float64)) < 1e-7


def test_a_critic_that_needs_none_gets_the_exact_gradient():
    make, x = functools.partial(around, F.relu), torch.randn(6, 4)
    torch.testing.assert_close(gradients(make, x, **DIFFERENCE), gradients(make, x), rtol=0, atol=0)


def test_a_kink_inside_the_kernel_is_refused():
    kernel = opaque(lambda h: (20 * h).sin().relu())
    with pytest.raises(purepen.UnsupportedCritic, match="found no step"):
        gradients(lambda: around(kernel), torch.randn(4096, 4), kind="r1", **DIFFERENCE)


class Reversed(Cube):
    backward = staticmethod(
        torch.autograd.function.once_differentiable(lambda ctx, g: -Cube.backward(ctx, g))
    )


def test_a_backward_that_is_not_the_derivative_is_refused():
    with pytest.raises(purepen.UnsupportedCritic, match="found no step"):
        gradients(lambda: around(lambda h: Reversed.apply(h)), torch.randn(6, 4), kind="r1", **DIFFERENCE)


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*\\.grad attribute of a Tensor")
def test_flex_attention(monkeypatch):
    """torch allows its backward only on a GPU, though the uncompiled one runs anywhere."""
    monkeypatch.setattr(flex, "_validate_device", lambda *args, **kwargs: None)
    mask, x = (
        flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 128, 128, torch.get_default_device()),
        torch.randn(2, 128, 4),
    )

    def attending(attend):
        return lambda: around(lambda h: attend(*[h.repeat(1, 1, 4)[:, None]] * 3)[:, 0], width=16)

    fused = attending(functools.partial(flex.flex_attention, block_mask=mask))
    expected = gradients(attending(functools.partial(F.scaled_dot_product_attention, is_causal=True)), x)
    assert error(gradients(fused, x, **DIFFERENCE)[1:], expected[1:]) < 1e-3
    with pytest.raises(ValueError, match="flex_attention has no second derivative"):
        gradients(fused, x)

    gain = torch.ones(1, requires_grad=True)
    learning = attending(functools.partial(flex.flex_attention, score_mod=lambda s, b, h, q, k: s * gain[h]))
    with pytest.raises(ValueError, match="closes over a trainable tensor"):
        gradients(learning, x, **DIFFERENCE)


def test_another_value_is_refused():
    with pytest.raises(ValueError, match="second_derivative must be one of"):
        gradients(lambda: around(torch.sin), torch.randn(6, 4), second_derivative="finite")


class Sine(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].cos()


def test_inside_torch_func_and_for_each_sample():
    critic, x = around(torch.sin).double(), torch.randn(5, 4, dtype=torch.float64)
    params = dict(critic.named_parameters())

    def routes(**options):
        return [
            torch.func.grad(lambda params: purepen.penalty(critic, params, x, kind="r1", **options))(params),
            purepen.per_sample_grads(critic, None, x, kind="r1", **options),
            purepen.value_and_grad(critic, None, x, kind="r1", method="vmap", **options)[1],
            purepen.value_and_grad(critic, None, x, kind="r1", backend="jax", **options)[1],
        ]

    expected, critic.op = routes(), lambda h: Sine.apply(h)
    torch.testing.assert_close(routes(**DIFFERENCE), expected, rtol=0, atol=1e-9)


def test_path_length():
    def call(generator, params, latents, _, **options):
        return purepen.path_length(generator, params, latents, 0.1, **options)[0]

    x = torch.randn(6, 4)
    found = gradients(lambda: around(once), x, call, **DIFFERENCE)
    assert error(found[1:], gradients(lambda: around(Cube.apply), x, call)[1:]) < 1e-3


def cut_to_tf32(x):
    return x + ((x.detach().view(torch.int32) & -(2**13)).view(x.dtype) - x.detach())


@pytest.mark.parametrize(
    "library", [torch.backends.cudnn, torch.backends.cuda.matmul], ids=["cuDNN", "cuBLAS"]
)
def test_a_kernel_is_differenced_without_tf32(library, default_precision, tf32_matrices):
    """The kernel rounds as a GPU's would, on any device."""

    def sine(h):
        return (cut_to_tf32(h) if library.allow_tf32 else h).sin()

    assert off_by(lambda hide: around(hide(sine)), torch.randn(64, 4), kind="r1") < 2e-3
    assert library.allow_tf32


def test_a_kernel_that_insists_on_tf32_is_refused(tf32_matrices):
    kernel = opaque(lambda h: cut_to_tf32(h).sin())
    with pytest.raises(purepen.UnsupportedCritic, match="found no step"):
        gradients(lambda: around(kernel), torch.randn(64, 4), kind="r1", **DIFFERENCE)
    assert torch.backends.cuda.matmul.allow_tf32


FLAGS = """
import sys, torch
from torch import backends
from purepen._torch.functions.precision import in_full_float32
from purepen._torch.settings import allows_tf32

def read(flag):
    try:
        return eval(flag)
    except (RuntimeError, AttributeError):
        return None

def flags():
    ops = "cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"
    older = ["backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"]
    older.append("torch.get_float32_matmul_precision()")
    return [*map(read, older), *(read(f"backends.{op}.fp32_precision") for op in ops)]

for setting in sys.argv[1:]:
    exec(setting)
    before, during = flags(), in_full_float32(flags)
    assert not {True, "tf32", "bf16", "high", "medium"} & set(during), (setting, during)
    assert all(now is not None for was, now in zip(before, during) if was is not None), (setting, during)
    assert flags() == before, (setting, before, flags())
    print(int(allows_tf32()))
"""
OLDER = {
    "pass": 0,
    "backends.cuda.matmul.allow_tf32 = True": 1,
    "torch.set_float32_matmul_precision('medium')": 1,
    "torch.set_float32_matmul_precision('highest')": 0,
}
NEWER = {
    "backends.fp32_precision = 'tf32'": 1,
    "backends.fp32_precision = 'ieee'": 0,
    "backends.cuda.matmul.fp32_precision = 'tf32'": 1,
    "backends.cudnn.conv.fp32_precision = 'ieee'": 1,
}


@pytest.mark.parametrize("settings", [OLDER, NEWER], ids=["allow_tf32", "fp32_precision"])
def test_either_way_of_setting_tf32_is_turned_off_and_put_back(settings):
    """In a process of its own, since torch remembers which was used."""
    if settings is NEWER and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only allow_tf32")
    found = subprocess.check_output([sys.executable, "-c", FLAGS, *settings], text=True)
    assert list(map(int, found.split())) == list(settings.values())


FLEX_FIRST = """
import torch, purepen
from torch.nn.attention import flex_attention as flex

flex._validate_device = lambda *args, **kwargs: None
critic = lambda w, x: flex.flex_attention(*[(x @ w)[:, None]] * 3).tanh().sum((1, 2, 3))
w, x = torch.randn(4, 16) / 4, torch.randn(2, 8, 4)
purepen.value_and_grad(critic, w, x, kind="r1", second_derivative="difference")
"""


def test_flex_attention_in_a_processes_first_call():
    assert subprocess.run([sys.executable, "-c", FLEX_FIRST], check=False).returncode == 0
