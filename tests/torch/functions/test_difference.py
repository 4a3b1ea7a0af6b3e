"""`second_derivative="difference"` is close to the exact gradient, from first derivatives alone."""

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
from bench.critics import ViT
from tests.platforms.spy import Spy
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
    with unchanged(critic):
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


@pytest.mark.parametrize(("dtype", "bound"), [(None, 1e-3), (torch.bfloat16, 0.03), (torch.float16, 0.03)])
def test_a_transformer_in_each_precision(dtype, bound, device):
    x, make = torch.randn(8, 3, 32, 32), functools.partial(ViT, 32)
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        found = gradients(make, x, kind="r1", **DIFFERENCE)
    assert error(found[1:], gradients(make, x, kind="r1")[1:]) < bound


@pytest.mark.parametrize(("scale", "offset"), [(1e-4, 0), (1e4, 0), (1, 100)])
def test_the_step_follows_the_datas_scale(scale, offset):
    def make():
        critic = around(torch.sin)
        critic.register_forward_pre_hook(lambda module, args: (args[0] - offset) / scale)
        return critic

    x = torch.randn(64, 4) * scale + offset
    assert error(gradients(make, x, kind="r1", **DIFFERENCE)[1:], gradients(make, x, kind="r1")[1:]) < 1e-3


@pytest.mark.parametrize("sharpness", [0.1, 100])
def test_the_step_follows_the_critics_curvature(sharpness):
    x, make = torch.randn(64, 4), functools.partial(around, lambda h: (sharpness * h).sin())
    assert error(gradients(make, x, kind="r1", **DIFFERENCE)[1:], gradients(make, x, kind="r1")[1:]) < 1e-3


@pytest.mark.parametrize("x", [torch.zeros(3, 4), torch.ones(3, 4)], ids=["zeros", "ones"])
def test_constant_data(x):
    make = functools.partial(around, torch.sin)
    assert error(gradients(make, x, kind="r1", **DIFFERENCE)[1:], gradients(make, x, kind="r1")[1:]) < 1e-3


def test_a_zero_gradient_gives_zeros():
    found = gradients(lambda: around(lambda h: 0 * h), torch.randn(3, 4), kind="r1", **DIFFERENCE)
    assert not any(part.any() for part in found)


def from_numpy():
    rng = np.random.default_rng(0)
    return around(lambda h: h * rng.random())


def clipped(h, a):
    with torch.no_grad():
        a.weight.clamp_(-0.2, 0.2)
    return a(h)


REPEATED = {
    "a weight that is overwritten": lambda: around(clipped, a=nn.Linear(4, 4)),
    "dropout": lambda: around(lambda h: F.dropout(h, 0.5)),
    "NumPy": from_numpy,
    "batch norm": lambda: around(lambda h, norm: norm(h), norm=nn.BatchNorm1d(4)),
    "spectral norm": lambda: around(
        lambda h, a: a(h), a=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    ),
    "a checkpoint": lambda: around(lambda h: checkpoint(lambda h: F.dropout(h).sin(), h, use_reentrant=True)),
}


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("name", REPEATED)
def test_the_shifted_passes_repeat_randomness_and_state(name):
    x = torch.randn(6, 4, dtype=torch.float64)
    assert error(gradients(REPEATED[name], x, **DIFFERENCE), gradients(REPEATED[name], x)) < 1e-7


def test_the_fused_kernel_is_kept():
    critic = around(lambda h: F.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0])
    with Spy() as spy:
        purepen.penalty(critic, None, torch.randn(2, 300, 4), kind="r1", **DIFFERENCE)
    assert spy.names("attention")
    assert not spy.names("softmax")


@pytest.mark.parametrize(
    "op", [F.relu, nn.LeakyReLU(inplace=True), abs, lambda h: checkpoint(F.relu, h, use_reentrant=False)]
)
def test_a_kink_earns_one_warning(op):
    with pytest.warns(UserWarning, match="has a kink in") as caught:
        gradients(
            lambda: around(lambda h: op(h + 0)), torch.randn(6, 4), kind="r1+r2", chunk_size=2, **DIFFERENCE
        )
    assert len(caught) == 1
    assert caught[0].filename == __file__


def test_a_kink_in_the_weights_alone_earns_none():
    found = gradients(
        lambda: around(lambda h, w: h * w.abs(), w=nn.Parameter(torch.ones(4))),
        torch.randn(6, 4),
        **DIFFERENCE,
    )
    assert all(part.isfinite().all() for part in found)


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


def hooked(h):
    h.register_hook(lambda g: 2 * g)
    return h


def test_what_cannot_be_repeated_is_refused():
    with pytest.raises(ValueError, match="puts a hook on its graph"):
        gradients(lambda: around(hooked), torch.randn(6, 4), **DIFFERENCE)


def test_another_value_is_refused():
    with pytest.raises(ValueError, match="second_derivative must be one of"):
        gradients(lambda: around(torch.sin), torch.randn(6, 4), second_derivative="finite")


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

    torch.testing.assert_close(routes(**DIFFERENCE), routes(), rtol=0, atol=1e-9)


def test_path_length():
    def call(generator, params, latents, _, **options):
        return purepen.path_length(generator, params, latents, 0.1, **options)[0]

    x = torch.randn(6, 4)
    found = gradients(lambda: around(once), x, call, **DIFFERENCE)
    assert error(found[1:], gradients(lambda: around(Cube.apply), x, call)[1:]) < 1e-3


TF32 = """
import torch, types
from purepen._torch.checkpoint.difference import _epsilon

on_a_gpu = types.SimpleNamespace(dtypes={{torch.float32}}, device=torch.device("cuda"))
for setting in {}:
    exec("torch.backends." + setting)
    print(*(int(_epsilon(on_a_gpu, [op]) > 1e-4) for op in ("linear", "conv2d", "lstm")), sep="")
"""


@pytest.mark.parametrize(
    "rounded",
    [
        {
            "cudnn.allow_tf32 = True": "011",
            "cudnn.allow_tf32 = False": "000",
            "cuda.matmul.allow_tf32 = True": "111",
        },
        {"cudnn.conv.fp32_precision = 'ieee'": "001", "cuda.matmul.fp32_precision = 'tf32'": "111"},
    ],
    ids=["allow_tf32", "fp32_precision"],
)
def test_the_step_follows_either_way_of_setting_tf32(rounded, request):
    """In a process of its own, since torch remembers which was used."""
    if request.node.callspec.id == "fp32_precision" and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only allow_tf32")
    found = subprocess.check_output([sys.executable, "-c", TF32.format(list(rounded))], text=True)
    assert found.split() == list(rounded.values())
